"""Addresses as people write them, and keeping credentials out of them."""

import os
import re
from pathlib import Path

from pteline.errors import InputError

_S3_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]{1,254})(?:/(.*))?", re.IGNORECASE)
# A password or a token before the host. An SSH user's name is no secret.
_USER_INFO = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@|(?<=://)(?<!ssh://)[^\s/@]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*=\S*")  # as a signed address has
_VARIABLE = re.compile(r"\$\{?\w+\}?|\$\(\w+\)|%\w+%|\{\{.*?\}\}|<\w+>")
_SCHEME = re.compile(r"\s*([\w.@-]+:|s3//)", re.IGNORECASE)
PathLike = str | os.PathLike[str]  # a path or an address, as the public functions take it


def check_spelling(place: str, base: Path) -> None:
    """Refuse a slip that would make a folder of that name. One that is there, or starts with ./, is meant."""
    new = [path.name for path in (base / place, *(base / place).parents) if not path.exists()]
    if place.startswith("./") or not new:
        return
    if variable := _VARIABLE.search("/".join(new)):
        raise ValueError(f"{variable[0]} is a variable, which pteline does not fill in. Write its value, or pass that.")
    if (scheme := _SCHEME.match(place)) and not is_s3(place) and not (base / Path(place).parts[0]).exists():
        raise ValueError(
            f"'{place}' starts with {scheme[1]} and is no address. Write S3 as s3://bucket/folder, with two slashes, "
            "and a folder of that name with ./ before it."
        )


def folder_for(option: str, path: Path) -> Path:
    """Return the absolute folder that an option names."""
    try:
        check_spelling(str(path), Path.cwd())
    except ValueError:
        advice = "not an address or a variable. For a folder of that name, make it first"
        raise InputError(f"{option}: {path} should be a folder on this machine, {advice}.") from None
    return path.expanduser().absolute()


def is_s3(location: str) -> bool:
    return location.lower().startswith("s3://")


def s3_address(text: str) -> str:
    """In the one spelling that the rest expects."""
    if not (match := _S3_ADDRESS.fullmatch(text.strip())):
        raise ValueError("write an S3 address as s3://bucket/folder.")
    return "/".join([f"s3://{match[1]}", *filter(None, (match[2] or "").split("/"))])


def without_secrets(text: str) -> str:
    """With the credentials taken out of each address in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def keys_with_secrets(value: object, key: str = "") -> list[str]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [found for name, inner in items for found in keys_with_secrets(inner, f"{key}.{name}".lstrip("."))]
    return [key] if isinstance(value, str) and without_secrets(value) != value else []
