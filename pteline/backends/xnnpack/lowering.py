"""Lowering one shard into a folder of delegates and their weights."""

from pathlib import Path

from pteline.backends.sharding import SHARD_FILE, Shard
from pteline.backends.xnnpack.delegates import Stamper, compile_piece
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.backends.xnnpack.pieces import pieces_of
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
    (out / DATA_FOLDER).mkdir()
    for piece in pieces:
        module = piece.module(parts)
        delegate = stamper.stamp(module)
        if delegate is None:
            delegate = compile_piece(piece.name, module, piece.example_inputs(spec))
            stamper.remember(module, delegate)
        (out / f"{piece.name}.xnn").write_bytes(delegate.program)
        for key, content in delegate.named_data.items():
            (out / DATA_FOLDER / key).write_bytes(content)
        lowered[piece.name] = LoweredPiece(
            program_file=f"{piece.name}.xnn",
            data_keys=sorted(delegate.named_data),
            arguments=delegate.arguments,
            results=delegate.results,
        )
        report_progress(len(lowered), len(pieces))
    LoweredShard(pieces=lowered).write(out / PIECES_FILE)
