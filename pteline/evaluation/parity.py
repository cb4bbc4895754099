"""Whether a file computes its simulation, judged in KL under a ceiling that no model or config can move."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from pteline.evaluation.checks import ROUNDING_MARGIN, at_most, logit_limit, logits_match
from pteline.evaluation.measurements import Check
from pteline.evaluation.metrics import difference
from pteline.quant.encodings import Encodings

KL_CEILING = 0.025
MOST_ROUNDING_KL = 0.25  # in KL; past it, a right file with 8-bit activations cannot be told from a wrong one
# What a right file may need even where rounding moves nothing. An NPU approximates softmax, sigmoid and norms.
_CPU_FLOOR, _NPU_FLOOR = 0.001, 0.004
_NPU_NOISE = 1.5  # at 8 bits its kernels also round inside an operator, where the simulation does not
NEAR_TIE, NEAR_TIE_CEILING, _EXACT_TIE = 1.0, 3.0, 0.01  # in nats below the host's best token
_TIE_SPREADS = 10  # times the root of a KL, this is about four deviations of the gap between two logits


@dataclass(frozen=True)
class Parity:
    encodings: Encodings
    rounding_kl: float = 0.0  # how far rounding the activations moves the simulation, on some of the text
    float32_error: float = 0.0

    def check(
        self,
        name: str,
        what: str,
        simulated: Tensor,
        actual: Tensor,
        last_position: int,
        unrounded: Callable[[], Tensor],
    ) -> Check:
        """Compare rows of logits. `unrounded` gives the same rows without rounded activations, and is seldom called."""
        score, encodings = difference(simulated, actual, last_position), self.encodings
        other = f"{what}, over {score.tokens} positions up to {last_position},"
        if not (encodings.weights or rounds_activations(encodings)):
            return logits_match(name, other, score, "lower", self.float32_error)
        value, limit, subject, cause = score.kl, self._limit(self.rounding_kl), f"KL to {other}", "lower"
        if value > limit and rounds_activations(encodings):
            # Rounding is much worse at some positions than at others, so look at these very ones.
            rounding = difference(exact := unrounded(), simulated).kl
            limit = self._limit(max(rounding, self.rounding_kl))
            if value > limit == KL_CEILING and (encodings.activations or encodings.arithmetic == "uint8"):
                # 8-bit activations round independently in file and simulation, so only what the file adds counts.
                explained = min(rounding, MOST_ROUNDING_KL) * (1 if encodings.activations else _NPU_NOISE)
                value = min(value, max(difference(exact, actual).kl - explained, 0))
                subject += f" beyond the {rounding:.3g} that rounding the activations causes,"
                cause = "quantize" if rounding > MOST_ROUNDING_KL else cause
        return at_most(name, subject, value, limit, "kl", cause, last_position)

    def near_tie(self, parity_kl: float, is_exact: bool = True) -> float:
        """Return the near tie for another runner on this machine. `is_exact` is False if the runtime itself rounds."""
        rounds = rounds_activations(self.encodings) or not is_exact
        return near_tie(parity_kl) if rounds else exact_tie(self.float32_error)

    def _limit(self, rounding_kl: float) -> float:
        if not rounds_activations(self.encodings):
            return logit_limit(self.float32_error) ** 2 / 8  # the most that logits within half of it can cause
        floor = _CPU_FLOOR if self.encodings.activations else _NPU_FLOOR
        return min(max(floor, ROUNDING_MARGIN * rounding_kl), KL_CEILING)


def near_tie(parity_kl: float) -> float:
    """Return how much a runner's token may lack of the best, for a file that is this far from its simulation."""
    return min(max(NEAR_TIE, _TIE_SPREADS * parity_kl**0.5), NEAR_TIE_CEILING)


def exact_tie(float32_error: float) -> float:
    """Return the same for two runners that both compute in float32."""
    return max(_EXACT_TIE, 2 * logit_limit(float32_error))


def rounds_activations(encodings: Encodings) -> bool:
    return bool(encodings.activations) or encodings.arithmetic != "float32"
