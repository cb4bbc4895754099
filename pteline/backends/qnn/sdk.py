"""Finding Qualcomm's libraries, and loading them into this process."""

import ctypes
import os
import platform
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from pteline.device.qualcomm import build_id
from pteline.errors import UnavailableError

_LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")
_build_id = cache(build_id)


@dataclass(frozen=True)
class Sdk:
    folder: Path
    version: str


def find_sdk() -> Sdk:
    """The user's SDK if QNN_SDK_ROOT names one, else the libraries of the `qnn` extra."""
    host = f"{platform.system()} {platform.machine()}"
    if host != "Linux x86_64":
        raise UnavailableError(
            f"Qualcomm's compiler runs only on Linux x86-64, and this is {host}. Build this target on such a machine."
        )
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root).expanduser().absolute() / "lib" / "x86_64-linux-clang"
        advice = "Point QNN_SDK_ROOT at the root of a QAIRT SDK, or unset it to use the `qnn` extra."
    elif (wheel := find_spec("onnxruntime_qnn")) and wheel.origin:
        folder, advice = Path(wheel.origin).parent, "Install the `qnn` extra again."
    else:
        raise UnavailableError(
            "Qualcomm's compiler is not installed. Install pteline's `qnn` extra (pip install onnxruntime-qnn==2.5.0), "
            "or set QNN_SDK_ROOT."
        )
    for name in _LIBRARIES:
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            raise UnavailableError(f"{folder / name} is missing. {advice}")
    if (version := _build_id(folder / _LIBRARIES[0])) is None:
        raise UnavailableError(f"{folder / _LIBRARIES[0]} is not Qualcomm's library: it names no version. {advice}")
    return Sdk(folder, version)


def load_sdk() -> None:
    """ExecuTorch opens the libraries by bare name, which finds those already loaded: LD_LIBRARY_PATH is not needed."""
    folder = find_sdk().folder
    os.environ.setdefault("QNN_SDK_ROOT", "")  # while it is unset, ExecuTorch tries to download an SDK
    # ExecuTorch makes Qualcomm's symbols global, their C++ runtime and regex library among them. A native module that
    # is imported after that binds to a mixture of theirs and its own, and crashes.
    import_module("pytorch_tokenizers")
    for name in _LIBRARIES:
        try:
            ctypes.CDLL(str(folder / name))
        except OSError as error:
            raise UnavailableError(
                f"Cannot load {name}: {error}. Install the library that it lacks, or use the `qnn` extra."
            ) from None
