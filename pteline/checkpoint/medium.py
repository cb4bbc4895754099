"""What a model can take beside text."""

from typing import Literal

Medium = Literal["image", "audio"]
NOUNS: dict[Medium, str] = {"image": "picture", "audio": "sound"}
