"""The Hessian of a linear's output error, summed over calibration inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A multiple of `Hessian.damping` that is added to the diagonal, so that chance patterns in the text are not trusted.
_GPTQ_DAMPING = 2.0
_BAND_ROWS = 512


@dataclass(frozen=True)
class Hessian:
    """The Hessian of a row's output error, which is the mean of x xᵀ over the inputs that the linear gets."""

    matrix: Tensor
    damping: float  # an ordinary input's squared length, over the number of inputs

    @classmethod
    def over(cls, matrix: Tensor, tokens: int) -> "Hessian":
        return cls(matrix, float(matrix.diagonal().sum()) / tokens)

    def damped(self, multiple: float = _GPTQ_DAMPING, dtype: torch.dtype = torch.float64) -> Tensor:
        damped = self.matrix.to(dtype, copy=True)
        # The second term outweighs the rounding of the sums, where a few inputs are outliers.
        damped.diagonal().add_(multiple * self.damping + 1e-6 * damped.diagonal().max() + 1e-20)
        return damped

    def cholesky(self, multiple: float = _GPTQ_DAMPING) -> Tensor:
        """Return the damped matrix's factor. Damping nearly always lets float32 find it, in a third of the time."""
        factor, has_failed = torch.linalg.cholesky_ex(self.damped(multiple, torch.float32))
        return torch.linalg.cholesky(self.damped(multiple)).float() if has_failed else factor


def plus_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add leftᵀ right in place, since a wide layer's sum takes hundreds of megabytes."""
    return left.T @ right if total is None else total.addmm_(left.T, right)


def plus_lower_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add a symmetric product, at about half the cost. `mirrored` fills in what is above the diagonal."""
    total = left.new_zeros(left.shape[1], right.shape[1]) if total is None else total
    for start in range(0, len(total), _BAND_ROWS):
        stop = start + _BAND_ROWS
        total[start:stop, :stop].addmm_(left[:, start:stop].T, right[:, :stop])
    return total


def mirrored(total: Tensor) -> Tensor:
    for start in range(_BAND_ROWS, len(total), _BAND_ROWS):
        total[:start, start : start + _BAND_ROWS] = total[start : start + _BAND_ROWS, :start].T
    return total


def share_left(damped: Tensor) -> Tensor:
    """Return the share of RTN's error that GPTQ leaves with this Hessian."""
    return torch.linalg.cholesky(damped).diagonal(dim1=-2, dim2=-1).square().sum() / damped.diagonal(0, -2, -1).sum()


class Products:
    """Weighted sums of x xᵀ and of y xᵀ over windows. First tokens stay apart, since each linear weighs them anew."""

    def __init__(self, windows: Iterable[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        inputs: Any = None
        cross: Any = None
        firsts, self._count, total = [], 0, 0.0
        sums: Any = [0, 0]
        for x, y, weights in windows:
            weights = torch.ones_like(x[:, :1]) if weights is None else weights
            weighted = x[1:] * weights[1:]
            inputs, cross = plus_lower_product(inputs, weighted, x[1:]), plus_product(cross, y[1:], weighted)
            self._count, total = self._count + len(weighted), total + float(weights[1:].sum())
            sums = [sums[0] + weighted.sum(0), sums[1] + weights[1:, 0] @ y[1:]]
            firsts.append((x[:1].clone(), y[:1].clone(), weights[:1]))
        self._inputs, self._cross, self._usual_weight = mirrored(inputs), cross, total / self._count
        self.mean_x, self.mean_y = (each / total for each in sums)  # after the first tokens
        self._firsts = [torch.cat(column) for column in zip(*firsts, strict=True)]

    def means(self, first_token_worth: float) -> tuple[Hessian, Tensor]:
        x, y, weights = self._firsts
        weighted = x * weights.clamp(min=first_token_worth * self._usual_weight)
        damping = Hessian.over(self._inputs, self._count).damping / self._count
        inputs, cross = self._inputs.addmm(weighted.T, x), self._cross.addmm(y.T, weighted)
        return Hessian(inputs.div_(self._count), damping), cross.div_(self._count)
