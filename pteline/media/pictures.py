"""From a picture's file to the tiles that the model's own processor would make of it, before they are normalised."""

import contextlib
import warnings
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import numpy
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from pteline.errors import InputError
from pteline.model.encoders.preprocessing import PictureSettings

Array = numpy.ndarray[Any, Any]
Size = tuple[int, int]  # width and height

MOST_PIXELS = 256_000_000  # phones make 200 million
_LONGEST_EDGE = 4096  # Idefics3's processor goes no higher, whatever its settings say
_QUARTER_TURNS = (5, 6, 7, 8)  # among EXIF's orientations
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


def open_picture(path: Path) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent."""
    with _opened(path) as stored:
        picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
            picture = Image.fromarray((numpy.asarray(picture).clip(0, 65535) >> 8).astype(numpy.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")


def picture_size(path: Path, settings: PictureSettings) -> Size:
    """Once it is upright. This refuses what `tiles_of` could not resize."""
    with _opened(path) as stored:
        size = stored.size[:: -1 if stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS else 1]
    width, height = (max(size), max(size)) if settings.pad_to_square else _resized((size[0], size[1]), settings)
    if width * height > MOST_PIXELS:
        raise InputError(f"{path} is {size[0]} by {size[1]} pixels, too long and thin to resize. Crop it.")
    return size[0], size[1]


def grid_of(size: Size, settings: PictureSettings) -> Size:
    """The columns and rows that Idefics3 splits a picture into. A single tile is not split."""
    width, height = _resized(size, settings)
    many = ceil(max(width, height) / settings.side)
    few = int(many * settings.side / (width / height) if width >= height else many * settings.side * (width / height))
    few = max(1, ceil(few / settings.side))
    return (many, few) if width >= height else (few, many)


def tiles_of(picture: Image.Image, settings: PictureSettings, split: bool = False) -> Array:
    """uint8 [tiles, 3, side, side]. Split tiles come row by row, and then the whole picture."""
    side, resample, tiles = settings.side, Image.Resampling(settings.resample), []
    columns, rows = grid_of(picture.size, settings) if split else (1, 1)
    if settings.pad_to_square:
        square = Image.new("RGB", (max(picture.size),) * 2, tuple(int(255 * mean) for mean in settings.mean))
        square.paste(picture, ((square.width - picture.width) // 2, (square.height - picture.height) // 2))
        picture = square
    picture = picture.resize(_resized(picture.size, settings), resample)
    if settings.fit == "crop":
        left, top = ((length - side) // 2 for length in picture.size)
        picture = picture.crop((left, top, left + side, top + side))
    if columns * rows > 1:
        picture = picture.resize((columns * side, rows * side), resample)
        corners = ((column * side, row * side) for row in range(rows) for column in range(columns))
        tiles = [picture.crop((left, top, left + side, top + side)) for left, top in corners]
    tiles.append(picture.resize((side, side), resample))
    return numpy.ascontiguousarray(numpy.stack(list(map(numpy.asarray, tiles))).transpose(0, 3, 1, 2))


def normalization(settings: PictureSettings) -> tuple[Array, Array]:
    """The factor and the offset, each [3, 1, 1], that take a tile's bytes to what the encoder was trained on."""
    mean, std = (numpy.array(values, numpy.float32).reshape(3, 1, 1) for values in (settings.mean, settings.std))
    return settings.rescale_factor / std, -mean / std


def _resized(size: Size, settings: PictureSettings) -> Size:
    width, height = size
    if edge := settings.shortest_edge:
        return (edge, int(edge * height / width)) if width <= height else (int(edge * width / height), edge)
    if not (edge := settings.longest_edge):
        return size
    width, height = _with_longest(size, edge)
    size = (width, max(1, height + height % 2)) if size[0] >= size[1] else (max(1, width + width % 2), height)
    if max(size) > _LONGEST_EDGE:
        size = _with_longest(size, _LONGEST_EDGE)
    return max(1, size[0]), max(1, size[1])


def _with_longest(size: Size, edge: int) -> Size:
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if ratio >= 1 else (int(edge * ratio), edge)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.MAX_IMAGE_PIXELS = None  # the limit is below, with a message that names the file
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise InputError(
                    f"{path} has {picture.width} by {picture.height} pixels, and pteline reads {MOST_PIXELS:,} at "
                    "most. Scale it down."
                )
            # The further frames of a camera's JPEG are previews and depth maps.
            if (frames := getattr(picture, "n_frames", 1)) > 1 and picture.format != "MPO":
                raise InputError(f"{path} has {frames} frames, and the model takes one. Save the one that you mean.")
            if picture.mode == "F":
                raise InputError(f"{path} holds floats, whose range is unknown. Save it with 8 or 16 bits a channel.")
            yield picture
    except UnidentifiedImageError:
        raise InputError(f"{path} is no picture that pteline reads. Save it as one of: {', '.join(formats)}.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {reason}. Check the path.") from None
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
