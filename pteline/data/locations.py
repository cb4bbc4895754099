"""From an entry of `data` to its files: a file, a folder, a glob, or a data set on the Hugging Face hub."""

import contextlib
import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from pteline.checkpoint.source import HUB_ID, expanded, hub_refusal, quieten_hub
from pteline.data.formats import SUFFIXES
from pteline.errors import InputError

_HUB_PREFIX = "hf://datasets/"
_NOT_DATA = re.compile(r"[._].*|readme.*|licen[sc]e.*|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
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


def files_at(location: str, purpose: str) -> list[DataFile]:
    if location.startswith(_HUB_PREFIX):
        files = _hub_files(location, purpose)
    else:
        matches = [location] if Path(location).exists() else glob.glob(location, recursive=True)  # noqa: PTH207
        paths = {path for match in map(Path, matches) for path in (_inside(match) if match.is_dir() else [match])}
        files = [
            DataFile(str(path), path.stat().st_size, partial(_open, path)) for path in sorted(paths) if path.is_file()
        ]
    if not files:
        raise InputError(f"{location} has no file that ends in {', '.join(SUFFIXES)}. For others, give a glob.")
    return files


def _inside(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if _is_data(path.relative_to(folder))]


def _is_data(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES and not any(map(_NOT_DATA.fullmatch, path.parts))


def _open(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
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
            yield file

    with asking():
        hub.resolve_path(root)  # listing takes a data set that it cannot see for an empty one
        found: Any = hub.glob(root, detail=True) if glob.has_magic(root) else hub.find(root, detail=True)
    sizes = {name: info["size"] for name, info in sorted(found.items()) if info["type"] == "file"}
    if not glob.has_magic(root) and list(sizes) != [root]:
        names = {name: name[len(root) + 1 :].lower() for name in sizes if _is_data(PurePath(name[len(root) + 1 :]))}
        splits = ([name for name, inner in names.items() if split in inner] for split in _SPLITS[purpose])
        sizes = {name: sizes[name] for name in next(filter(None, splits), names)}
    return [DataFile(f"hf://{name}", size, partial(opened, name)) for name, size in sizes.items()]
