"""From an entry of `data` to its files: a file, a folder, a glob, or a data set on the Hugging Face hub."""

import contextlib
import glob
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from pteline.checkpoint.source import HUB_ID, expanded, hub_refusal, quieten_hub
from pteline.data.formats import SUFFIXES
from pteline.data.rows import is_usable
from pteline.documents import read_json
from pteline.errors import InputError

_HUB_PREFIX = "hf://datasets/"
_NOT_DATA = re.compile(
    r"[._].*|(README|LICEN[SC]E)[._-].*|(?i:(readme|licen[sc]e)(\.\w+)?|(dataset_(infos?|dict)|state|metadata)\.json)"
)
_MOST_LISTED = 50
_SMALL_BYTES = 100_000
_SPLITS = {"calibration": ("train",), "validation": ("valid", "test")}
_HUB_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


def absolute_location(given: str, base: Path) -> str:
    """Raises ValueError if nothing is there. A path that exists wins over a glob or a hub id spelled the same."""
    path = base / expanded(given)
    if given.startswith(_HUB_PREFIX):
        return given
    if "://" in given or not given.strip():
        raise ValueError(f"'{given}' is not a path. Give a file, a folder, a glob, or {_HUB_PREFIX}owner/name.")
    if path.exists():
        return str(path)
    if glob.has_magic(given):
        pattern = str(Path(glob.escape(str(base))) / expanded(given))
        if next(glob.iglob(pattern, recursive=True), None):  # noqa: PTH207 - Path.glob takes no absolute pattern
            return pattern
        raise ValueError(f"no file matches {path}.")
    if HUB_ID.fullmatch(given) and path.suffix.lower() not in SUFFIXES and not path.parent.exists():
        return _HUB_PREFIX + given
    raise ValueError(f"{path} does not exist.")


def files_at(location: str, purpose: str) -> tuple[list[DataFile], list[str]]:
    """Return the files to read, and those in a folder that are not data, each with the reason."""
    skipped = []
    if location.startswith(_HUB_PREFIX):
        files = _hub_files(location, purpose)
    else:
        matches = [location] if Path(location).exists() else glob.glob(location, recursive=True)  # noqa: PTH207
        found = dict(each for match in map(Path, matches) for each in (_inside(match) if match.is_dir() else ()))
        found |= {match: None for match in map(Path, matches) if match.is_file()}
        skipped = [f"{path}: {why}" for path, why in sorted(found.items()) if why]
        files = [DataFile(str(p), p.stat().st_size, partial(_open, p)) for p in sorted(found) if not found[p]]
    if not files:
        raise InputError(f"{location} has no file that ends in {', '.join(SUFFIXES)}. For others, give a glob.")
    more = [f"{location}: {len(skipped) - _MOST_LISTED} more files that are not data"] * (len(skipped) > _MOST_LISTED)
    return files, skipped[:_MOST_LISTED] + more


def _inside(folder: Path, seen: set[Path] | None = None) -> Iterator[tuple[Path, str | None]]:
    """Yield each file with why it is skipped, if it is. Links are followed, to each folder once."""
    seen = set() if seen is None else seen
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if _NOT_DATA.fullmatch(path.name):
            yield path, "hidden, or about the data. To read it, name it"
        elif path.is_dir() and path.resolve() in seen:
            yield path, "a link to a folder that is read already"
        elif path.is_dir():
            yield from _inside(path, seen)
        elif not path.is_file():
            yield path, "a broken link, or no ordinary file"
        elif _is_about_data(path):
            yield path, "one JSON object, with no rows"
        else:
            yield path, None if _is_data(PurePath(path.name)) else "no suffix of a data file. To read it, name it"


def _is_about_data(path: Path) -> bool:
    """Whether it is a small JSON file of settings or figures, as tools leave them beside data."""
    with contextlib.suppress(InputError):
        content = read_json(path) if path.suffix.lower() == ".json" and path.stat().st_size < _SMALL_BYTES else {}
        has_rows = any(isinstance(inner, list) and dict in map(type, inner) for inner in content.values())
        return bool(content) and not has_rows and not is_usable(content, {})
    return False


def _is_data(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES and not any(map(_NOT_DATA.fullmatch, path.parts))


def _open(path: Path) -> IO[bytes]:
    try:
        # By its descriptor, so that the content says how it is compressed: an unpacked download may keep its suffix.
        return os.fdopen(os.open(path, os.O_RDONLY), "rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _hub_files(location: str, purpose: str) -> list[DataFile]:
    """They are read in ranges, not downloaded. Of a whole data set, the split that suits the purpose is taken."""
    from huggingface_hub import HfFileSystem

    quieten_hub()
    hub, root = HfFileSystem(), location.removeprefix("hf://").rstrip("/")

    @contextlib.contextmanager
    def asking() -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the hub client lets errors of its HTTP library through
            raise hub_refusal(error, f"{purpose}.data", location) from None

    @contextlib.contextmanager
    def opened(name: str) -> Iterator[IO[bytes]]:
        with asking(), hub.open(name, "rb", block_size=_HUB_BLOCK_BYTES) as file:
            yield io.BufferedReader(file)  # its own `readline` takes no limit

    with asking():
        hub.resolve_path(root)  # listing takes a data set that it cannot see for an empty one
        found: Any = hub.glob(root, detail=True) if glob.has_magic(root) else hub.find(root, detail=True)
    sizes = {name: info["size"] for name, info in sorted(found.items()) if info["type"] == "file"}
    if not glob.has_magic(root) and list(sizes) != [root]:
        names = {name: name[len(root) + 1 :].lower() for name in sizes if _is_data(PurePath(name[len(root) + 1 :]))}
        splits = ([name for name, inner in names.items() if split in inner] for split in _SPLITS[purpose])
        sizes = {name: sizes[name] for name in next(filter(None, splits), names)}
    return [DataFile(f"hf://{name}", size, partial(opened, name)) for name, size in sizes.items()]
