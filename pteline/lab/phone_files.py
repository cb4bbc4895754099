"""pteline's folder on a phone: files named by their digests, and a folder for each run."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from pteline.device.orders import File
from pteline.errors import LabError
from pteline.lab.adb import Adb, seconds_for

_ROOT = "/data/local/tmp/pteline"
_SPARE_BYTES = 500_000_000
PID_FILE = "pid"
# A runner outlives a lab that was killed. Its process id may have been reused, so its folder must match too.
_CLEAR_RUNS = (
    f"mkdir -p {_ROOT}/files {_ROOT}/runs && cd {_ROOT}/runs && for run in *; do "
    f'pid=$(cat "$run/{PID_FILE}" 2>/dev/null) && [ "$(readlink "/proc/$pid/cwd")" = "$(pwd -P)/$run" ] '
    '&& kill -9 "$pid"; rm -rf "$run"; done; rm -f ../files/*.part'
)


@contextlib.contextmanager
def run_folder(adb: Adb, contents: dict[str, tuple[File, Path]]) -> Iterator[str]:
    """A new folder that has these files under these names. The caller holds the device's lease."""
    adb.shell(_CLEAR_RUNS)
    _supply(adb, dict(contents.values()), sum(file.size for name, (file, _) in contents.items() if _is_copied(name)))
    folder = f"{_ROOT}/runs/{uuid.uuid4().hex}"
    placing = [
        f"cp ../../files/{file.digest} {quote(name)} && chmod 755 {quote(name)}"
        if _is_copied(name)
        else f"ln -s ../../files/{file.digest} {quote(name)}"
        for name, (file, _) in contents.items()
    ]
    try:
        size = sum(file.size for file, _ in contents.values())
        adb.shell(" && ".join([f"mkdir {folder}", f"cd {folder}", *placing]), seconds_for(size))
        yield folder
    finally:
        with contextlib.suppress(LabError):  # the next run clears it
            adb.shell(_CLEAR_RUNS)


def _is_copied(name: str) -> bool:
    """Programs and libraries look for each other beside their real paths."""
    return not name.endswith(".pte")


def _supply(adb: Adb, files: dict[File, Path], more_bytes: int) -> None:
    """Pushes what is missing or damaged."""
    intact = _intact(adb, list(files), "")
    missing = [file for file in files if file not in intact]
    _make_room(adb, more_bytes + sum(file.size for file in missing), {file.digest for file in intact})
    for file in missing:
        adb.push(files[file], f"{_ROOT}/files/{file.digest}.part")
    if cut := set(missing) - _intact(adb, missing, ".part"):
        raise LabError(f"{len(cut)} of {len(missing)} files arrived damaged. Check the cable")
    if missing:
        adb.shell(" && ".join([f"cd {_ROOT}/files", *(f"mv -f {f.digest}.part {f.digest}" for f in missing)]))


def _intact(adb: Adb, files: list[File], suffix: str) -> set[File]:
    if not files:
        return set()
    names = " ".join(file.digest + suffix for file in files)
    lines = adb.lines(f"cd {_ROOT}/files && sha256sum {names}; true", seconds_for(sum(file.size for file in files)))
    sums = [line.split() for line in lines]
    return {file for file in files if [file.digest, file.digest + suffix] in sums}


def _make_room(adb: Adb, needed: int, kept: set[str]) -> None:
    if _free_bytes(adb) < needed + _SPARE_BYTES:
        if others := [quote(f"./{name}") for name in adb.lines(f"ls {_ROOT}/files") if name not in kept]:
            adb.shell(f"cd {_ROOT}/files && rm -f {' '.join(others)}")
        if (free := _free_bytes(adb)) < needed:
            raise LabError(f"its disk is full: the run needs {needed / 1e6:.1f} MB, and {free / 1e6:.1f} MB are free")


def _free_bytes(adb: Adb) -> int:
    words = " ".join(adb.lines(f"df -P -k {_ROOT}")[1:]).split()
    if len(words) < 4 or not words[3].isdecimal():
        raise LabError("its `df` gives no free space. Use Android 7 or later")
    return 1024 * int(words[3])
