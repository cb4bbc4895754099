"""Addresses as people write them, and keeping credentials out of them."""

import re

_S3_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]{1,254})(?:/(.*))?", re.IGNORECASE)
# A password or a token before the host. An SSH user's name is no secret.
_USER_INFO = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@|(?<=://)(?<!ssh://)[^\s/@]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?\S*=\S*")  # as a signed address has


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
