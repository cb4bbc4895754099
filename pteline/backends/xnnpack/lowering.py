"""Lowering one shard into a folder of delegates and their weights."""

from pathlib import Path

from torch import Tensor, nn

from pteline.backends.sharding import SHARD_FILE, Shard
from pteline.backends.xnnpack.delegates import Stamper, compile_piece
from pteline.backends.xnnpack.graph_pieces import GraphPiece, PieceModule, cut_graph
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.backends.xnnpack.pieces import pieces_of
from pteline.model.graph import GRAPH_FILE, Graph
from pteline.model.spec import ModelSpec
from pteline.process.progress import report_progress
from pteline.records import Record, Stored

PIECES_FILE = "pieces.json"
DATA_FOLDER = "data"


class LoweredPiece(Record):
    program_file: str
    data_keys: list[str]
    arguments: list[int]
    results: list[int]


class LoweredShard(Stored):
    pieces: dict[str, LoweredPiece]


def lower_shard(out: Path, spec: ModelSpec, shard: Path) -> None:
    parts, stamper, lowered = XnnpackParts(spec, shard), Stamper(), {}
    pieces = pieces_of(parts, Shard.read(shard / SHARD_FILE).layers)
    for piece in pieces:
        lowered[piece.name] = lower_piece(out, stamper, piece.name, piece.module(parts), piece.example_inputs(spec))
        report_progress(len(lowered), len(pieces))
    LoweredShard(pieces=lowered).write(out / PIECES_FILE)


def lower_graph(out: Path, spec: ModelSpec, shard: Path) -> None:
    """Of a traced model, which is one shard."""
    parts, stamper, lowered = XnnpackParts(spec, shard), Stamper(), {}
    pieces = [step for step in cut_graph(Graph.read(shard / GRAPH_FILE)) if isinstance(step, GraphPiece)]
    for piece in pieces:
        lowered[piece.name] = lower_piece(out, stamper, piece.name, PieceModule(piece, parts), piece.example_inputs())
        report_progress(len(lowered), len(pieces))
    LoweredShard(pieces=lowered).write(out / PIECES_FILE)


def lower_piece(out: Path, stamper: Stamper, name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> LoweredPiece:
    delegate = stamper.stamp(module)
    if delegate is None:
        delegate = compile_piece(name, module, inputs)
        stamper.remember(module, delegate)
    (out / DATA_FOLDER).mkdir(exist_ok=True)
    (out / f"{name}.xnn").write_bytes(delegate.program)
    for key, content in delegate.named_data.items():
        (out / DATA_FOLDER / key).write_bytes(content)
    return LoweredPiece(
        program_file=f"{name}.xnn",
        data_keys=sorted(delegate.named_data),
        arguments=delegate.arguments,
        results=delegate.results,
    )
