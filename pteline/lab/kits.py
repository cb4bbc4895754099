"""The programs and libraries that a lab pushes, by their names on the device."""

import re
from pathlib import Path

from pteline.device.qualcomm import SDK, build_id
from pteline.errors import InputError
from pteline.lab.config import AndroidConfig
from pteline.store.bundle import STATIC_RUNNER, TEXT_RUNNER, Runner

PROGRAMS = {TEXT_RUNNER: "llama_main", STATIC_RUNNER: "qnn_llama_runner"}
_BACKEND_LIBRARY = "libqnn_executorch_backend.so"
_ANDROID = "lib/aarch64-android"
_SHARED = ("libQnnHtp.so", "libQnnSystem.so", "libQnnHtpPrepare.so")


def check_kits(config: AndroidConfig) -> None:
    qualcomm = {key: getattr(config, key) for key in ("qnn_llama_runner", "qnn_backend", "qnn_sdk")}
    if not config.llama_main and not any(qualcomm.values()):
        raise InputError("android: name a runner, in llama_main or qnn_llama_runner.")
    if any(qualcomm.values()) and (lacking := [key for key, path in qualcomm.items() if not path]):
        raise InputError(f"android: Qualcomm's runner also needs {' and '.join(lacking)}.")
    for key in ("llama_main", "qnn_llama_runner", "qnn_backend"):
        if (path := getattr(config, key)) and not path.is_file():
            raise InputError(f"android.{key}: {path} is a folder. Name the file itself.")
    for path in (config.qnn_sdk / _ANDROID / name for name in _SHARED if config.qnn_sdk):
        if not path.is_file() or not path.stat().st_size:
            raise InputError(f"android.qnn_sdk: {path} is missing. Give the root of a QAIRT SDK.")


def runners_of(config: AndroidConfig) -> list[str]:
    return [name for name, program in PROGRAMS.items() if getattr(config, program)]


def tools_of(config: AndroidConfig) -> dict[str, str]:
    return {SDK: build_id(config.qnn_sdk / _ANDROID / _SHARED[0]) or "unknown"} if config.qnn_sdk else {}


def architectures_of(config: AndroidConfig) -> list[int]:
    if not (sdk := config.qnn_sdk):
        return []
    folders = (re.fullmatch(r"hexagon-v(\d+)", path.name) for path in (sdk / "lib").iterdir())
    numbers = sorted(int(match[1]) for match in folders if match)
    return [number for number in numbers if all(path.is_file() for path in _for_architecture(sdk, number))]


def kit_for(config: AndroidConfig, runner: Runner) -> dict[str, Path]:
    kit = {PROGRAMS[runner.name]: getattr(config, PROGRAMS[runner.name])}
    if runner.architecture and (sdk := config.qnn_sdk):
        libraries = [*(sdk / _ANDROID / name for name in _SHARED), *_for_architecture(sdk, runner.architecture)]
        kit |= {path.name: path for path in libraries} | {_BACKEND_LIBRARY: config.qnn_backend}
    return kit


def _for_architecture(sdk: Path, number: int) -> list[Path]:
    return [
        sdk / _ANDROID / f"libQnnHtpV{number}Stub.so",
        sdk / f"lib/hexagon-v{number}/unsigned/libQnnHtpV{number}Skel.so",
    ]
