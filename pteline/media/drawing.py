"""The built-in pictures, drawn from a seed: scenes, charts, pages, signs, shapes and textures. None is a photograph."""

from collections.abc import Callable
from random import Random

import numpy
from PIL import Image, ImageDraw, ImageFilter, ImageFont

_SIZES = ((640, 480), (512, 512), (480, 640), (768, 432))
_COLOURS = ("red", "green", "blue", "orange", "purple", "gold", "teal", "brown", "black", "pink")
# Model-written.
_SENTENCES = (
    "The library opens at nine on weekdays.",
    "Total due: 42.50, payable by 3 March.",
    "Mix two cups of flour with one egg.",
    "Train 118 leaves from platform four.",
    "Please keep this door closed at night.",
    "The meeting moved to room 21 on Friday.",
    "Water the plants twice a week in summer.",
    "Sales rose by 12% in the second quarter.",
)
_SIGNS = ("STOP", "OPEN", "EXIT", "SALE", "CAFE", "SLOW", "HOTEL", "NORTH")
_LABELS = ("Mon", "Tue", "Wed", "Thu", "Fri")


def drawn_picture(number: int, seed: int) -> Image.Image:
    random = Random(seed * 1000 + number)
    picture = Image.new("RGB", random.choice(_SIZES), "white")
    _KINDS[number % len(_KINDS)](picture, random)
    return picture


def _clouds(size: tuple[int, int], random: Random) -> Image.Image:
    """Coloured noise that is as loud at every scale, as photographs roughly are."""
    noise, total = numpy.random.RandomState(random.getrandbits(32)), numpy.zeros((size[1], size[0], 3))
    for cells in (2, 4, 8, 16, 32, 64, 128, 256):
        coarse = (noise.rand(cells, cells, 1) * 0.7 + noise.rand(cells, cells, 3) * 0.3) * 255
        total += (numpy.asarray(Image.fromarray(coarse.astype("uint8")).resize(size)) - 127.5) / cells**0.35
    return Image.fromarray((127.5 + total).clip(0, 255).astype("uint8"))


def _weathered(picture: Image.Image, random: Random) -> None:
    picture.paste(Image.blend(picture.filter(ImageFilter.GaussianBlur(1)), _clouds(picture.size, random), 0.25))


def _landscape(picture: Image.Image, random: Random) -> None:
    pen, (width, height) = ImageDraw.Draw(picture), picture.size
    horizon = int(height * random.uniform(0.5, 0.7))
    pen.rectangle((0, 0, width, horizon), random.choice(("skyblue", "lightsalmon", "midnightblue")))
    pen.circle((random.uniform(0.1, 0.9) * width, height / 6), height / 14, "gold")
    for _ in range(4):
        peak, rise = random.uniform(0, width), random.uniform(0.1, 0.4) * height
        pen.polygon([(peak - 1.5 * rise, horizon), (peak, horizon - rise), (peak + 1.5 * rise, horizon)], "slategray")
    pen.rectangle((0, horizon, width, height), random.choice(("forestgreen", "burlywood", "snow")))
    for kind in ("house", *["tree"] * random.randint(1, 4)):
        x, y, unit = random.uniform(0.1, 0.9) * width, random.uniform(horizon + 20, height - 10), height / 16
        if kind == "house":
            pen.rectangle((x - 2 * unit, y - 2 * unit, x + 2 * unit, y), random.choice(_COLOURS))
            pen.polygon([(x - 2.4 * unit, y - 2 * unit), (x, y - 4 * unit), (x + 2.4 * unit, y - 2 * unit)], "maroon")
            pen.rectangle((x - unit / 3, y - 1.3 * unit, x + unit / 3, y), "white")
        else:
            pen.rectangle((x - unit / 5, y - 2 * unit, x + unit / 5, y), "saddlebrown")
            pen.circle((x, y - 2.5 * unit), 1.1 * unit, "darkgreen")
    _weathered(picture, random)


def _chart(picture: Image.Image, random: Random) -> None:
    pen, (width, height), font = ImageDraw.Draw(picture), picture.size, ImageFont.load_default(22)
    pen.text((width / 2, 30), random.choice(("Visitors", "Rainfall", "Orders")), "black", font, "mm")
    step, floor = (width - 80) / len(_LABELS), height - 50
    pen.line([(40, 60), (40, floor), (width - 30, floor)], "black", 2)
    for index, label in enumerate(_LABELS):
        value, middle = random.randint(10, 95), 40 + (index + 0.5) * step
        top = floor - value * (floor - 90) / 100
        pen.rectangle((middle - step / 3, top, middle + step / 3, floor), random.choice(_COLOURS))
        pen.text((middle, top - 14), str(value), "black", font, "mm")
        pen.text((middle, floor + 22), label, "black", font, "mm")


def _shapes(picture: Image.Image, random: Random) -> None:
    pen = ImageDraw.Draw(picture)
    for colour in random.sample(_COLOURS, random.randint(2, 5)):
        circle = (*(random.uniform(0.15, 0.85) * length for length in picture.size), random.uniform(40, 110))
        pen.regular_polygon(circle, random.choice((3, 4, 6, 60)), fill=colour)


def _page(picture: Image.Image, random: Random) -> None:
    text = "\n".join(random.sample(_SENTENCES, 4))
    ImageDraw.Draw(picture).multiline_text((24, 50), text, "black", ImageFont.load_default(22), spacing=26)


def _sign(picture: Image.Image, random: Random) -> None:
    picture.paste(_clouds(picture.size, random))
    pen, (x, y) = ImageDraw.Draw(picture), (picture.width / 2, picture.height / 2.4)
    pen.rectangle((x - 8, y, x + 8, picture.height), "dimgray")
    pen.regular_polygon((x, y, 150), random.choice((4, 8, 60)), fill=random.choice(_COLOURS[:3]), outline="white")
    pen.text((x, y), random.choice(_SIGNS), "white", ImageFont.load_default(60), "mm")


def _face(picture: Image.Image, random: Random) -> None:
    pen, (x, y), unit = ImageDraw.Draw(picture), (picture.width / 2, picture.height / 2.3), min(picture.size) / 10
    pen.rectangle((0, 0, *picture.size), random.choice(_COLOURS))
    pen.ellipse((x - 4 * unit, y + 2.6 * unit, x + 4 * unit, y + 10 * unit), random.choice(("navy", "white", "gray")))
    pen.circle((x, y - 0.7 * unit), 2.7 * unit, random.choice(("black", "sienna", "khaki")))
    pen.ellipse((x - 2.2 * unit, y - 2.4 * unit, x + 2.2 * unit, y + 3 * unit), random.choice(("bisque", "peru")))
    for side in (-1, 1):
        pen.circle((x + side * unit, y - unit / 3), unit / 4, "black", "white", 4)
    pen.arc((x - unit, y + unit / 2, x + unit, y + 2 * unit), 20, 160, "darkred", 6)
    _weathered(picture, random)


def _texture(picture: Image.Image, random: Random) -> None:
    picture.paste(_clouds(picture.size, random))


_KINDS: tuple[Callable[[Image.Image, Random], None], ...] = (
    _landscape,
    _chart,
    _sign,
    _shapes,
    _face,
    _page,
    _texture,
    _landscape,
)
