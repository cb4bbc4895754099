"""A decoder as the stock runners call it, around ExecuTorch's fused cache and attention kernels."""

from functools import cache
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.modules import GraphModule
from pteline.backends.states import DeltaRule, LastTokens, Opening
from pteline.ir.graph import POSITIONS, AttentionShape, Node
from pteline.runtime.contracts import Positions


class CachedAttention(nn.Module):
    """A layer with a window keeps a ring, which it reads whole through a mask."""

    def __init__(self, layer: AttentionShape, slots: int) -> None:
        super().__init__()
        # Only the shapes are exported, and memory that is never written costs nothing.
        self.k_cache = nn.Buffer(torch.empty(1, slots, layer.kv_heads, layer.key_size))
        self.v_cache = nn.Buffer(torch.empty(1, slots, layer.kv_heads, layer.value_size))
        self.layer, self.slots = layer, slots

    def write(self, k: Tensor, v: Tensor, start: int, ring: tuple[Tensor, Tensor] | None) -> None:
        # Either way, a write past the context is refused. That is the only guard that the stock runner has, since it
        # takes a chunk shorter than the context to mean that every layer has a ring.
        for new, stored in ((k, self.k_cache), (v, self.v_cache)):
            if ring:
                torch.ops.llama.update_cache_with_indices(new, stored, 0, ring[0])
            else:
                torch.ops.llama.update_cache(new, stored, start)

    def forward(self, q: Tensor, start: int, ring: tuple[Tensor, Tensor] | None) -> Tensor:
        return torch.ops.llama.custom_sdpa(q, self.k_cache, self.v_cache, start, ring and ring[1], 0.0, not ring)


def _ring(positions: Tensor, context: int, slots: int, window: int) -> tuple[Tensor, Tensor]:
    """Return each token's slot, and the mask [tokens, slots] once all are written."""
    written = torch.arange(context).index_select(0, positions) % slots
    last = positions.select(0, -1)
    held = last - (last + slots - torch.arange(slots)) % slots  # the position in each slot; below 0 there is none
    distances = positions.unsqueeze(1) - held
    return written[None], torch.where((distances >= 0) & (distances < window) & (held >= 0), 0.0, -torch.inf)


class CachedDecoder(nn.Module):
    """Takes tokens or embeddings, `chunk` at most, and their position. It gives the last one's logits."""

    def __init__(self, body: GraphModule, context: int, chunk: int, form: Positions = "start_pos") -> None:
        super().__init__()
        self.body, self.context, self.chunk, self.form = body, context, chunk, form
        (self.input,) = (node for node in body.with_op("input") if node.name != POSITIONS)
        self.layers = {node.name: node.attention.within(context) for node in body.with_op("attention")}
        # Caches go by their keys' node, since several layers may read one, and so do the histories of values.
        caches = {node.inputs[1]: self.layers[node.name] for node in body.with_op("attention")}
        delays, shapes = body.with_op("delay"), {node.name: node.shape for node in body.nodes}
        holders = {
            **{name: CachedAttention(layer, layer.slots(context, chunk)) for name, layer in caches.items()},
            **{name: LastTokens([n for n in delays if n.inputs[0] == name]) for name in (n.inputs[0] for n in delays)},
            **{node.name: DeltaRule(node, shapes[node.inputs[1]][-1]) for node in body.with_op("delta_rule")},
        }
        self.holders: Any = nn.ModuleList(holders.values())
        self._late = {node.name for node in dropwhile(lambda node: node.op != "last", body.nodes)}  # have one token
        self._places = {name: place for place, name in enumerate(holders)}

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        start, opening, written = position[0].item(), cache(lambda: Opening(position)), dict[str, Any]()
        positions = torch.arange(x.shape[1]) + position if self.form == "start_pos" else position
        last_position = cache(lambda: start + (x.shape[1] - 1))
        ring_for = cache(lambda slots, window: window and _ring(positions, self.context, slots, window))

        def attend(node: Node, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            attention = self.holders[self._places[name := node.inputs[1]]]
            ring = ring_for(attention.slots, attention.layer.window)
            if name not in written:
                written[name] = attention.write(k, v, start, ring)
            if node.name in self._late:
                return attention(q, last_position(), ring and (ring[0], ring[1].select(0, -1).unsqueeze(0)))
            return attention(q, start, ring)

        def delay(node: Node, x: Tensor) -> Tensor:
            if (name := node.inputs[0]) not in written:
                written[name] = self.holders[self._places[name]](x, opening())
            return written[name][node.settings["steps"]]

        def delta_rule(node: Node, *inputs: Tensor) -> Tensor:
            return self.holders[self._places[node.name]](opening(), *inputs)

        def last(node: Node, x: Tensor) -> Tensor:
            return x.select(node.token_axis, -1).unsqueeze(node.token_axis)

        given = {self.input.name: x, POSITIONS: positions}
        return self.body(given, attention=attend, delay=delay, delta_rule=delta_rule, last=last)[0].view(1, -1)

    def exported(self) -> ExportedProgram:
        takes_all, length = self.form == "cache_position", token_count(self.chunk)
        x = torch.zeros(1, length.max, *self.input.shape[2:], dtype=getattr(torch, self.input.dtype))
        inputs = (x, torch.zeros(length.max if takes_all else 1, dtype=torch.int64))
        return export(self, inputs, dynamic_shapes=({1: length}, {0: length} if takes_all else None))


def token_count(most: int) -> Dim:
    return Dim("tokens", min=1, max=max(most, 2))  # tracing takes a size of 1 as constant
