"""A release's name, for commands that make one up."""

import re
from pathlib import Path

_GENERIC = ("config.", "consolidated.", "model.", "params.", "pytorch_model.")


def name_of(source: str) -> str:
    path = Path(source).absolute()
    return path.parent.name if path.name.startswith(_GENERIC) else path.stem if path.is_file() else path.name


def release_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:100] or "model"
