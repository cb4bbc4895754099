"""Attention whose scores have a soft cap. ExecuTorch's fused kernel has none, so it is a delegate."""

from functools import cache

import torch
from torch import Tensor, nn

from pteline.backends.fixed_cache import CachedAttention
from pteline.backends.xnnpack.calls import DelegateCall
from pteline.backends.xnnpack.delegates import Delegate, compile_piece
from pteline.backends.xnnpack.modules import soft_cap
from pteline.ir.graph import AttentionShape

_TRACED_TOKENS = 5  # any number above 1 gives the same bytes


def attention_for(layer: AttentionShape, context: int) -> CachedAttention:
    return (_CappedAttention if layer.cap else CachedAttention)(layer, context)


class _CappedAttention(CachedAttention):
    def __init__(self, layer: AttentionShape, context: int) -> None:
        super().__init__(layer, context)
        self.window = self.window or context
        delegate = _compiled(layer.model_copy(update={"window": None}), context)
        self.products = DelegateCall(delegate, lambda q, *_: [torch.empty_like(q)])

    def attend(self, q: Tensor, start: int, mask: Tensor | None) -> Tensor:
        return self.products(q, self.k_cache, self.v_cache, mask)[0]


class _CappedProducts(nn.Module):
    """The heads that share keys are rows of one product, so the cache is never repeated."""

    def __init__(self, layer: AttentionShape) -> None:
        super().__init__()
        assert layer.cap is not None
        self.cap = soft_cap(layer.cap, layer.scale)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        heads, (_, context, groups, width) = q.shape[2], k.shape
        queries = q.view(-1, heads, width).permute(1, 0, 2).contiguous().view(groups, -1, width)
        scores = torch.bmm(queries, k.view(context, groups, width).permute(1, 2, 0))
        weights = (self.cap(scores).view(heads, -1, context) + mask).softmax(-1)
        attended = torch.bmm(weights.view(groups, -1, context), v.view(context, groups, width).permute(1, 0, 2))
        return attended.view(heads, -1, width).permute(1, 0, 2).contiguous().view(1, -1, heads, width)


@cache
def _compiled(layer: AttentionShape, context: int) -> Delegate:
    query, stored = (1, _TRACED_TOKENS, layer.heads, layer.key_size), (1, context, layer.kv_heads, layer.key_size)
    inputs = tuple(map(torch.zeros, (query, stored, stored, (_TRACED_TOKENS, context))))
    return compile_piece("attention", _CappedProducts(layer), inputs)
