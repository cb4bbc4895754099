"""A device's figures as cells, for the terminal and the reports alike."""

from typing import NamedTuple

from pteline.device.results import Speed, Spread
from pteline.device.tuning import Tuning

_FIGURES = {
    "load_ms": "Load (ms)",
    "ttft_ms": "First token (ms)",
    "prefill_tps": "Prefill (tokens/s)",
    "decode_tps": "Decode (tokens/s)",
    "tokens_per_call": "Tokens a call",
    "temperature_c": "°C",
}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def speed_table(speeds: list[Speed]) -> Table:
    shown = {key: header for key, header in _FIGURES.items() if any(getattr(speed, key) for speed in speeds)}
    rows = [[str(speed.prompt_tokens), *(_cell(getattr(speed, key)) for key in shown)] for speed in speeds]
    return Table(["Prompt tokens", *shown.values()], rows)


def tuning_table(tuning: Tuning) -> Table:
    lengths = [speed.prompt_tokens for speed in tuning.best.speeds] if tuning.best else []
    rows = [
        [
            str(candidate.prefill_ar_len),
            str(candidate.num_sharding),
            *(str(number) for _, number in candidate.lookahead or ()),
            *([_cell(speed.ttft_ms) for speed in candidate.speeds] or ["failed"] * len(lengths)),
            f"{candidate.decode_tps:.1f}" if candidate.decode_tps else "",
            "best" if candidate == tuning.best else "",
        ]
        for candidate in tuning.candidates
    ]
    times = [f"First token after {length} (ms)" for length in lengths]
    shape = [key for key, _ in tuning.candidates[0].lookahead or ()]
    return Table(["prefill_ar_len", "Shards", *shape, *times, _FIGURES["decode_tps"], ""], rows)


def _cell(spread: Spread | None) -> str:
    return format(spread, ".0f" if spread.median >= 100 else ".1f") if spread else ""
