"""A decoder as the stock runners call it, around ExecuTorch's fused cache and attention kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.modules import GraphModule
from pteline.ir.graph import POSITIONS, AttentionShape, Node
from pteline.ir.torch_operators import window_mask
from pteline.runtime.contracts import Positions


class CachedAttention(nn.Module):
    """With a `window`, it takes a mask and so reads the whole cache."""

    def __init__(self, layer: AttentionShape, context: int) -> None:
        super().__init__()
        # Only the shapes are exported, and memory that is never written costs nothing.
        self.k_cache = nn.Buffer(torch.empty(1, context, layer.kv_heads, layer.key_size))
        self.v_cache = nn.Buffer(torch.empty(1, context, layer.kv_heads, layer.value_size))
        self.window = layer.within(context).window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, start: int, mask: Tensor | None) -> Tensor:
        # update_cache refuses to write past the cache. That is the only guard that the stock runner has, since it
        # takes a chunk shorter than the context to mean a ring cache.
        torch.ops.llama.update_cache(k, self.k_cache, start)
        torch.ops.llama.update_cache(v, self.v_cache, start)
        return self.attend(q, start, mask)

    def attend(self, q: Tensor, start: int, mask: Tensor | None) -> Tensor:
        return torch.ops.llama.custom_sdpa(q, self.k_cache, self.v_cache, start, mask, 0.0, mask is None)


class CachedDecoder(nn.Module):
    """Takes tokens or embeddings, and their position. It gives the last one's logits."""

    def __init__(
        self,
        body: GraphModule,
        context: int,
        form: Positions = "start_pos",
        attention: Callable[[AttentionShape, int], CachedAttention] = CachedAttention,
    ) -> None:
        super().__init__()
        self.body, self.context, self.form, layers = body, context, form, body.with_op("attention")
        (self.input,) = (node for node in body.with_op("input") if node.name != POSITIONS)
        self.names = [node.name for node in layers]
        self.attentions: Any = nn.ModuleList(attention(node.attention, context) for node in layers)

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        start = position[0].item()
        positions = torch.arange(x.shape[1]) + position if self.form == "start_pos" else position
        mask_for = cache(lambda window: window and window_mask(positions, self.context, window))

        def attend(node: Node, *qkv: Tensor) -> Tensor:
            attention = self.attentions[self.names.index(node.name)]
            return attention(*qkv, start, mask_for(attention.window))

        def last(node: Node, x: Tensor) -> Tensor:
            return x.select(node.token_axis, -1).unsqueeze(node.token_axis)

        return self.body({self.input.name: x, POSITIONS: positions}, attention=attend, last=last)[0].view(1, -1)

    def exported(self, length: Dim) -> ExportedProgram:
        takes_all = self.form == "cache_position"
        x = torch.zeros(1, length.max, *self.input.shape[2:], dtype=getattr(torch, self.input.dtype))
        inputs = (x, torch.zeros(length.max if takes_all else 1, dtype=torch.int64))
        return export(self, inputs, dynamic_shapes=({1: length}, {0: length} if takes_all else None))


def token_count(most: int) -> Dim:
    return Dim("tokens", min=1, max=max(most, 2))  # tracing takes a size of 1 as constant
