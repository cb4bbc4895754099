"""A graph's operators as the NPU runs them, written once against `Ops`.

Every tensor is [1, 1, tokens, channels], linears are 1x1 convolutions, and attention is split by head, which is the
form that the NPU runs fastest. Some nodes are therefore left to their user, which computes them in pieces.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pteline.backends.qnn.attention import Placement, after_past, attend, attend_to_all, new_entries
from pteline.backends.qnn.caches import cache_heads
from pteline.backends.qnn.history import with_history
from pteline.backends.qnn.ops import WHOLE, Cache, Cut, Ops
from pteline.ir.graph import MEDIA, POSITIONS, TOKENS, Block, Graph, Node, by_name
from pteline.ir.interpreter import Operators, value_of
from pteline.ir.structure import Structure

PIXELS = "pixels"

_SLOPE = 2 * math.sqrt(2 / math.pi)
_FACTOR = (0.044715 * _SLOPE) ** (1 / 3)
_SATURATED = 4.5  # from here on, the sigmoid is 0 or 1 to 16 bits


class _Later(dict[str, Any]):
    """The value of a node that is left to its user: those from which it can be computed."""


@dataclass(frozen=True)
class _Halves:
    scope: str
    ordinary: Any
    outliers: Any


class NpuOperators(Operators):
    def __init__(self, ops: Ops[Any], graph: Graph) -> None:
        self.ops, self.graph, structure = ops, graph, Structure(graph)
        split = [graph.by_name[name] for name in structure.gated_linears() if graph.by_name[name].scope in ops.outliers]
        users = [*graph.with_op("attention"), *graph.with_op("softcap"), *split]
        self._later = {name for user in users for name in self._back_to_linears(user)}
        self._ungated = {node.inputs[0] for node in graph.with_op("linear")}

    def run(
        self,
        blocks: Sequence[Block],
        x: Any,
        placement: Placement | None = None,
        past: Mapping[str, Cache[Any]] = {},
        given: Mapping[str, Any] = {},
    ) -> tuple[Any, dict[str, Cache[Any]]]:
        """Return the result of consecutive blocks, and the new entries of each cache, by its scope.

        `given` has what they read of earlier blocks: those of `read_again`, and the new entries of a shared cache.
        """
        self._nodes, self._placement, self._past, self._given = by_name(blocks), placement, past, given
        self._new, self._seen = dict[str, Cache[Any]](), dict[str, Any]()
        edge = self.edge_of(blocks)
        if edge.op == "input" and edge.dtype == "float32":
            is_picture = edge.name == MEDIA
            x = self.ops.enter(PIXELS if is_picture else edge.name, x)
            x = x if is_picture else self.ops.reshape(x, 1, *edge.shape)
        shared = [
            name for n in self._nodes.values() if n.op == "attention" for name in n.inputs if name not in self._nodes
        ]
        values = {**dict.fromkeys([POSITIONS, *shared]), **given, edge.name: x}
        return value_of(self._nodes.values(), values, blocks[-1].result, self), self._new

    def read_again(self, blocks: Sequence[Block], tokens: Any, embedded: Any) -> dict[str, Any]:
        """Return the tokens and the first residual by name, if these blocks have embeddings of their own."""
        is_read = any(
            node.op == "embedding" for block in blocks if block is not self.graph.blocks[0] for node in block.nodes
        )
        return {TOKENS: tokens, self.graph.blocks[0].result: embedded} if is_read else {}

    def edge_of(self, blocks: Sequence[Block]) -> Node:
        """Return the node whose value these blocks take."""
        if index := [block.name for block in self.graph.blocks].index(blocks[0].name):
            return self.graph.by_name[self.graph.blocks[index - 1].result]
        return next(node for node in blocks[0].nodes if node.op == "input" and node.name != POSITIONS)

    def __call__(self, node: Node, *inputs: Any) -> Any:
        if node.name not in self._later:
            return super().__call__(node, *inputs)
        known = (
            each if isinstance(each, _Later) else {name: each} for name, each in zip(node.inputs, inputs, strict=True)
        )
        return _Later(item for each in known for item in each.items())

    def embedding(self, node: Node, tokens: Any) -> Any:
        return self.ops.embed(node.name, tokens, node.part_name)

    def constant(self, node: Node) -> Any:
        return self.ops.rows(node.name, self.ops.weight(node.part_name).view(-1, node.shape[-1]), None)

    def linear(self, node: Node, x: Any, cut: Cut = WHOLE) -> Any:
        if not isinstance(x, _Later):
            return self.ops.linear(node.name, x, node.part_name, cut)
        # In a few layers a few channels reach thousands on the first token, and would leave the others two or three
        # steps of a 16-bit range. They go through a small MLP of their own.
        outliers, halves = self.ops.outliers[node.scope], []
        for scope, inward, outward in (
            (node.scope, Cut(silenced=outliers), WHOLE),
            (f"{node.scope}.outliers", Cut(outliers), Cut(columns=outliers)),
        ):
            inner = value_of(self._nodes.values(), x, node.inputs[0], partial(self._in_scope, scope, inward))
            halves.append(self._in_scope(scope, outward, node, inner))
        return _Halves(node.scope, *halves)

    def add(self, node: Node, a: Any, b: Any) -> Any:
        if isinstance(b, _Halves):
            a, b = self.ops.add(f"{b.scope}.residual", a, b.ordinary), b.outliers
        return self.ops.add(node.name, a, b)

    def mul(self, node: Node, a: Any, b: Any) -> Any:
        return self.ops.multiply(node.name, a, b)

    def rms_norm(self, node: Node, x: Any, factor: Tensor | float = 1.0) -> Any:
        """An encoder never writes its residual's first channel, so this is its layer norm too."""
        x = self.ops.add(f"{x.scope}.sum", x.ordinary, x.outliers) if isinstance(x, _Halves) else x
        if not node.part and bool((torch.as_tensor(factor) == 1).all()):
            return self.ops.normalize(node.name, x, node.settings["eps"])
        unit = self.ops.normalize(f"{node.name}.unit", x, node.settings["eps"])
        return self.ops.scale(
            node.name, unit, (self.ops.weight(node.part_name) if node.part else torch.ones(1)) * factor
        )

    def silu(self, node: Node, x: Any) -> Any:
        return self.ops.multiply(node.name, x, self.ops.sigmoid(f"{node.scope}.sigmoid", x))

    def gelu_tanh(self, node: Node, x: Any) -> Any:
        """The NPU's own operator is off by up to 0.002, alike in every channel, and with no gate a linear sums that.

        In SmolVLM it came to 7% of an embedding. There GELU is spelled out, as x sigmoid(y (y² + c)).
        """
        ops, scope = self.ops, node.scope
        if node.name not in self._ungated:
            return ops.gelu(node.name, x)
        y = ops.saturate(f"{scope}.scaled", x, _FACTOR, _FACTOR * _SATURATED)
        constant = ops.rows(f"{scope}.constant", torch.tensor([[_SLOPE / _FACTOR]]), None)
        cubic = ops.multiply(
            f"{scope}.cubic", y, ops.add(f"{scope}.shifted", ops.multiply(f"{scope}.square", y, y), constant)
        )
        return ops.multiply(f"{scope}.gelu", x, ops.sigmoid(f"{scope}.sigmoid", cubic))

    gelu = gelu_tanh

    def softcap(self, node: Node, x: _Later) -> Any:
        linear, cap = self._nodes[node.inputs[0]], node.settings["cap"]
        uncapped = self.linear(linear, x[linear.inputs[0]], Cut(factor=1 / cap))
        return self.ops.scale(node.name, self.ops.tanh(f"{linear.scope}.tanh", uncapped), torch.tensor([cap]))

    def reshape(self, node: Node, x: Any) -> Any:
        if self._nodes[node.inputs[0]].op == "attention":
            return x  # its heads lie side by side already
        return self.ops.reshape(x, *[1] * (4 - len(node.shape)), *(max(size, -1) for size in node.shape))

    def permute(self, node: Node, x: Any) -> Any:
        return self.ops.transpose(x, node.settings["order"])

    def attention(self, node: Node, *inputs: _Later) -> Any:
        ops, owner = self.ops, self.graph.cache_owners[node.name]
        q, k, v = (
            partial(self._head, self.graph.by_name[name], x) for name, x in zip(node.inputs, inputs, strict=True)
        )
        if not (node.attention.is_causal and self._placement):
            return attend_to_all(ops, node, q, k, v)
        if node.name == owner.name:
            new = new_entries(ops, node, k, v)
            self._new[node.scope] = Cache(ops.concat(new.keys, axis=1), ops.concat(new.values, axis=1))
            self._seen[node.scope] = after_past(ops, new, self._past.get(node.scope))
        elif owner.scope not in self._seen:
            whole, heads = self._given[owner.scope], owner.attention.kv_heads
            new = Cache([*ops.split(whole.keys, heads, 1)], [*ops.split(whole.values, heads, 1)])
            self._seen[owner.scope] = after_past(ops, new, self._past.get(owner.scope))
        return attend(ops, node, owner, self._placement.masks[node.name], q, self._seen[owner.scope])

    def delay(self, node: Node, x: Any) -> Any:
        assert self._placement is not None
        scope, most = node.scope, max(n.settings["steps"] for n in self._nodes.values() if n.op == "delay")
        if scope not in self._seen:
            where = (cache_heads(self.graph), self._placement.positions, self._past.get(scope))
            self._seen[scope], self._new[scope] = with_history(self.ops, scope, x, most, *where)
        return self.ops.slice(self._seen[scope], 2, start := most - node.settings["steps"], start + x.shape[2])

    def _head(self, node: Node, known: _Later, name: str, cut: Cut) -> Any:
        """Compute one head of a node. The cut's factor goes into the last weight on the way."""
        inner, node = partial(self._head, self._nodes.get(node.inputs[0], node), known), node.changed(name=name)
        if node.op == "linear":
            return self.linear(node, known[node.inputs[0]], cut)
        if node.op == "rms_norm":
            normed = self.rms_norm(node, inner(f"{name}.raw", Cut(cut.rows)), cut.factor)
            return (
                normed if cut.shift is None else self.ops.add(name, normed, self.ops.rows(name, cut.shift[None], None))
            )
        if node.op != "rope":
            return inner(name, cut)
        assert self._placement is not None
        ops, x, (cos, signed_sin) = (
            self.ops,
            inner(name, cut),
            self._placement.tables[self._nodes[node.inputs[1]].inputs[0]],
        )
        swapped = ops.concat(ops.split(x, 2, axis=3)[::-1], axis=3)
        return ops.add(name, ops.multiply(name, x, cos), ops.multiply(name, swapped, signed_sin))

    def _in_scope(self, scope: str, cut: Cut, node: Node, *inputs: Any) -> Any:
        node = node.changed(name=scope + node.name.removeprefix(node.scope))
        return self.linear(node, inputs[0], cut) if node.op == "linear" else super().__call__(node, *inputs)

    def _back_to_linears(self, user: Node) -> list[str]:
        nodes = [node for name in user.inputs if (node := self.graph.by_name[name]).op != "input"]
        return [n.name for n in nodes] + [name for n in nodes if n.op != "linear" for name in self._back_to_linears(n)]
