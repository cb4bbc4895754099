"""Rounding one linear so that its output, not its weight, stays close: GPTQ (Frantar et al., 2022) and two additions.

`moments` is the mean of x xᵀ over the `tokens` inputs that the linear will really get.
"""

import torch
from torch import Tensor

from pteline.quant.encodings import WeightEncoding
from pteline.quant.rounding import search_scales, storable

# A share of the mean is added to the diagonal, so that chance patterns in the calibration text are not trusted. Those
# grow with the columns for each token, and the share is that ratio times these.
_ROUNDING_DAMPING = 2.0
_CORRECTION_DAMPING = 10.0
_BATCH_COLUMNS = 64
_SLICE_ROWS = 4096


def corrected(weight: Tensor, moments: Tensor, wanted: Tensor, tokens: int) -> Tensor:
    """The weight near `weight` that best gives outputs y from these inputs, where `wanted` is the mean of y xᵀ."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_damped(moments, _CORRECTION_DAMPING / tokens))).float()
    return weight + (wanted - weight @ moments) @ inverse


def round_with_feedback(
    weight: Tensor, encoding: WeightEncoding, moments: Tensor, tokens: int, refinements: int = 0
) -> tuple[Tensor, Tensor]:
    """Integers [rows, columns] and scales [rows, groups]. Loud columns go first, while many can make up for them."""
    damped = _damped(moments, _ROUNDING_DAMPING / tokens)
    order = moments.diagonal().argsort(descending=True, stable=True)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped[order][:, order]))
    feedback = torch.linalg.cholesky(inverse, upper=True).float()
    # What an error in a column costs once the later ones have made up for it.
    cost = feedback.diagonal().pow(-2)[order.argsort()]
    groups = order // (encoding.group_size or weight.shape[1])
    results = []
    for rows in weight.split(_SLICE_ROWS):
        scales = search_scales(rows, encoding, cost)
        columns = _round_columns(rows.T[order], scales.float().T[groups], feedback, encoding)
        codes = columns[order.argsort()].T.contiguous()
        for _ in range(refinements):
            scales = _refitted_scales(rows, codes, scales, damped.float(), encoding)
            codes = _refitted_codes(rows, codes, scales, damped.float(), encoding)
        results.append((codes.to(torch.int8), scales))
    return torch.cat([codes for codes, _ in results]), torch.cat([scales for _, scales in results])


def _damped(moments: Tensor, share_per_column: float) -> Tensor:
    damped = moments.double()
    damped.diagonal().add_(share_per_column * damped.trace() + 1e-20)
    return damped


def _round_columns(columns: Tensor, scales: Tensor, feedback: Tensor, encoding: WeightEncoding) -> Tensor:
    """`columns` and `scales` are [columns, rows]. `columns` is used up."""
    codes, shares = torch.empty_like(columns), feedback / feedback.diagonal()[:, None]
    for start in range(0, len(columns), _BATCH_COLUMNS):
        stop = min(start + _BATCH_COLUMNS, len(columns))
        for index in range(start, stop):
            torch.div(columns[index], scales[index], out=codes[index]).round_().clamp_(*encoding.limits)
            error = columns[index].addcmul_(codes[index], scales[index], value=-1)
            columns[index + 1 : stop].addr_(shares[index, index + 1 : stop], error, alpha=-1)
        columns[stop:].addmm_(shares[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes


def _refitted_scales(
    weight: Tensor, codes: Tensor, scales: Tensor, moments: Tensor, encoding: WeightEncoding
) -> Tensor:
    """One group at a time, the storable scale with the least output error."""
    size, result = weight.shape[1] // scales.shape[1], scales.float().clone()
    pull = (weight - codes * result.repeat_interleave(size, 1)) @ moments
    for group in range(scales.shape[1]):
        span = slice(group * size, (group + 1) * size)
        effect = codes[:, span] @ moments[span]
        step = (pull[:, span] * codes[:, span]).sum(1) / (effect[:, span] * codes[:, span]).sum(1).clamp(min=1e-30)
        best = storable((result[:, group] + step)[:, None], encoding, like=scales[:, [group]], row=scales)[:, 0]
        pull -= (best - result[:, group])[:, None] * effect
        result[:, group] = best
    return result.to(scales.dtype)


def _refitted_codes(weight: Tensor, codes: Tensor, scales: Tensor, moments: Tensor, encoding: WeightEncoding) -> Tensor:
    """One column at a time, the code with the least output error."""
    steps = scales.float().repeat_interleave(weight.shape[1] // scales.shape[1], 1).T.contiguous()
    codes = codes.T.contiguous()
    pull = moments @ (weight.T - codes * steps)
    for start in range(0, len(codes), _BATCH_COLUMNS):
        stop = min(start + _BATCH_COLUMNS, len(codes))
        before = codes[start:stop].clone()
        for index in range(start, stop):
            best = (
                (codes[index] + pull[index] / (moments[index, index] * steps[index])).round_().clamp_(*encoding.limits)
            )
            pull[index + 1 : stop].addr_(
                moments[index, index + 1 : stop], (best - codes[index]) * steps[index], alpha=-1
            )
            codes[index] = best
        pull[stop:].addmm_(moments[stop:, start:stop], (codes[start:stop] - before) * steps[start:stop], alpha=-1)
    return codes.T.contiguous()
