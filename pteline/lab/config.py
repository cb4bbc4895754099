"""A lab's config file."""

import re
import socket
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat, ValidationError, ValidationInfo

from pteline.device.options import Serial
from pteline.documents import describe_problems, read_mapping, refuse
from pteline.quant.recipe import FormatVersion
from pteline.records import Seconds, Settings


def _existing(path: Path, info: ValidationInfo) -> Path:
    if not (found := (info.context or Path.cwd()) / path.expanduser()).exists():
        raise ValueError(f"{found} does not exist. Build or unpack it there, or correct the path.")
    return found


def _program(given: str, info: ValidationInfo) -> str:
    return str(_existing(Path(given), info)) if "/" in given else given


def _name(given: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", given):
        raise ValueError("use only letters, digits, '.', '_' and '-'.")
    return given


_Path = Annotated[Path, AfterValidator(_existing)]
_Time = Annotated[Seconds, Field(gt=0)]


class AndroidConfig(Settings):
    adb: Annotated[str, AfterValidator(_program)] = "adb"
    adb_host: str | None = None
    adb_port: int | None = Field(default=None, ge=1, le=65535)
    serials: list[Serial] = []  # empty is all
    socs: dict[Serial, Annotated[str, AfterValidator(str.upper)]] = {}  # by serial, where a device does not say
    llama_main: _Path | None = None
    qnn_llama_runner: _Path | None = None
    qnn_backend: _Path | None = None
    qnn_sdk: _Path | None = None
    max_temperature_c: float = 40
    adb_timeout: _Time = 30
    run_timeout: _Time = 600


class LabConfig(Settings):
    format_version: FormatVersion = 1
    name: Annotated[str, AfterValidator(_name)] = Field(default_factory=socket.gethostname)
    host: bool | None = None  # None is true without `android`
    android: AndroidConfig | None = None
    cool_timeout: _Time = 600
    lease: Annotated[Seconds, Field(ge=3)] = 60
    cache_gb: PositiveFloat = 20

    @property
    def offers_host(self) -> bool:
        return self.android is None if self.host is None else self.host


def load_lab(path: Path) -> LabConfig:
    path = path.expanduser().absolute()
    content = read_mapping(path)
    if "targets" in content:
        raise refuse(path, ["this is a pipeline's config. A lab has its own, and the line `name: my-lab` is enough."])
    if "android" in content:  # the key alone asks for phones
        content["android"] = content["android"] or {}
    try:
        lab = LabConfig.model_validate(content, context=path.parent)
    except ValidationError as error:
        raise refuse(path, describe_problems(error, LabConfig)) from None
    if not lab.offers_host and not lab.android:
        raise refuse(path, ["host: with false and no `android`, the lab has no device. Remove it."])
    return lab
