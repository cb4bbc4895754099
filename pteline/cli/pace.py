"""How long a piece of work has left, from how fast it has moved."""

import time
from collections.abc import Callable

_SETTLING_SECONDS = 5


class Pace:
    """It counts from the first report, so neither starting up nor work that was resumed misleads it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._first: tuple[float, float] | None = None

    def describe(self, fraction: float) -> str:
        started, start = self._first = self._first or (self._clock(), fraction)
        seconds = self._clock() - started
        if seconds < _SETTLING_SECONDS or not start < fraction < 1:
            return f"{fraction:.0%}"
        left = seconds * (1 - fraction) / (fraction - start)
        return f"{fraction:.0%}, about {f'{left / 60:.0f} min' if left >= 90 else f'{left:.0f} s'} left"
