"""The Hessian of a linear's output error, summed over calibration inputs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A multiple of `Hessian.damping` that is added to the diagonal, so that chance patterns in the text are not trusted.
_GPTQ_DAMPING = 2.0
_BAND_ROWS = 256
_BATCH_ROWS = 1024  # a product over fewer spends its time adding to the sum
_MOST_TRIES = 7


@dataclass(frozen=True)
class Hessian:
    """The Hessian of a row's output error, which is the mean of x xᵀ over the inputs that the linear gets."""

    matrix: Tensor
    damping: float  # an ordinary input's squared length, over the number of inputs

    @classmethod
    def over(cls, matrix: Tensor, tokens: int) -> "Hessian":
        return cls(matrix, float(matrix.diagonal().sum()) / tokens)

    def cholesky(self, multiple: float = _GPTQ_DAMPING) -> Tensor:
        """Return the damped matrix's factor. Where rounding in the sums leaves none, it is damped further."""
        damped = self.matrix.clone()
        floor = 1e-6 * damped.diagonal().max() + 1e-20
        damped.diagonal().add_(multiple * self.damping)
        for power in range(_MOST_TRIES):
            damped.diagonal().add_(floor * 10**power)
            factor, has_failed = torch.linalg.cholesky_ex(damped)
            if not has_failed:
                return factor
        return torch.linalg.cholesky(damped)

    def share_left(self) -> Tensor:
        """Return the share of RTN's error that GPTQ leaves."""
        power = self.matrix.diagonal() + _GPTQ_DAMPING * self.damping + 1e-20
        return (self.cholesky().diagonal().square().sum() / power.sum()).clamp(max=1)


def plus_square(total: Tensor | None, x: Tensor) -> Tensor:
    """Add xᵀ x in float32, at about half the cost. `mirrored` fills in what is above the diagonal."""
    total = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float32) if total is None else total
    for start in range(0, len(total), _BAND_ROWS):
        stop = start + _BAND_ROWS
        total[start:stop, :stop] += x[:, start:stop].T @ x[:, :stop]
    return total


def mirrored(total: Tensor) -> Tensor:
    for start in range(_BAND_ROWS, len(total), _BAND_ROWS):
        total[:start, start : start + _BAND_ROWS] = total[start : start + _BAND_ROWS, :start].T
    return total


class WindowRows(NamedTuple):
    """A window's rows: what a linear is given, what that is paired with, and how much each row counts."""

    x: Tensor
    y: Tensor
    weights: Tensor


def _batches(windows: Iterable[WindowRows]) -> Iterator[list[WindowRows]]:
    batch = list[WindowRows]()
    for window in windows:
        if sum(len(each.x) for each in batch) >= _BATCH_ROWS:
            yield batch
            batch = []
        batch.append(window)
    yield batch


class Products:
    """Weighted sums of x xᵀ and of y xᵀ over windows. First tokens stay apart, since each linear weighs them anew."""

    def __init__(self, windows: Iterable[WindowRows], dtype: torch.dtype) -> None:
        inputs: Any = None
        cross: Any = 0
        firsts, self._count, total = [], 0, 0.0
        sums: Any = [0, 0]
        for batch in _batches(windows):
            rows, paired = [], []
            for x, y, weights in batch:
                firsts.append((x[:1].clone(), y[:1].clone(), weights[:1]))
                rows.append((x[1:] * weights[1:].sqrt()).to(dtype))
                paired.append((y[1:] * weights[1:].sqrt()).to(dtype))
                self._count, total = self._count + len(x) - 1, total + float(weights[1:].sum())
                sums = [sums[0] + weights[1:, 0] @ x[1:], sums[1] + weights[1:, 0] @ y[1:]]
            inputs = plus_square(inputs, joined := torch.cat(rows))
            cross = (torch.cat(paired).T @ joined).float().add_(cross)
        self._inputs, self._cross, self._usual_weight = mirrored(inputs), cross, total / self._count
        self.mean_x, self.mean_y = (each / total for each in sums)  # after the first tokens
        self._firsts = [torch.cat(column) for column in zip(*firsts, strict=True)]

    def means(self, first_token_worth: float) -> tuple[Hessian, Tensor]:
        x, y, weights = self._firsts
        weighted = x * weights.clamp(min=first_token_worth * self._usual_weight)
        damping = Hessian.over(self._inputs, self._count).damping / self._count
        inputs, cross = self._inputs.addmm(weighted.T, x), self._cross.addmm(y.T, weighted)
        return Hessian(inputs.div_(self._count), damping), cross.div_(self._count)
