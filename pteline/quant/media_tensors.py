"""What calibrate keeps of the media: the encoder's inputs, and the rows that transformers makes of them."""

from pathlib import Path

from torch import Tensor

from pteline.checkpoint.tensor_files import read_tensor

MEDIA_FILE = "media.safetensors"
INPUTS = "inputs"  # every tile as bytes, or every chunk as features
ROWS = "rows"
FIRST_SOUND = "first_sound"  # its samples, whose features are the first of INPUTS


def media_tensor(folder: Path, name: str) -> Tensor:
    return read_tensor(folder / MEDIA_FILE, name)


def stored_rows(folder: Path) -> Tensor | None:
    return media_tensor(folder, ROWS) if (folder / MEDIA_FILE).exists() else None
