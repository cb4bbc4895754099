"""How each tensor is put together from a checkpoint's files, in a form that names no path."""

from pteline.records import Record


class TensorPiece(Record):
    file: str  # a key of the checkpoint's `files`
    name: str


class LowRank(Record):
    a: TensorPiece
    b: TensorPiece
    scaling: float
    magnitude: TensorPiece | None


class StoredTensor(Record):
    pieces: list[TensorPiece]
    axis: int = 0
    interleaved_heads: int = 0
    update: LowRank | None = None
