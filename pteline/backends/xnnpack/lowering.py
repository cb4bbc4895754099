"""Lowering one shard into a folder of delegates and their weights."""

from pathlib import Path

from pteline.backends.sharding import blocks_in
from pteline.backends.xnnpack.delegates import Stamper, compile_piece
from pteline.backends.xnnpack.modules import XnnpackModules
from pteline.backends.xnnpack.pieces import PieceModule, cut_graph
from pteline.process.progress import report_progress
from pteline.quant.simulation import QuantizedModel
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


def lower_shard(out: Path, shard: Path) -> None:
    model, stamper, lowered = QuantizedModel(shard), Stamper(), {}
    own = [block.name for block in blocks_in(shard, model.graph)]
    pieces = [piece for piece in cut_graph(model.graph)[1].values() if piece.block in own]
    (out / DATA_FOLDER).mkdir()
    for piece in pieces:
        if not (delegate := stamper.stamp(module := PieceModule(piece, XnnpackModules(model)))):
            stamper.remember(module, delegate := compile_piece(piece.name, module, piece.example_inputs()))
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
