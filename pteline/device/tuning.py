"""Choosing between builds of one target by their time to the first token."""

from pteline.device.results import DeviceResult, DeviceResults, Outcome, Speed
from pteline.records import Record, Stored

TUNING_FILE = "tuning.json"
TUNING_REPORT_FILES = ("tuning.html", "tuning.md")


class Setting(Record):
    prefill_ar_len: int
    num_sharding: int

    @property
    def label(self) -> str:
        return f"ar{self.prefill_ar_len}x{self.num_sharding}"


class Candidate(Setting):
    ttft_ms: float | None
    decode_tps: float | None
    outcome: Outcome
    message: str
    speeds: list[Speed]


class Tuning(Stored):
    candidates: list[Candidate]
    best: Candidate | None
    device: str | None
    message: str

    @property
    def remarks(self) -> list[str]:
        failed = [f"{_words(c, with_shards=True)} failed {c.message}" for c in self.candidates if not c.speeds]
        return [f"Medians and ranges on {self.device}.", *failed]


def choose(settings: list[Setting], measured: DeviceResults) -> Tuning:
    candidates = [_candidate(setting, measured.results[setting.label]) for setting in settings]
    ranked = sorted((c for c in candidates if c.ttft_ms is not None), key=lambda candidate: candidate.ttft_ms or 0)
    device = measured.results[settings[0].label].device
    if not ranked:
        message = f"No candidate was timed: {candidates[0].message.rstrip('.')}."
    else:
        with_shards = len({setting.num_sharding for setting in settings}) > 1
        message = f"The first token comes soonest with {_words(ranked[0], with_shards)}, in {ranked[0].ttft_ms:.1f} ms."
        close = [other for other in ranked[1:] if _overlaps(ranked[0], other)]
        if names := ", ".join(f"{c.prefill_ar_len}" + f" in {c.num_sharding} shards" * with_shards for c in close):
            message += f" Its range overlaps that of {names}, so more repeats could change the order."
    return Tuning(candidates=candidates, best=next(iter(ranked), None), device=device and str(device), message=message)


def _candidate(setting: Setting, result: DeviceResult) -> Candidate:
    figures = {key: getattr(result, key) for key in ("ttft_ms", "decode_tps", "outcome", "message", "speeds")}
    return Candidate(**setting.model_dump(), **figures)


def _words(setting: Setting, with_shards: bool) -> str:
    return f"prefill_ar_len {setting.prefill_ar_len}" + f" and num_sharding {setting.num_sharding}" * with_shards


def _overlaps(best: Candidate, other: Candidate) -> bool:
    return sum(speed.ttft_ms.lowest for speed in other.speeds) <= sum(speed.ttft_ms.highest for speed in best.speeds)
