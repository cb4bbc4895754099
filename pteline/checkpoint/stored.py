"""How each tensor is put together from a checkpoint's files, in a form that names no path."""

from pteline.records import Record


class Piece(Record):
    file: str  # a key of the checkpoint's `files`
    name: str


class LowRank(Record):
    a: Piece
    b: Piece
    scaling: float
    magnitude: Piece | None


class StoredTensor(Record):
    pieces: list[Piece]
    axis: int = 0
    interleaved_heads: int = 0
    update: LowRank | None = None
