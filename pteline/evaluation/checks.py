"""Building checks, and the limits of those that compare logits or tensors. No config moves these."""

from pteline.device.agreement import Agreement
from pteline.evaluation.measurements import Check, Score, Unit

MAX_LOGIT_ERROR = 1e-3
LOGIT_CEILING = 0.25  # however badly a model is conditioned; Pythia needs about 0.1
MIN_SQNR_DB = 30.0
SQNR_FLOOR_DB = 10.0  # however coarse a model's own rounding is
# A last-bit difference flips a few activation roundings, and those flip more, until the .pte and the simulation
# round independently. Two independent roundings are twice as far apart as one is from none; this is double that.
ROUNDING_MARGIN = 4.0
_ROUNDING_MARGIN_DB = 6.0


def at_most(
    name: str, what: str, value: float, limit: float, unit: Unit, cause: str, last_position: int | None = None
) -> Check:
    """Return a check that `value` is within the limit. NaN is not."""
    detail = f"{what} is {value:.4g}, and may be {limit:.4g}"
    figures = {"value": value, "limit": limit, "unit": unit, "last_position": last_position}
    return Check(name=name, passed=value <= limit, detail=detail, cause=cause, **figures)


def at_least(
    name: str, what: str, value: float, limit: float, unit: Unit, cause: str, last_position: int | None = None
) -> Check:
    update = {"passed": value >= limit, "detail": f"{what} is {value:.4g}, and must reach {limit:.4g}"}
    return at_most(name, what, value, limit, unit, cause, last_position).model_copy(update=update)


def logit_limit(float32_error: float) -> float:
    """`float32_error` is how far transformers in float32 is from itself in float64. Nothing can be held closer."""
    return min(max(MAX_LOGIT_ERROR, ROUNDING_MARGIN * float32_error), LOGIT_CEILING)


def logits_match(name: str, other: str, score: Score, cause: str, float32_error: float = 0.0) -> Check:
    what, limit = f"the largest logit difference from {other}", logit_limit(float32_error)
    return at_most(name, what, score.max_logit_error, limit, "logits", cause, score.last_position)


def tensors_match(name: str, what: str, sqnr_db: float, rounding_db: float, last_position: int | None = None) -> Check:
    """Check tensors that are not logits. `rounding_db` is the simulation's SQNR against itself without rounding."""
    limit = max(SQNR_FLOOR_DB, min(MIN_SQNR_DB, rounding_db - _ROUNDING_MARGIN_DB))
    return at_least(name, f"the SQNR in dB of {what}", sqnr_db, limit, "dB", "lower", last_position)


def agreement_check(name: str, detail: str, agreement: Agreement, cause: str) -> Check:
    check = at_most(name, "", agreement.shortfall, agreement.limit, "nats", cause, agreement.last_position)
    return check.model_copy(update={"detail": detail})


def no_problems(name: str, problems: list[str], otherwise: str, cause: str = "lower") -> Check:
    return Check(name=name, passed=not problems, detail="; ".join(problems) or otherwise, cause=cause)
