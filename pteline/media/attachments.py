"""A file in a prompt: how much room it takes, which is known at once, and what the encoder is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pteline.errors import InputError
from pteline.media.pictures import grid_of, normalization, open_picture, picture_size, tiles_of
from pteline.media.sounds import chunks_in, open_sound
from pteline.model.encoders.preprocessing import IDEFICS_BORDER, Preprocessing

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Attachment:
    path: Path
    texts: list[str]  # before, between and after its tiles or chunks
    note: str | None = None  # what the model's processor leaves out

    @property
    def count(self) -> int:
        return len(self.texts) - 1


def attach(path: Path, preprocessing: Preprocessing, split: bool = False) -> Attachment:
    """Reads the header."""
    before, after, picture = preprocessing.before, preprocessing.after, preprocessing.picture
    if split and after != IDEFICS_BORDER:
        raise InputError("--split-images: this model was not trained on split pictures. Leave it out.")
    if preprocessing.sound:
        return Attachment(path, [before, *[""] * (chunks_in(path, preprocessing.sound) - 1), after])
    assert picture is not None
    size = picture_size(path, picture)
    columns, rows = grid_of(size, picture) if split else (1, 1)
    if columns * rows > 1:
        cells = ((row + 1, column + 1) for row in range(rows) for column in range(columns))
        texts = ["\n" * (column == 1 < row) + f"{IDEFICS_BORDER}<row_{row}_col_{column}>" for row, column in cells]
        return Attachment(path, [*texts, f"\n\n{before}", after])
    is_cropped = picture.fit == "crop" and not picture.pad_to_square and size[0] != size[1]
    note = f"The model's processor keeps only the central square of {path}, which is {size[0]} by {size[1]}."
    return Attachment(path, [before, after], note if is_cropped else None)


def encoder_inputs(attachment: Attachment, preprocessing: Preprocessing) -> "Tensor":
    """A picture's tiles as bytes, or a sound's chunks as features."""
    import torch

    from pteline.media.mel import MelPower, log_mel

    if sound := preprocessing.sound:
        return log_mel(torch.from_numpy(open_sound(attachment.path, sound)), sound, MelPower(sound))
    assert preprocessing.picture is not None
    return torch.from_numpy(tiles_of(open_picture(attachment.path), preprocessing.picture, attachment.count > 1))


def normalized(inputs: "Tensor", preprocessing: Preprocessing) -> "Tensor":
    import torch

    if preprocessing.picture is None:
        return inputs
    factor, offset = map(torch.from_numpy, normalization(preprocessing.picture))
    return inputs.float() * factor + offset
