"""Two ways to keep the keys or values of past tokens in the fixed window that a static graph reads."""

from math import prod
from typing import Any

import numpy

Array = numpy.ndarray[Any, Any]


class KvUpdater:
    """`window` is contiguous, and `axis` counts tokens. The mask must open the slots in `filled`, and no others."""

    window: Array

    def __init__(self, shape: tuple[int, ...], dtype: Any, axis: int) -> None:
        self.axis = axis
        self.width = shape[axis]
        self.count = 0

    @property
    def filled(self) -> slice:
        raise NotImplementedError

    @property
    def contents(self) -> Array:
        return along(self.window, self.axis, self.filled)

    def append(self, new: Array) -> None:
        added = new.shape[self.axis]
        if self.count + added > self.width:
            raise ValueError(f"{self.count + added} tokens do not fit a window of {self.width}")
        self._advance(added)
        along(self.contents, self.axis, slice(self.count - added, None))[...] = new

    def _advance(self, added: int) -> None:
        self.count += added


class SmartMask(KvUpdater):
    """The window stays where it is, and fills from the left."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, axis: int) -> None:
        super().__init__(shape, dtype, axis)
        self.window = numpy.zeros(shape, dtype)

    @property
    def filled(self) -> slice:
        return slice(0, self.count)


class ShiftPointer(KvUpdater):
    """The window slides along a longer buffer, so the past moves left without being copied.

    The slots that this uncovers at the end of each row are the empty ones at the start of the next row.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, axis: int) -> None:
        super().__init__(shape, dtype, axis)
        self._step = prod(shape[axis:][1:])
        self._buffer = numpy.zeros(prod(shape) + self.width * self._step, dtype)
        self.window = self._buffer[: prod(shape)].reshape(shape)

    @property
    def filled(self) -> slice:
        return slice(self.width - self.count, self.width)

    def _advance(self, added: int) -> None:
        super()._advance(added)
        self.window = self._buffer[self.count * self._step :][: self.window.size].reshape(self.window.shape)


UPDATERS: dict[str, type[KvUpdater]] = {"smart_mask": SmartMask, "shift_pointer": ShiftPointer}


def along(array: Array, axis: int, slots: slice) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (slots,)]
