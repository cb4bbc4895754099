"""The two loops of rounding that torch cannot run well, compiled by numba. They run on the CPU, for any device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
from numba import njit
from torch import Tensor

Array = Any
_TILE = 128  # rows that go together, and stay in the processor's first cache
_WORK_OF_A_THREAD = 1_000_000  # roundings; fewer take less time than a thread takes to start


def round_columns(
    columns: Tensor, scales: Tensor, shares: Tensor, cost: Tensor, limits: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Round [columns, rows] in order, each after taking its `shares` of the errors before it.

    `scales` is [columns or 1, tries, rows]. Returns each row's try with the least `cost`: its codes and its number.
    """
    codes, best = torch.zeros(columns.shape), torch.zeros(columns.shape[1], dtype=torch.int64)
    arguments = (*map(_array, (columns, scales, shares, cost)), *limits, codes.numpy(), best.numpy())
    _over_rows(_round_columns, len(best), len(columns) * scales.shape[1], *arguments)
    return codes.to(columns.device), best.to(columns.device)


def rounding_errors(groups: Tensor, scales: Tensor, importance: Tensor, limits: tuple[int, int]) -> Tensor:
    """Return the weighted squared error of [rows, groups, size] with each of the scales [rows, groups, tries]."""
    errors = torch.empty(scales.shape)
    arguments = (*map(_array, (groups, scales, importance)), *limits, errors.numpy())
    _over_rows(_rounding_errors, len(groups), groups[0].numel() * scales.shape[2], *arguments)
    return errors.to(groups.device)


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().float().contiguous().numpy()


def _over_rows(kernel: Callable[..., None], rows: int, work_of_a_row: int, *arguments: Any) -> None:
    """numba's own threads would forbid a later fork."""
    threads = min(torch.get_num_threads(), max(1, rows * work_of_a_row // _WORK_OF_A_THREAD))
    step = _TILE * -(-rows // (_TILE * threads))
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(kernel, start, min(start + step, rows), *arguments) for start in range(step, rows, step)]
        kernel(0, min(step, rows), *arguments)
    for other in others:
        other.result()


def _compiled(arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """With their types given, kernels load on import, and so once for all of a run's steps."""
    return njit(f"void(i8, i8, {arguments})", cache=True, nogil=True, error_model="numpy", fastmath=True)


@njit(inline="always")  # type: ignore[untyped-decorator]
def _copy(source: Array, destination: Array, count: int) -> None:
    for row in range(count):
        destination[row] = source[row]


@_compiled("f4[:, ::1], f4[:, :, ::1], f4[:, ::1], f4[::1], f4, f4, f4[:, ::1], i8[::1]")
def _round_columns(
    start: int,
    stop: int,
    columns: Array,
    scales: Array,
    shares: Array,
    cost: Array,
    low: float,
    high: float,
    codes: Array,
    best: Array,
) -> None:
    # Loops over a whole tile of arrays that are allocated here compile to plain vector code.
    size, tries = len(columns), scales.shape[1]
    wanted, errors = numpy.zeros((size, _TILE), numpy.float32), numpy.zeros((size, _TILE), numpy.float32)
    tried, totals = numpy.zeros((tries, size, _TILE), numpy.int8), numpy.zeros((_TILE, tries), numpy.float32)
    values, scale, total = (
        numpy.zeros(_TILE, numpy.float32),
        numpy.ones(_TILE, numpy.float32),
        numpy.zeros(_TILE, numpy.float32),
    )
    for first in range(start, stop, _TILE):
        count = min(_TILE, stop - first)
        for i in range(size):
            _copy(columns[i, first:], wanted[i], count)
        for number in range(tries):
            total[:] = 0
            for i in range(size):
                if i < len(scales):
                    _copy(scales[i, number, first:], scale, count)
                for row in range(_TILE):
                    values[row] = wanted[i, row]
                for j in range(0, i - i % 4, 4):  # four at a time, for a quarter of the stores
                    a, b, c, d = shares[i, j], shares[i, j + 1], shares[i, j + 2], shares[i, j + 3]
                    for row in range(_TILE):
                        values[row] -= (
                            a * errors[j, row]
                            + b * errors[j + 1, row]
                            + c * errors[j + 2, row]
                            + d * errors[j + 3, row]
                        )
                for j in range(i - i % 4, i):
                    a = shares[i, j]
                    for row in range(_TILE):
                        values[row] -= a * errors[j, row]
                weight = cost[i]
                for row in range(_TILE):
                    code = min(max(numpy.rint(values[row] / scale[row]), low), high)
                    error = values[row] - code * scale[row]
                    tried[number, i, row], errors[i, row] = code, error
                    total[row] += weight * error * error
            for row in range(count):
                totals[row, number] = total[row]
        for row in range(count):
            best[first + row] = number = totals[row].argmin()
            for i in range(size):
                codes[i, first + row] = tried[number, i, row]


@_compiled("f4[:, :, ::1], f4[:, :, ::1], f4[:, ::1], f4, f4, f4[:, :, ::1]")
def _rounding_errors(
    start: int, stop: int, groups: Array, scales: Array, importance: Array, low: float, high: float, errors: Array
) -> None:
    for row in range(start, stop):
        for group in range(groups.shape[1]):
            values, weights = groups[row, group], importance[group]
            for number in range(scales.shape[2]):
                scale, total = scales[row, group, number], numpy.float32(0)
                for i in range(len(values)):
                    error = values[i] - scale * min(max(numpy.rint(values[i] / scale), low), high)
                    total += weights[i] * error * error
                errors[row, group, number] = total
