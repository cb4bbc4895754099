"""From measurements to a verdict that names the first rung that fails, and the stage at fault."""

from typing import Literal

from pteline.evaluation.measurements import Agreement, Measurements, Score
from pteline.quant.recipe import Gates
from pteline.records import Record, Stored

VERDICT_FILE = "validation.json"

MAX_LOGIT_ERROR = 1e-3
# A last-bit difference flips a few activation roundings, and those flip more, until the .pte and the simulation
# round independently. Two independent roundings are twice as far apart as one is from none; this is double that.
ROUNDING_MARGIN = 4.0

_ADVICE = {
    "checkpoint": "pteline computes something else than transformers does for this model; please report it.",
    "quantize": "Use a recipe with more bits, calibrate on your own text, or raise the limit if you accept the loss.",
    "lower": "The file does not compute what was quantized. Run `pteline doctor`, and please report it.",
    "tokenizer": "Export with a tokenizer.json that ExecuTorch can read.",
}


class Check(Record):
    name: str
    passed: bool
    detail: str
    cause: str  # what is at fault if this is the first check to fail


class Rung(Record):
    name: str
    title: str
    status: Literal["reference", "passed", "failed", "not run"]
    score: Score | None = None
    checks: list[Check] = []


class Verdict(Stored):
    passed: bool
    cause: str | None
    message: str
    gates: Gates
    rungs: list[Rung]
    measurements: Measurements


def judge(measured: Measurements, gates: Gates) -> Verdict:
    rungs = [
        Rung(name="transformers", title="transformers in float", status="reference"),
        _rung(
            "float",
            "our float graph",
            measured.float_graph,
            [_logits_match(measured.float_graph, "transformers", "checkpoint")],
        ),
        _rung("simulation", "the quantized simulation", measured.simulation, _quality(measured.simulation, gates)),
        _rung("host", "the .pte on the host", measured.host, _build_checks(measured) + _quality(measured.host, gates)),
        Rung(name="device", title="the .pte on a device", status="not run"),
    ]
    failures = ((rung, check) for rung in rungs for check in rung.checks if not check.passed)
    cause, message = None, "Every gate passed."
    if failure := next(failures, None):
        rung, check = failure
        cause = check.cause
        message = f"Cause: {cause}. The first rung to fail is {rung.title}: {check.detail}. {_ADVICE[cause]}"
    return Verdict(passed=not cause, cause=cause, message=message, gates=gates, rungs=rungs, measurements=measured)


def _rung(name: str, title: str, score: Score, checks: list[Check]) -> Rung:
    passed = all(check.passed for check in checks)
    return Rung(name=name, title=title, status="passed" if passed else "failed", score=score, checks=checks)


def _at_most(name: str, what: str, value: float, limit: float, cause: str) -> Check:
    # Written so that NaN fails.
    return Check(name=name, passed=value <= limit, detail=f"{what} is {value:.4g}, and may be {limit:.4g}", cause=cause)


def _quality(score: Score, gates: Gates) -> list[Check]:
    return [
        _at_most("max_kl", "KL to the float model (max_kl)", score.kl, gates.max_kl, "quantize"),
        _at_most(
            "max_ppl_ratio", "the perplexity ratio (max_ppl_ratio)", score.ppl_ratio, gates.max_ppl_ratio, "quantize"
        ),
    ]


def _logits_match(score: Score, other: str, cause: str, name: str = "float_parity") -> Check:
    return _at_most(name, f"the largest logit difference from {other}", score.max_logit_error, MAX_LOGIT_ERROR, cause)


def _agrees(name: str, other: str, agreement: Agreement, least_rounding_kl: float | None) -> Check:
    if agreement.rounding_kl is None:
        return _logits_match(agreement.score, other, "lower", name)
    limit = ROUNDING_MARGIN * max(agreement.rounding_kl, least_rounding_kl or 0)
    return _at_most(name, f"KL to {other}", agreement.score.kl, limit, "lower")


def _build_checks(measured: Measurements) -> list[Check]:
    prompt = f"a prompt of {measured.long_prompt_tokens} tokens in {measured.prefill_calls} prefill calls"
    outside = sorted({name for method in measured.program.methods.values() for name in method.undelegated_products})
    problem = measured.stock_runner_problem
    return [
        _agrees("simulation_parity", "the simulation", measured.on_windows, None),
        # Few tokens are scored here, so their own rounding noise can be low by chance.
        _agrees(
            "chunked_prefill",
            f"the simulation after {prompt}",
            measured.after_long_prompt,
            measured.on_windows.rounding_kl,
        ),
        Check(
            name="delegation",
            passed=not outside,
            detail=f"{', '.join(outside)} runs outside the delegate" if outside else "every linear is delegated",
            cause="lower",
        ),
        Check(
            name="stock_runner",
            passed=problem is None,
            detail=f"in the stock runner, {problem or 'the file continues a prompt as in the host runtime'}",
            cause="tokenizer" if "tokenizer.json" in (problem or "") else "lower",
        ),
    ]
