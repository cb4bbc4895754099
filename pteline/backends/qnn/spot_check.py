"""A bounded run on Qualcomm's emulator, which takes seconds to minutes for each call.

The simulation supplies the cache, so a call can stand anywhere in the context without the calls before it. Each call
writes its own keys and values over the simulation's, and later calls read them.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil
from typing import Any

import numpy
import psutil
import torch
from torch import Tensor

from pteline.backends.qnn.ops import Cache, cache_names
from pteline.evaluation.logits import RecordedLogits
from pteline.evaluation.metrics import Window, sqnr_db
from pteline.process.progress import report_progress
from pteline.quant.encodings import Encodings, StaticEncoding
from pteline.runtime.hybrid import TOKEN_AXES, StaticModel, as_mask
from pteline.runtime.kv_updaters import Array, along

_PREFILL_POSITIONS, _MOST_PREFILL_CALLS = 32, 8  # at each end of the context
_LARGE, _SMALL = 500_000_000, 10_000_000  # in parameters
_ROWS_A_DECODE = 32  # a prefill call takes as long as one decode call, and one more for each this many rows


@dataclass(frozen=True)
class EmulatorCall:
    """Each stretch of positions sees the cache before its start, and itself."""

    is_prefill: bool
    stretches: tuple[range, ...]

    @property
    def positions(self) -> list[int]:
        return [position for stretch in self.stretches for position in stretch]

    @property
    def cost(self) -> int:
        return _ROWS_A_DECODE + len(self.positions)


def plan_calls(
    context: int, chunk: int | None, parameters: int, first_decoded: int, decode_length: int = 1, in_order: bool = False
) -> list[EmulatorCall]:
    """Return calls of both methods at both ends of the context. `chunk` is None if there is no prefill graph.

    `in_order` is for a graph that takes a call's rows to follow one another.
    """
    count = (4 if parameters >= _LARGE else 6 if parameters >= _SMALL else 12) * (1 if chunk else 2)
    prefill = _prefill_calls(context, chunk, parameters >= _LARGE and not in_order) if chunk else []
    last = range(context)[-count:]
    reached = min(last.start, prefill[-1].positions[-1] + 1 if prefill else context)
    others = (range(first_decoded if chunk else 0, context)[:count], range(reached)[-count:])

    def decoding(*stretches: range) -> list[EmulatorCall]:
        starts = {min(start, context - decode_length) for each in stretches for start in each[::decode_length]}
        return [_decode_call(start, decode_length, context) for start in sorted(starts)]

    # Short calls go first, so that the time left is known early.
    return list(dict.fromkeys([*decoding(last), *prefill, *decoding(*others)]))


def _decode_call(start: int, length: int, context: int) -> EmulatorCall:
    """Where the past has room, it has two branches, so that its mask is a tree as in lookahead."""
    fork = min(start + length // 2, context - length)
    return EmulatorCall(False, tuple(filter(None, (range(start, fork), range(fork, start + length)))))


def _prefill_calls(context: int, chunk: int, as_one: bool) -> list[EmulatorCall]:
    if as_one and 2 * _PREFILL_POSITIONS <= chunk <= context // 2:
        # One call serves both ends. It still passes the longest prompt that the stock runner takes.
        opening = max(_PREFILL_POSITIONS, chunk // 4)
        return [EmulatorCall(True, (range(opening), range(context - chunk, context - opening)))]
    calls = range(min(ceil(_PREFILL_POSITIONS / chunk), _MOST_PREFILL_CALLS, context // chunk))
    starts = {start for number in calls for start in (number * chunk, context - (number + 1) * chunk)}
    return [EmulatorCall(True, (range(start, start + chunk),)) for start in sorted(starts)]


class SuppliedCache:
    """The keys and values of one text, as the file's own integers. A simulation fills it layer by layer."""

    def __init__(self, encodings: Encodings) -> None:
        self._ranges = encodings.ranges
        self.arrays: dict[str, Array] = {}
        self._axes: dict[str, int] = {}

    def keep(self, scope: str, cache: Cache[Tensor]) -> None:
        names = cache_names(scope)
        for name, x, axis in zip((names.keys, names.values), (cache.keys, cache.values), TOKEN_AXES, strict=True):
            self.arrays[name], self._axes[name] = _codes(x, self._ranges.get(name)), axis

    @property
    def names(self) -> list[str]:
        """In the runner's order: every layer's keys, and then every layer's values."""
        return [*self.arrays][::2] + [*self.arrays][1::2]

    def past(self, name: str, width: int) -> Array:
        held = along(self.arrays[name], self._axes[name], slice(width))
        padding = [(0, 0)] * held.ndim
        padding[self._axes[name]] = (0, width - held.shape[self._axes[name]])
        return numpy.pad(held, padding)

    def read(self, name: str, positions: list[int]) -> Tensor:
        """Return the values at these positions, with the tokens first."""
        return self.values_of(name, self.arrays[name].take(positions, self._axes[name]))

    def values_of(self, name: str, codes: Array) -> Tensor:
        x, scheme = torch.from_numpy(codes.astype(numpy.float32)).movedim(self._axes[name], 0), self._ranges.get(name)
        return (x - scheme.zero_point) * scheme.scale if scheme else x

    def write(self, name: str, positions: list[int], codes: Array) -> None:
        axis = self._axes[name]
        numpy.moveaxis(self.arrays[name], axis, 0)[positions] = numpy.moveaxis(codes, axis, 0)[: len(positions)]


@dataclass
class Emulated:
    """What one method returned."""

    logits: RecordedLogits = field(default_factory=RecordedLogits)
    cache_sqnr: dict[str, float] = field(default_factory=dict)  # of each cache's new entries against the simulation's


def emulate(
    model: StaticModel, calls: list[EmulatorCall], tokens: list[int], cache: SuppliedCache
) -> dict[bool, Emulated]:
    """Return the results of decode under False, and those of any prefill under True."""
    positions = {
        kind: sorted({p for c in calls if c.is_prefill == kind for p in c.positions}) for kind in (False, True)
    }
    simulated = {(kind, name): cache.read(name, held) for kind, held in positions.items() for name in cache.names}
    results = {call.is_prefill: Emulated() for call in calls}
    written: dict[tuple[bool, str], dict[int, Tensor]] = {key: {} for key in simulated}
    costs = [0, *accumulate(call.cost for call in calls)]
    for call, done in zip(calls, costs, strict=False):
        report_progress(done, costs[-1])
        logits, new = _run(model, call, tokens, cache)
        results[call.is_prefill].logits.record(Window.at([*tokens, 0], call.positions), logits)
        for name, codes in zip(cache.names, new, strict=True):
            cache.write(name, call.positions, codes)
            written[call.is_prefill, name] |= zip(call.positions, cache.values_of(name, codes), strict=False)
    for kind, result in results.items():
        for name in cache.names:
            actual = torch.stack([written[kind, name][position] for position in positions[kind]])
            result.cache_sqnr[name] = sqnr_db(simulated[kind, name], actual)
    return results


def _run(model: StaticModel, call: EmulatorCall, tokens: list[int], cache: SuppliedCache) -> tuple[Tensor, list[Array]]:
    length = model.length(call.is_prefill)
    width, padding = model.context - length, [0] * (length - len(call.positions))
    visible, row = numpy.eye(length, model.context, width, bool), 0
    for stretch in call.stretches:
        rows = slice(row, row := row + len(stretch))
        visible[rows, : stretch.start] = True
        visible[:, width:][rows, rows] = numpy.tri(len(stretch), dtype=bool)
    logits, new = model.call(
        call.is_prefill,
        [tokens[position] for position in call.positions] + padding,
        [as_mask(visible[None, None], model.mask_dtype)] * (1 + model.takes_window_mask),
        call.positions + padding,
        [cache.past(name, width) for name in cache.names] if width else [],
    )
    return model.dequantized(logits), new


def _codes(x: Tensor, scheme: StaticEncoding | None) -> Array:
    if scheme is None:
        return x.numpy().copy()
    return (x / scheme.scale + scheme.zero_point).round().clamp(0, scheme.top).numpy().astype(f"uint{scheme.bits}")


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """The emulator's threads take turns and spin while they wait, so a second core only doubles its CPU time."""
    process: Any = psutil.Process()  # these calls exist on Linux, as the emulator does
    cores = process.cpu_affinity()
    process.cpu_affinity([process.cpu_num()])
    try:
        yield
    finally:
        process.cpu_affinity(cores)
