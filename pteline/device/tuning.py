"""Choosing between builds of one target by their time to the first token, and by their decode rate."""

from statistics import fmean
from typing import Annotated

from pteline.device.results import DeviceResult, DeviceResults, Outcome, Speed
from pteline.ir.lookahead import Lookahead
from pteline.records import Record, Stored, UnlessNone

TUNING_FILE = "tuning.json"
TUNING_REPORT_FILES = ("tuning.html", "tuning.md")


class Setting(Record):
    prefill_ar_len: int
    num_sharding: int
    lookahead: Annotated[Lookahead | None, UnlessNone] = None

    @property
    def label(self) -> str:
        shape = "".join(f"{key[0]}{number}" for key, number in self.lookahead or ())
        return f"ar{self.prefill_ar_len}x{self.num_sharding}{shape}"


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
    def decoding_as_best(self) -> list[Candidate]:
        return [each for each in self.candidates if self.best and each.lookahead == self.best.lookahead]

    @property
    def remarks(self) -> list[str]:
        failed = [
            f"{_words(c, with_shards=True)}{f', with {c.lookahead},' * bool(c.lookahead)} failed {c.message}"
            for c in self.candidates
            if not c.speeds
        ]
        return [f"Medians and ranges on {self.device}.", *failed]


def choose(settings: list[Setting], measured: DeviceResults) -> Tuning:
    candidates = [_candidate(setting, measured.results[setting.label]) for setting in settings]
    timed = [candidate for candidate in candidates if candidate.speeds]
    # Lookahead changes only the decode graph, and the prefill length only the other.
    rates = {c.lookahead: fmean(o.decode_tps or 0 for o in timed if o.lookahead == c.lookahead) for c in timed}
    fastest = max(rates, key=rates.__getitem__, default=None)
    ranked = sorted((c for c in timed if c.lookahead == fastest), key=lambda candidate: candidate.ttft_ms or 0)
    device = measured.results[settings[0].label].device
    if not ranked:
        message = f"No candidate was timed: {candidates[0].message.rstrip('.')}."
    else:
        with_shards = len({setting.num_sharding for setting in settings}) > 1
        message = f"The first token comes soonest with {_words(ranked[0], with_shards)}, in {ranked[0].ttft_ms:.1f} ms."
        close = [other for other in ranked[1:] if _overlaps(ranked[0], other)]
        if names := ", ".join(f"{c.prefill_ar_len}" + f" in {c.num_sharding} shards" * with_shards for c in close):
            message += f" Its range overlaps that of {names}, so more repeats could change the order."
        if len({setting.lookahead for setting in settings}) > 1:
            rate = f"Decoding is fastest with {fastest}, at {rates[fastest]:.1f} tokens/s."
            message = f"{rate} {message}" if ranked[1:] else rate
    return Tuning(candidates=candidates, best=next(iter(ranked), None), device=device and str(device), message=message)


def _candidate(setting: Setting, result: DeviceResult) -> Candidate:
    figures = {key: getattr(result, key) for key in ("ttft_ms", "decode_tps", "outcome", "message", "speeds")}
    return Candidate(**setting.model_dump(), **figures)


def _words(setting: Setting, with_shards: bool) -> str:
    return f"prefill_ar_len {setting.prefill_ar_len}" + f" and num_sharding {setting.num_sharding}" * with_shards


def _overlaps(best: Candidate, other: Candidate) -> bool:
    return sum(speed.ttft_ms.lowest for speed in other.speeds) <= sum(speed.ttft_ms.highest for speed in best.speeds)
