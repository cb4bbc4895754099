"""GPTQ (Frantar et al., 2022) rounds a linear so that its output, and not its weight, stays close."""

import torch
from torch import Tensor

from pteline.quant.encodings import WeightEncoding
from pteline.quant.hessian import Hessian
from pteline.quant.kernels import round_columns
from pteline.quant.methods.rtn import candidate_scales, dtype_of, search_scales, storable

_BATCH_COLUMNS = 64
_PANEL_COLUMNS = 256  # these take the errors of all before them in one product
_SLICE_ROWS = 2048


def gptq(weight: Tensor, encoding: WeightEncoding, hessian: Hessian) -> tuple[Tensor, Tensor]:
    """Return integers [rows, columns] and scales [rows, groups]."""
    solver = GptqSolver(encoding, hessian)
    results = [solver.round(rows) for rows in weight.split(_SLICE_ROWS)]
    return torch.cat([codes for codes, _ in results]), torch.cat([scales for _, scales in results])


class GptqSolver:
    """Columns go in activation order: outliers first, while many can make up for them.

    A small group goes as a whole, so that its scale can be chosen for the values that GPTQ has left in it.
    Errors pass between batches as in LDLQ (Chee et al., 2023), which needs one Cholesky factor and no inverse.
    """

    def __init__(self, encoding: WeightEncoding, hessian: Hessian) -> None:
        power = hessian.matrix.diagonal()
        self.encoding, self.size = encoding, encoding.group_size or len(power)
        self.by_group = encoding.bits == 4 and encoding.group_size is not None and self.size <= _BATCH_COLUMNS
        self.order = power.argsort(descending=True, stable=True)
        if self.by_group:
            ranks = power.view(-1, self.size).sum(1).argsort(descending=True, stable=True).argsort()
            self.order = self.order[ranks[self.order // self.size].argsort(stable=True)]
        backwards = self.order.flip(0)
        reordered = Hessian(hessian.matrix.index_select(0, backwards).index_select(1, backwards), hessian.damping)
        factor = reordered.cholesky().flip(0, 1).T
        self.cost = factor.diagonal().square()  # of an error in a column, once the later ones have made up for it
        self.takes = factor / factor.diagonal()[:, None]  # each column's share of the errors in those before it
        self.batch = self.size if self.by_group else _BATCH_COLUMNS
        batches = (self.takes[at : at + self.batch, at : at + self.batch] for at in range(0, len(power), self.batch))
        self.shares = [torch.linalg.solve_triangular(x, torch.eye(len(x)).to(x), upper=False) for x in batches]

    def round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self.by_group and self.encoding.scale_dtype != "multiple":
            scales = rows.new_empty(len(rows), rows.shape[1] // self.size, dtype=dtype_of(self.encoding))
        else:
            scales = search_scales(rows, self.encoding, self.cost[self.order.argsort()])
        errors, groups = rows.T.contiguous()[self.order], self.order // self.size  # all is lost until it is rounded
        codes, limits = torch.empty_like(errors, dtype=torch.int8), self.encoding.limits
        panel = _PANEL_COLUMNS - _PANEL_COLUMNS % self.batch
        for start, shares in zip(range(0, len(errors), self.batch), self.shares, strict=True):
            now, first = slice(start, start + self.batch), start - start % panel
            if start == first:
                earlier = self.takes[first : first + panel, :first].contiguous() @ errors[:first]
            taken = earlier[start - first :][: self.batch].addmm_(self.takes[now, first:start], errors[first:start])
            wanted = errors[now].addmm(shares, taken)
            if self.by_group:
                group = int(groups[start])
                tried = storable(candidate_scales(wanted.T, self.encoding), self.encoding, scales, group)
                found, best = round_columns(wanted, tried.T[None], shares, self.cost[now], limits)
                scales[:, group] = steps = tried.gather(1, best[:, None])[:, 0]
            else:
                steps = scales[:, groups[now]].float().T
                found, _ = round_columns(wanted, steps[:, None], shares, self.cost[now], limits)
            codes[now] = found
            errors[now].addcmul_(found, steps, value=-1)
        return codes[self.order.argsort()].T.contiguous(), scales
