"""From a lab's readings to one model's result."""

from statistics import fmean, median
from typing import Annotated, Literal

from pteline.device.agreement import Agreement
from pteline.device.orders import DevicePrompt, Offer
from pteline.device.readings import LabReport, Reading
from pteline.records import Record, Stored, UnlessNone

RESULTS_FILE = "device.json"

Outcome = Literal["measured", "emulated", "model_failed", "lab_failed", "not_run"]


class Spread(Record):
    median: float
    lowest: float
    highest: float

    def __format__(self, style: str) -> str:
        return f"{self.median:{style}} ({self.lowest:{style}} to {self.highest:{style}})"


class Speed(Record):
    """A rate is missing if no run took a measurable time, or went past its first token."""

    prompt_tokens: int
    runs: int
    load_ms: Spread
    ttft_ms: Spread
    prefill_tps: Spread | None
    decode_tps: Spread | None
    temperature_c: Spread | None
    tokens_per_call: Annotated[Spread | None, UnlessNone] = None  # of lookahead


class DeviceResult(Record):
    outcome: Outcome
    message: str
    device: Offer | None = None
    speeds: list[Speed] = []  # never an emulator's
    note: str = ""
    earlier_failures: list[str] = []
    agreement: Agreement | None = None
    is_emulated: bool = False

    @property
    def ttft_ms(self) -> float | None:
        """The mean over the prompt lengths."""
        return fmean(speed.ttft_ms.median for speed in self.speeds) if self.speeds else None

    @property
    def decode_tps(self) -> float | None:
        """At the prompt length where it is lowest."""
        return min((speed.decode_tps.median for speed in self.speeds if speed.decode_tps), default=None)


class DeviceResults(Stored):
    results: dict[str, DeviceResult]  # by the model's label

    @property
    def are_worth_keeping(self) -> bool:
        return any(result.outcome in ("measured", "emulated") for result in self.results.values())


def result_of(
    report: LabReport,
    label: str,
    prompts: list[DevicePrompt],
    agreement: Agreement | None,
    is_emulated: bool,
    note: str,
) -> DeviceResult:
    """`agreement` is None unless the model ran to the end."""
    outcome: Outcome
    speeds: list[Speed] = []
    if report.outcome != "ran":
        outcome, message = report.outcome, report.message
    else:
        trial = report.trials[label]
        is_sound, message = bool(agreement and not agreement.problem), trial.failure or str(agreement)
        outcome = "model_failed" if not is_sound else "emulated" if is_emulated else "measured"
        message = f"on {'the emulator of ' if is_emulated else ''}{report.device}, {message}"
        for index, prompt in enumerate(prompts):
            if outcome == "measured" and prompt.is_timed:
                speeds.append(_speed(len(prompt.tokens), [r for r in trial.readings if r.prompt == index]))
    return DeviceResult(
        outcome=outcome,
        message=message,
        device=report.device,
        speeds=speeds,
        note=note,
        earlier_failures=report.earlier_failures,
        agreement=agreement,
        is_emulated=is_emulated,
    )


def _speed(prompt_tokens: int, readings: list[Reading]) -> Speed:
    prefill = [1000 * prompt_tokens / r.ttft_ms for r in readings if r.ttft_ms]
    decode = [1000 * r.decoded / r.decode_ms for r in readings if r.decoded and r.decode_ms]
    temperatures = [r.temperature_c for r in readings if r.temperature_c is not None]
    per_call = [r.decoded / (r.decoded - r.accepted) for r in readings if r.accepted is not None and r.decoded]
    return Speed(
        prompt_tokens=prompt_tokens,
        runs=len(readings),
        load_ms=_spread([r.load_ms for r in readings]),
        ttft_ms=_spread([r.ttft_ms for r in readings]),
        prefill_tps=_spread(prefill) if prefill else None,
        decode_tps=_spread(decode) if decode else None,
        temperature_c=_spread(temperatures) if temperatures else None,
        tokens_per_call=_spread(per_call) if per_call else None,
    )


def _spread(values: list[float]) -> Spread:
    return Spread(median=median(values), lowest=min(values), highest=max(values))
