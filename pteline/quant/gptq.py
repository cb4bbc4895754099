"""GPTQ (Frantar et al., 2022) rounds a linear so that its output, and not its weight, stays close."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pteline.quant.encodings import WeightEncoding
from pteline.quant.rounding import candidate_scales, dequantize, dtype_of, search_scales, storable

# Multiples of `Hessian.damping` that are added to the diagonal, so that chance patterns in the text are not trusted.
_GPTQ_DAMPING = 2.0
_GPTAQ_DAMPING = 10.0
_OUTPUT_DAMPING = 0.1  # a share of the mean; it also covers distances that no calibration window has
_BATCH_COLUMNS = 64
_STRETCH = 4
_SLICE_ROWS = 2048
_ROW_TURNS = 8
_BAND_ROWS = 512


@dataclass(frozen=True)
class Hessian:
    """The Hessian of a row's output error, which is the mean of x xᵀ over the inputs that the linear gets."""

    matrix: Tensor
    damping: float  # an ordinary input's squared length, over the number of inputs

    @classmethod
    def over(cls, matrix: Tensor, tokens: int) -> "Hessian":
        return cls(matrix, float(matrix.diagonal().sum()) / tokens)

    def damped(self, multiple: float = _GPTQ_DAMPING) -> Tensor:
        damped = self.matrix.double()
        # The second term outweighs the rounding of the sums, where a few inputs are outliers.
        damped.diagonal().add_(multiple * self.damping + 1e-6 * damped.diagonal().max() + 1e-20)
        return damped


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


def gptaq_weight(weight: Tensor, hessian: Hessian, wanted: Tensor) -> Tensor:
    """Return the weight near `weight` that best gives the float model's outputs y from the quantized model's inputs x.

    This is the asymmetric calibration of GPTAQ (Li et al., 2025), solved before rounding. `wanted` is the mean of y xᵀ.
    """
    factor = torch.linalg.cholesky(hessian.damped(_GPTAQ_DAMPING)).float()
    return weight + torch.cholesky_solve((wanted - weight @ hessian.matrix).T, factor).T


def damped_outputs(outputs: Tensor) -> Tensor:
    """`outputs` is [heads, head_dim, head_dim]: what an error in each pair of a head's outputs costs."""
    damped = outputs.double()
    diagonal = damped.diagonal(dim1=1, dim2=2)
    diagonal.add_(_OUTPUT_DAMPING * diagonal.mean(1, keepdim=True) + 1e-30)
    return damped


def share_left(damped: Tensor) -> Tensor:
    """Return the share of RTN's error that GPTQ leaves with this Hessian."""
    return torch.linalg.cholesky(damped).diagonal(dim1=-2, dim2=-1).square().sum() / damped.diagonal(0, -2, -1).sum()


def gptq(weight: Tensor, encoding: WeightEncoding, hessian: Hessian, refinements: int = 0) -> tuple[Tensor, Tensor]:
    """Return integers [rows, columns] and scales [rows, groups]."""
    solver = _Gptq(encoding, hessian)
    results = [solver.round(rows, refinements) for rows in weight.split(_SLICE_ROWS)]
    return torch.cat([codes for codes, _ in results]), torch.cat([scales for _, scales in results])


def gptq_by_head(weight: Tensor, encoding: WeightEncoding, hessian: Hessian, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Round queries or keys so that a head's later rows make up for earlier ones too (YAQA; Tseng et al., 2025)."""
    solver, (heads, width, _) = _Gptq(encoding, hessian), outputs.shape
    order = outputs.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)[..., None]
    costs = damped_outputs(outputs).take_along_dim(order, 1).take_along_dim(order.mT, 2)
    rows, turn, results = weight.view(heads, width, -1).take_along_dim(order, 1), -(-width // _ROW_TURNS), []
    for start in range(0, width, turn):
        now, later = slice(start, start + turn), slice(start + turn, width)
        rounded = solver.round(rows[:, now].flatten(0, 1))
        results.append([tensor.view(heads, -1, tensor.shape[1]) for tensor in rounded])
        error = rows[:, now] - dequantize(*rounded).view(rows[:, now].shape)
        rows[:, later] += torch.linalg.solve(costs[:, later, later], costs[:, later, now]).float() @ error
    codes, scales = (torch.cat(turns, 1).take_along_dim(order.argsort(1), 1) for turns in zip(*results, strict=True))
    return codes.flatten(0, 1), scales.flatten(0, 1)


class _Gptq:
    """Columns go in activation order: outliers first, while many can make up for them.

    A small group goes as a whole, so that its scale can be chosen for the values that GPTQ has left in it.
    Errors pass between batches as in LDLQ (Chee et al., 2023), which needs one Cholesky factor and no inverse.
    """

    def __init__(self, encoding: WeightEncoding, hessian: Hessian) -> None:
        power = hessian.matrix.diagonal()
        self.encoding, self.hessian, self.size = encoding, hessian, encoding.group_size or len(power)
        self.by_group = encoding.bits == 4 and encoding.group_size is not None and self.size <= _BATCH_COLUMNS
        self.order = power.argsort(descending=True, stable=True)
        if self.by_group:
            ranks = power.view(-1, self.size).sum(1).argsort(descending=True, stable=True).argsort()
            self.order = self.order[ranks[self.order // self.size].argsort(stable=True)]
        backwards = self.order.flip(0)
        factor = torch.linalg.cholesky(Hessian(hessian.matrix[backwards[:, None], backwards], hessian.damping).damped())
        factor = factor.float().flip(0, 1).T
        self.cost = factor.diagonal().square()  # of an error in a column, once the later ones have made up for it
        self.takes = factor / factor.diagonal()[:, None]  # each column's share of the errors in those before it

    def round(self, rows: Tensor, refinements: int = 0) -> tuple[Tensor, Tensor]:
        if self.by_group and self.encoding.scale_dtype != "multiple":
            scales = rows.new_empty(len(rows), rows.shape[1] // self.size, dtype=dtype_of(self.encoding))
        else:
            scales = search_scales(rows, self.encoding, self.cost[self.order.argsort()])
        errors, groups = rows.T[self.order].contiguous(), self.order // self.size  # all is lost until it is rounded
        codes, batch = torch.empty_like(errors), self.size if self.by_group else _BATCH_COLUMNS
        for start in range(0, len(errors), batch):
            now = slice(start, start + batch)
            shares = torch.linalg.solve_triangular(
                self.takes[now, now], torch.eye(len(codes[now])).to(rows), upper=False
            )
            wanted = errors[now] + shares @ (self.takes[now, :start].contiguous() @ errors[:start])
            if self.by_group:
                group = int(groups[start])
                tried = storable(candidate_scales(wanted.T, self.encoding), self.encoding, scales, group)
                codes[now], best = self._round_batch(wanted, tried.T.contiguous()[None], shares, self.cost[now])
                scales[:, group] = tried.gather(1, best[:, None])[:, 0]
            else:
                fixed = scales[:, groups[now]].float().T.contiguous()[:, None]
                codes[now], _ = self._round_batch(wanted, fixed, shares, self.cost[now])
            errors[now] -= codes[now] * scales[:, groups[now]].T
        codes = codes[self.order.argsort()].T.contiguous()
        damped = self.hessian.damped().float() if refinements else self.hessian.matrix
        for _ in range(refinements):
            scales = _refitted_scales(rows, codes, scales, damped, self.encoding)
            codes = _refitted_codes(rows, codes, scales, damped, self.encoding)
        return codes.to(torch.int8), scales

    def _round_batch(self, columns: Tensor, scales: Tensor, shares: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
        """`scales` is [columns or 1, tries, rows]. Returns each row's best try: its codes and its number."""
        errors = columns[:, None].repeat(1, scales.shape[1], 1)
        codes, scales, flat = torch.empty_like(errors), scales.expand_as(errors), errors.flatten(1)
        for index, (error, code, scale) in enumerate(zip(errors, codes, scales, strict=True)):
            torch.div(error, scale, out=code).round_().clamp_(*self.encoding.limits)
            error.addcmul_(code, scale, value=-1)
            # Columns further on take the errors of a whole stretch at once.
            stop = index - index % _STRETCH + _STRETCH
            if index + 1 < stop:
                flat[index + 1 : stop].addcmul_(shares[index + 1 : stop, index, None], flat[index], value=-1)
            else:
                flat[stop:].addmm_(shares[stop:, stop - _STRETCH : stop], flat[stop - _STRETCH : stop], alpha=-1)
        best = (cost @ flat.square_()).view(errors.shape[1:]).min(0).indices
        return codes.take_along_dim(best[None, None], 1)[:, 0], best


def _refitted_scales(
    weight: Tensor, codes: Tensor, scales: Tensor, hessian: Tensor, encoding: WeightEncoding
) -> Tensor:
    """Give one group at a time the storable scale with the least output error."""
    size, result = weight.shape[1] // scales.shape[1], scales.float().clone()
    pull = (weight - codes * result.repeat_interleave(size, 1)) @ hessian
    for group in range(scales.shape[1]):
        span = slice(group * size, (group + 1) * size)
        effect = codes[:, span] @ hessian[span]
        step = (pull[:, span] * codes[:, span]).sum(1) / (effect[:, span] * codes[:, span]).sum(1).clamp(min=1e-30)
        best = storable((result[:, group] + step)[:, None], encoding, scales, group)[:, 0]
        pull -= (best - result[:, group])[:, None] * effect
        result[:, group] = best
    return result.to(scales.dtype)


def _refitted_codes(weight: Tensor, codes: Tensor, scales: Tensor, hessian: Tensor, encoding: WeightEncoding) -> Tensor:
    """Give one column at a time the code with the least output error."""
    steps = scales.float().repeat_interleave(weight.shape[1] // scales.shape[1], 1).T.contiguous()
    codes = codes.T.contiguous()
    pull = hessian @ (weight.T - codes * steps)
    for start in range(0, len(codes), _BATCH_COLUMNS):
        stop = min(start + _BATCH_COLUMNS, len(codes))
        before = codes[start:stop].clone()
        for index in range(start, stop):
            best = (
                (codes[index] + pull[index] / (hessian[index, index] * steps[index])).round_().clamp_(*encoding.limits)
            )
            pull[index + 1 : stop].addr_(
                hessian[index, index + 1 : stop], (best - codes[index]) * steps[index], alpha=-1
            )
            codes[index] = best
        pull[stop:].addmm_(hessian[stop:, start:stop], (codes[start:stop] - before) * steps[start:stop], alpha=-1)
    return codes.T.contiguous()
