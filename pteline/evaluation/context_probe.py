"""Reading a file's logits at both ends of its context, in prefill and in decode, where the host runs it at speed."""

from collections.abc import Callable
from itertools import accumulate, cycle, takewhile

from torch import Tensor

from pteline.evaluation.context import WholeContext
from pteline.evaluation.measurements import Check, Excess
from pteline.evaluation.metrics import Window, difference, excess_of, session_logits
from pteline.evaluation.parity import Parity
from pteline.runtime.session import Session

_OPENING, _ENDING = 160, 144  # tokens that are fed in short calls


def probe_positions(context: int) -> tuple[list[int], list[int]]:
    """Return where to read logits in two conversations, since a call gives only those of its last token.

    The first is all prefill, in calls of several lengths. The second takes whole chunks to near the end of the
    context, and from there alternates a prefill of two tokens with one decoded token.
    """
    opening = takewhile(lambda end: end <= min(_OPENING, context), accumulate(cycle((2, 5, 3, 2, 4))))
    decoded = range(context - 1, context - 1 - min(_ENDING, context // 2), -3)[::-1]
    return [end - 1 for end in opening], [position for last in decoded for position in (last - 1, last)]


class ContextProbe:
    """Logits that it is given have a row for each scored position of `window`."""

    def __init__(self, whole: WholeContext) -> None:
        self._whole = whole
        self._opening, self._ending = probe_positions(len(whole.tokens) - 1)
        self.window = whole.window([*self._opening, *self._ending])

    def run_to_the_end(self, session: Session) -> Tensor:
        return session_logits(session, self._whole.window(self._ending))

    def parity_checks(
        self, parity: Parity, session: Session, at_end: Tensor, simulated: Tensor, unrounded: Callable[[], Tensor]
    ) -> list[Check]:
        def check(name: str, where: str, positions: list[int], actual: Tensor) -> Check:
            rows, what = _indices(self.window.scored, positions), f"the simulation in {where}"
            return parity.check(name, what, simulated[rows], actual, positions[-1], lambda: unrounded()[rows])

        return [
            check(
                "prefill_parity", "prefill", self._opening, session_logits(session, self._whole.window(self._opening))
            ),
            check("chunked_prefill", "prefill at the end of the context", self._ending[::2], at_end[::2]),
            check("decode_parity", "decode at the end of the context", self._ending[1::2], at_end[1::2]),
        ]

    def excess(self, expected: Tensor, at_end: Tensor, first: Window, in_first: tuple[Tensor, Tensor]) -> Excess | None:
        """Return what the long context adds to KL. `in_first` has transformers' and the file's logits for `first`."""
        places = self._whole.places_of(first)
        if not (both := [position for position in self._ending if position in places]):
            return None
        far = difference(expected[_indices(self.window.scored, both)], at_end[_indices(self._ending, both)], both[-1])
        theirs, ours = (logits[_indices(places, both)] for logits in in_first)
        return excess_of(far, difference(theirs, ours))


def _indices(among: list[int], positions: list[int]) -> list[int]:
    return [among.index(position) for position in positions]
