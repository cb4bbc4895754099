"""Finding each attention with its two cache updates, be it one operator or a product, a softmax and a product."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pteline.model.trace.probing import DecodeGraph, UnpageableError, traced_shape

aten = torch.ops.aten
FUSED = aten.scaled_dot_product_attention.default
_PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.baddbmm.default)
_SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)


@dataclass(frozen=True)
class CacheUpdate:
    """A cache with the new token's entry joined to it."""

    joined: fx.Node
    new: fx.Node
    axis: int

    @property
    def size(self) -> int:
        return [size for axis, size in enumerate(traced_shape(self.new)) if axis != self.axis][-1]


@dataclass(frozen=True)
class Site:
    query: fx.Node
    keys: CacheUpdate
    values: CacheUpdate
    result: fx.Node
    # Where attention is spelled out.
    scores: fx.Node | None = None
    softmax: fx.Node | None = None


def find_sites(step: DecodeGraph) -> list[Site]:
    sites = []
    for node in step.graph.nodes:
        if node.target is FUSED:
            query, keys, values = node.args[:3]
            sites.append(Site(query, _update(step, keys, node), _update(step, values, node), node))
        elif node.target in _SOFTMAXES and (scores := _scores(step, node)):
            result = _weighing(step, node)
            (query, keys), values = scores.args[-2:], result.args[-1]
            sites.append(Site(query, _update(step, keys, scores), _update(step, values, result), result, scores, node))
    updates = [update.joined for site in sites for update in (site.keys, site.values)]
    if shared := next((update for update in updates if updates.count(update) > 1), None):
        raise UnpageableError(shared, "is a cache that is read twice, and a pool serves one layer")
    return sites


def _is_product(step: DecodeGraph, node: Any) -> bool:
    return node.target in _PRODUCTS and set(node.args[-2:]) <= step.from_tokens


def _scores(step: DecodeGraph, softmax: fx.Node) -> Any:
    """The nearest product of two results before it. A softmax with none, such as a router's, is no attention."""
    pending = step.data_inputs(softmax)
    while pending and not _is_product(step, pending[0]):
        node = pending.pop(0)
        pending += [] if node.target in (FUSED, aten.linear.default, aten.addmm.default) else step.data_inputs(node)
    return pending[0] if pending else None


def _weighing(step: DecodeGraph, softmax: fx.Node) -> Any:
    node = softmax
    while not _is_product(step, node):
        if len(users := [user for user in node.users if user.meta.get("val") is not None and user.op != "output"]) != 1:
            raise UnpageableError(softmax, "gives weights that go elsewhere than to one product with the values")
        (node,) = users
    return node


def _update(step: DecodeGraph, operand: Any, reader: fx.Node) -> CacheUpdate:
    """Whatever lies between the two, such as a repetition of heads, is checked later by its effect."""
    node = operand
    while len(inputs := step.data_inputs(node)) == 1:
        (node,) = inputs
    if node.target is not aten.cat.default or len(node.args[0]) != 2 or node.args[0][0] not in step.caches:
        raise UnpageableError(reader, "attends to something else than a cache with the new token joined to its end")
    new, axis = node.args[0][1], (*node.args, 0)[1]
    return CacheUpdate(node, new, axis % len(traced_shape(new)))
