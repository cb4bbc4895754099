"""The checks that a file is the one that was meant. Unlike the quality gates, they have fixed limits."""

from pteline.evaluation.measurements import Check, Score

MAX_LOGIT_ERROR = 1e-3
_LOGIT_CEILING = 0.25  # however badly a model is conditioned; Pythia needs about 0.1
MIN_SNR_DB = 30.0
# A last-bit difference flips a few activation roundings, and those flip more, until the .pte and the simulation
# round independently. Two independent roundings are twice as far apart as one is from none; this is double that.
ROUNDING_MARGIN = 4.0
_ROUNDING_MARGIN_DB = 6.0


def at_most(name: str, what: str, value: float, limit: float, cause: str) -> Check:
    # Written so that NaN fails.
    return Check(name=name, passed=value <= limit, detail=f"{what} is {value:.4g}, and may be {limit:.4g}", cause=cause)


def logit_limit(float32_error: float) -> float:
    """`float32_error` is how far transformers in float32 is from itself in float64. Nothing can be held closer."""
    return min(max(MAX_LOGIT_ERROR, ROUNDING_MARGIN * float32_error), _LOGIT_CEILING)


def logits_match(name: str, other: str, score: Score, cause: str, float32_error: float = 0.0) -> Check:
    what = f"the largest logit difference from {other}"
    return at_most(name, what, score.max_logit_error, logit_limit(float32_error), cause)


def agrees_in_kl(name: str, other: str, score: Score, rounding_kl: float | None, float32_error: float = 0.0) -> Check:
    """`rounding_kl` is how far rounding the activations moves the simulation itself; None if none is rounded."""
    if rounding_kl is None:
        return logits_match(name, other, score, "lower", float32_error)
    return at_most(name, f"KL to {other}", score.kl, ROUNDING_MARGIN * rounding_kl, "lower")


def agrees_in_snr(name: str, what: str, score: Score, rounding_snr_db: float) -> Check:
    """Only a recipe whose own rounding is louder than MIN_SNR_DB, as 8-bit activations are, gets a lower limit."""
    limit = min(MIN_SNR_DB, rounding_snr_db - _ROUNDING_MARGIN_DB)
    detail = f"{what} agree to {score.snr_db:.1f} dB over {score.tokens} positions, and must reach {limit:.1f}"
    return Check(name=name, passed=score.snr_db >= limit, detail=detail, cause="lower")


def in_stock_runner(problem: str | None) -> Check:
    detail = f"in the stock runner, {problem or 'the file continues a prompt as in the host runtime'}"
    return Check(name="stock_runner", passed=problem is None, detail=detail, cause="lower")


def no_problems(name: str, problems: list[str], otherwise: str, cause: str = "lower") -> Check:
    return Check(name=name, passed=not problems, detail="; ".join(problems) or otherwise, cause=cause)
