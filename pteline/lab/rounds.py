"""Warming up, cooling down and repeating, on any device."""

import time
from typing import NamedTuple, Protocol

from pteline.device.orders import Order
from pteline.device.readings import Reading, Trial
from pteline.errors import LabError
from pteline.process.progress import report_progress

_COOLING_POLL_SECONDS = 5


class ModelError(Exception):
    """The file is at fault, so another device would do no better."""


class Warmth(NamedTuple):
    celsius: float | None
    is_hot: bool


class Driver(Protocol):
    def warmth(self) -> Warmth: ...

    def run(self, label: str, prompt: int) -> Reading:
        """Load a model afresh, and answer one of the order's prompts. Raises ModelError or LabError."""


def run_rounds(order: Order, driver: Driver, cool_seconds: float) -> dict[str, Trial]:
    """Models take turns, so that a device which slows down treats them alike."""
    warm_up = [index for index, prompt in enumerate(order.prompts) if not prompt.is_timed]
    timed = [index for index, prompt in enumerate(order.prompts) if prompt.is_timed]
    turns = [(prompt, label) for prompt in warm_up + timed * order.repeats for label in order.models]
    readings: dict[str, list[Reading]] = {label: [] for label in order.models}
    failures: dict[str, str] = {}
    for done, (prompt, label) in enumerate(turns):
        report_progress(done, len(turns))
        if label not in failures:
            celsius = _cooled(driver, cool_seconds) if prompt in timed else None
            try:
                readings[label].append(driver.run(label, prompt).model_copy(update={"temperature_c": celsius}))
            except ModelError as error:
                failures[label] = str(error)
    return {label: Trial(readings=readings[label], failure=failures.get(label)) for label in order.models}


def _cooled(driver: Driver, seconds: float) -> float | None:
    deadline = time.monotonic() + seconds
    while (warmth := driver.warmth()).is_hot:
        if (left := deadline - time.monotonic()) <= 0:
            raise LabError(
                f"it was still hot after {seconds:g} s, at {warmth.celsius} °C. Cool it, or raise the lab's "
                "max_temperature_c or cool_timeout"
            )
        time.sleep(min(_COOLING_POLL_SECONDS, left))
    return warmth.celsius
