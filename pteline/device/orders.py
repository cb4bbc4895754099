"""An order for a run, the devices that labs offer, and whether the two fit."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pteline.device.options import HOST, DeviceChoice
from pteline.files import file_digest
from pteline.records import Record, Stored
from pteline.store.bundle import EXACT_TOOLS, Runner

SCRIPT_FILE = "script.json"


class File(Record):
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    size: int

    @classmethod
    def of(cls, path: Path) -> "File":
        return cls(digest=file_digest(path), size=path.stat().st_size)


class DevicePrompt(Record):
    """The runner's tokenizer makes these tokens of this text. Prompts that are not timed warm the device up."""

    text: str
    tokens: list[int]
    is_timed: bool


class Script(Stored):
    prompts: list[DevicePrompt]


class Need(Stored):
    """What a device must be and have."""

    choice: DeviceChoice
    runner: Runner
    tools: dict[str, str]  # the versions that the files were built with

    @property
    def is_emulated(self) -> bool:
        return self.choice.is_host and bool(self.runner.soc)


class Order(Need):
    title: str
    models: dict[str, File]  # by label; they take turns on one device
    tokenizer: File
    prompts: list[DevicePrompt]
    new_tokens: int
    repeats: int
    store: str = ""  # has each file under its digest
    avoid: list[str] = []  # identities of devices that have failed it
    flags: dict[str, dict[str, str]] = {}  # by label, in place of the runner's

    def flags_of(self, label: str) -> dict[str, str]:
        return self.flags.get(label, self.runner.flags)


class Offer(Stored):
    lab: str
    serial: str
    identity: str  # the same for every lab that sees this device
    product: str = ""
    soc: str | None = None
    architectures: list[int] = []  # of the NPUs that the lab has libraries for
    runners: list[str] = []
    tools: dict[str, str] = {}
    problem: str | None = None  # why it takes no run

    def __str__(self) -> str:
        details = ", ".join(filter(None, [self.product, self.soc]))
        where = f"{self.serial} in the lab {self.lab}" if self.lab else "this machine"
        return f"{where} ({details})" if details else where


def is_asked_for(order: Need, offer: Offer) -> bool:
    choice = order.choice
    return choice.lab in (None, offer.lab) and choice.serial in (None, offer.serial)


def mismatch(order: Need, offer: Offer) -> str | None:
    """Why this device cannot take this order."""
    runner = order.runner
    if not is_asked_for(order, offer):
        return "it is not the one asked for"
    if offer.problem:
        return offer.problem
    if offer.serial == HOST and runner.soc and not order.is_emulated:
        return "it has no NPU"
    for soc in (order.choice.soc, None if order.is_emulated else runner.soc):
        if soc not in (None, offer.soc):
            return f"its SoC is {offer.soc or 'unknown'}, not {soc}"
    if runner.name not in offer.runners:
        return "its lab's config has no runner for this file"
    if runner.architecture and not order.is_emulated and runner.architecture not in offer.architectures:
        return f"its lab's SDK has no libraries for HTP v{runner.architecture}"
    for tool, version in order.tools.items():
        theirs = offer.tools.get(tool, "")
        # Of other tools, a later one loads an earlier one's files.
        if theirs != version if tool in EXACT_TOOLS else _release(theirs) < _release(version):
            return f"its lab's {tool} is {offer.tools.get(tool, 'missing')}, and the file was built with {version}"
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
