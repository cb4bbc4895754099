"""How long a piece of work has left, from how fast it has moved."""

import time
from collections.abc import Callable
from math import inf

_SETTLING_SECONDS = 5


class Pace:
    """It counts from the first report, so neither starting up nor work that was resumed misleads it.

    A report that goes back begins a new pass, as when Qualcomm's ranges follow the rounding.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._first, self._latest = (0.0, 0.0), inf

    def describe(self, fraction: float) -> str:
        now = self._clock()
        if fraction < self._latest:
            self._first = (now, fraction)
        (started, start), self._latest = self._first, fraction
        seconds = now - started
        if seconds < _SETTLING_SECONDS or not start < fraction < 1:
            return f"{fraction:.0%}"
        left = seconds * (1 - fraction) / (fraction - start)
        return f"{fraction:.0%}, about {f'{left / 60:.0f} min' if left >= 90 else f'{left:.0f} s'} left"
