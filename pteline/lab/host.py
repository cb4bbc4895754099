"""This machine as a device. A file for an NPU runs on its emulator."""

import contextlib
import platform
import re
import socket
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from pteline.backends import BACKENDS
from pteline.device.options import HOST
from pteline.device.orders import Offer, Order
from pteline.device.readings import Reading, Trial, token_bytes
from pteline.errors import UnavailableError
from pteline.lab.rounds import ModelError, Warmth, run_rounds
from pteline.runtime.kernels import load_kernels


def host_offer(lab: str) -> Offer:
    runners, tools = [], dict[str, str]()
    for backend in BACKENDS.values():
        with contextlib.suppress(UnavailableError):
            tools |= backend.tool_versions()
            runners.append(backend.runner_name)
    machine = f"{HOST} {socket.gethostname()} {_text('/etc/machine-id').strip()[:8]}"
    name = re.search(r"^model name\s*: (.+)", _text("/proc/cpuinfo"), re.MULTILINE)
    product = f"{name[1] if name else platform.machine()}, {psutil.cpu_count()} threads"
    return Offer(
        lab=lab, serial=HOST, identity=machine, product=product, runners=list(dict.fromkeys(runners)), tools=tools
    )


def run_on_host(order: Order, files: Mapping[str, Path], cool_seconds: float) -> dict[str, Trial]:
    """`files` are by digest."""
    load_kernels()
    next(backend for backend in BACKENDS.values() if backend.runner_name == order.runner.name).load_tools()
    return run_rounds(order, _Host(order, files), cool_seconds)


class _Host:
    def __init__(self, order: Order, files: Mapping[str, Path]) -> None:
        from tokenizers import Tokenizer

        self._order, self._files = order, files
        self._vocabulary = max(Tokenizer.from_file(str(files[order.tokenizer.digest])).get_vocab().values()) + 1

    def warmth(self) -> Warmth:
        sensors = [sensor for chip in getattr(psutil, "sensors_temperatures", dict)().values() for sensor in chip]
        is_hot = any(sensor.high and sensor.current >= sensor.high for sensor in sensors)
        return Warmth(max((sensor.current for sensor in sensors), default=None), is_hot)

    def run(self, label: str, prompt: int) -> Reading:
        from pteline.runtime.session import open_session

        try:
            started = time.perf_counter()
            session = open_session(self._files[self._order.models[label].digest])
            loaded = time.perf_counter()
            tokens = [int(session.feed(self._order.prompts[prompt].tokens)[: self._vocabulary].argmax())]
            prefilled = time.perf_counter()
            while len(tokens) < self._order.new_tokens:
                tokens.append(int(session.feed(tokens[-1:])[: self._vocabulary].argmax()))
        except RuntimeError as error:
            raise ModelError(f"the runtime failed: {error}") from None
        return Reading(
            prompt=prompt,
            load_ms=1000 * (loaded - started),
            ttft_ms=1000 * (prefilled - loaded),
            decode_ms=1000 * (time.perf_counter() - prefilled),
            decoded=len(tokens) - 1,
            form="tokens",
            answer=token_bytes(tokens).hex(),
        )


def _text(path: str) -> str:
    return Path(path).read_text() if Path(path).is_file() else ""
