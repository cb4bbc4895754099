"""GPTQ (Frantar et al., 2022) rounds a linear so that its output, and not its weight, stays close."""

import torch
from torch import Tensor

from pteline.quant.encodings import WeightEncoding
from pteline.quant.hessian import Hessian
from pteline.quant.methods.rtn import candidate_scales, dtype_of, search_scales, storable

_BATCH_COLUMNS = 64
_STRETCH = 4
_SLICE_ROWS = 2048


def gptq(weight: Tensor, encoding: WeightEncoding, hessian: Hessian, refinements: int = 0) -> tuple[Tensor, Tensor]:
    """Return integers [rows, columns] and scales [rows, groups]."""
    solver = GptqSolver(encoding, hessian)
    results = [solver.round(rows, refinements) for rows in weight.split(_SLICE_ROWS)]
    return torch.cat([codes for codes, _ in results]), torch.cat([scales for _, scales in results])


class GptqSolver:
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
        factor = Hessian(hessian.matrix[backwards[:, None], backwards], hessian.damping).cholesky().flip(0, 1).T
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
