"""What each attention computes, from the graph alone: its sizes, scale, window and ALiBi slopes."""

from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from pteline.ir.graph import AttentionShape
from pteline.ir.torch_operators import attend
from pteline.model.trace.probing import DecodeGraph, ProbeValues, UnpageableError, traced_shape
from pteline.model.trace.sites import CacheUpdate, Site

_HIDDEN_BELOW = -9000.0  # models hide a key with -10,000 or less
_LOUD = 1024.0
_ROUNDING = 4 * torch.finfo(torch.float32).eps


@torch.no_grad()
def measure_sites(step: DecodeGraph, sites: list[Site], context: int) -> list[AttentionShape]:
    """A mask is held to its shape at every length up to `context`."""
    for site in sites:
        _check_mask_inputs(step, site)
    longest = ProbeValues(step, context - 1)
    shapes = [_shape(step, site, _bias(step, site, longest)) for site in sites]
    for past in range(1, context):
        probe, checked = ProbeValues(step, past), set()
        for site, shape in zip(sites, shapes, strict=True):
            if (key := (_mask_of(site), shape.window, shape.slopes)) not in checked:
                checked.add(key)
                _check_bias(site, shape, _bias(step, site, probe))
    for site, shape in zip(sites, shapes, strict=True):
        for past in {1, min(context - 1, (shape.window or 4) + 2)}:
            _check_result(step, site, shape, past)
    return shapes


def _arguments(fused: fx.Node) -> dict[str, Any]:
    return dict(zip(("attn_mask", "dropout_p", "is_causal"), fused.args[3:], strict=False)) | dict(fused.kwargs)


def _mask_of(site: Site) -> Any:
    return site.softmax.args[0] if site.softmax is not None else _arguments(site.result).get("attn_mask")


def _check_mask_inputs(step: DecodeGraph, site: Site) -> None:
    pending = [_mask_of(site)] if _mask_of(site) in step.from_tokens else []
    while pending:
        node = pending.pop()
        if site.scores is not None and node is site.scores:
            pending += [each for each in node.args[:-2] if each in step.from_tokens]
        elif site.scores is None or len(inputs := step.data_inputs(node)) != 1:
            raise UnpageableError(node, "masks or shifts scores by something that depends on the tokens")
        else:
            pending += inputs


def _bias(step: DecodeGraph, site: Site, probe: ProbeValues, score: float = 0.0) -> Tensor:
    """[batch, heads or 1, keys]: what softmax is given where every product of a query and a key is `score`."""
    length, rows = probe.past + 1, traced_shape(site.query)[:-1]
    product: Any = site.scores
    if product:
        start = product.kwargs.get("beta", 1) * probe(product.args[0]) if len(product.args) == 3 else 0
        probe.values[product] = torch.full((*rows, length), score * product.kwargs.get("alpha", 1)) + start
    bias = probe(_mask_of(site))
    if bias is None:
        return torch.zeros(1, 1, length)
    bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias.float()
    if product or bias.dim() == 4:
        return bias.reshape(step.batch if product else len(bias), -1, bias.shape[-1])
    return bias.reshape(1, -1, bias.shape[-1])


def _shape(step: DecodeGraph, site: Site, bias: Tensor) -> AttentionShape:
    def heads(node: fx.Node, size: int) -> int:
        return prod(traced_shape(node)) // (step.batch * size)

    size, count = site.keys.size, heads(site.query, site.keys.size)
    if site.scores:
        quiet, loud = (float(_bias(step, site, ProbeValues(step, 1), score)[0, 0, -1]) for score in (0.0, _LOUD))
        scale = (loud - quiet) / _LOUD
    else:
        scale = _arguments(site.result).get("scale") or size**-0.5
    seen = max(1, int((bias[0, 0] > _HIDDEN_BELOW).sum()))
    slopes = ((bias[0, :, -1].double() - bias[0, :, -seen]) / max(seen - 1, 1)).nan_to_num(0, 0, 0).expand(count)
    return AttentionShape(
        heads=count,
        kv_heads=heads(site.keys.new, size),
        key_size=size,
        value_size=site.values.size,
        scale=scale,
        window=seen if seen < bias.shape[-1] else None,
        slopes=slopes.tolist() if slopes.any() else None,
    )


def _check_bias(site: Site, shape: AttentionShape, bias: Tensor) -> None:
    length, node = bias.shape[-1], _mask_of(site) or site.result
    seen = min(length, shape.window or length)
    visible, advice = bias[..., -seen:], f"At {length} tokens it is neither causal, nor a sliding window, nor ALiBi"
    if (bias[..., :-seen] > _HIDDEN_BELOW).any() or not (visible > _HIDDEN_BELOW).all():
        raise UnpageableError(node, f"is a mask that hides other keys than a pool would. {advice}")
    expected = torch.tensor(shape.slopes or [0.0])[:, None] * torch.arange(1 - seen, 1)
    error = float((visible - visible[..., -1:] - expected).abs().max())
    if error > _ROUNDING * float(visible.abs().max()):
        raise UnpageableError(node, f"adds a bias to the scores that is {error:.2g} from a straight line. {advice}")


def _check_result(step: DecodeGraph, site: Site, shape: AttentionShape, past: int) -> None:
    """On random numbers, with scores that are large enough to meet a soft cap."""
    random = torch.Generator().manual_seed(past)

    def cache(update: CacheUpdate) -> tuple[Tensor, Tensor]:
        sizes = [past + 1 if axis == update.axis else size for axis, size in enumerate(traced_shape(update.new))]
        theirs = torch.randn(sizes, generator=random)
        return theirs, theirs.movedim(update.axis, 1).reshape(step.batch, past + 1, shape.kv_heads, update.size)

    query = torch.randn(traced_shape(site.query), generator=random) * 8 / (shape.scale * shape.key_size**0.5)
    (their_keys, keys), (their_values, values) = cache(site.keys), cache(site.values)
    given = {site.query: query, site.keys.joined: their_keys, site.values.joined: their_values}
    theirs = ProbeValues(step, past, given)(site.result).flatten()
    rows = zip(query.reshape(step.batch, 1, shape.heads, -1), keys, values, strict=True)
    ours = None if shape.heads % shape.kv_heads else torch.cat([attend(shape, *row) for row in rows])
    if ours is None or ours.numel() != len(theirs) or not (ours.flatten() - theirs).abs().max() < 1e-3:
        raise UnpageableError(
            site.softmax or site.result,
            "is no plain softmax over scaled scores with heads in groups; it may have a soft cap or sinks",
        )
