"""A layer's attention over its cache: ExecuTorch's fused kernel, or a delegate where scores have a soft cap."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pteline.backends.xnnpack.calls import delegate_call
from pteline.backends.xnnpack.delegates import Delegate, compile_piece
from pteline.model.decoder import SoftCap
from pteline.model.spec import ModelSpec

_TRACED_TOKENS = 5  # any number above 1 gives the same bytes


class _CachedAttention(nn.Module):
    """With a `window`, it takes a mask and so reads the whole cache."""

    def __init__(self, spec: ModelSpec, context: int, window: int | None, capped: Delegate | None) -> None:
        super().__init__()
        shape = (1, context, spec.num_key_value_heads, spec.head_dim)
        # Only the shapes are exported, and memory that is never written costs nothing.
        self.k_cache = nn.Buffer(torch.empty(shape))
        self.v_cache = nn.Buffer(torch.empty(shape))
        self.window = window
        self.arguments = capped.arguments if capped else []
        self.capped = (
            delegate_call(capped, lambda *given: (torch.empty_like(given[capped.arguments.index(0)]),))
            if capped
            else None
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, start: int, masks: Mapping[int | None, Tensor | None]) -> Tensor:
        # update_cache refuses to write past the cache. That is the only guard that the stock runner has, since it
        # takes a chunk shorter than the context to mean a ring cache.
        torch.ops.llama.update_cache(k, self.k_cache, start)
        torch.ops.llama.update_cache(v, self.v_cache, start)
        mask = masks[self.window]
        if self.capped is None:
            return torch.ops.llama.custom_sdpa(q, self.k_cache, self.v_cache, start, mask, 0.0, mask is None)
        inputs = (q, self.k_cache, self.v_cache, mask)
        return self.capped(*(inputs[index] for index in self.arguments))[0]


class _CappedAttention(nn.Module):
    """The heads that share keys are rows of one product, so the cache is never repeated."""

    def __init__(self, cap: float, head_dim: int) -> None:
        super().__init__()
        self.cap = SoftCap(cap)
        self.cap.inverse = self.cap.inverse * head_dim**-0.5

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        heads, (_, context, groups, width) = q.shape[2], k.shape
        queries = q.view(-1, heads, width).permute(1, 0, 2).contiguous().view(groups, -1, width)
        scores = torch.bmm(queries, k.view(context, groups, width).permute(1, 2, 0))
        weights = (self.cap(scores).view(heads, -1, context) + mask).softmax(-1)
        attended = torch.bmm(weights.view(groups, -1, context), v.view(context, groups, width).permute(1, 0, 2))
        return attended.view(heads, -1, width).permute(1, 0, 2).contiguous().view(1, -1, heads, width)


def attentions_of(spec: ModelSpec, context: int) -> list[_CachedAttention]:
    capped = None
    if cap := spec.attn_logit_softcapping:
        query, cache = (1, _TRACED_TOKENS, spec.num_attention_heads), (1, context, spec.num_key_value_heads)
        inputs = [torch.zeros(*shape, spec.head_dim) for shape in (query, cache, cache)]
        module = _CappedAttention(cap, spec.head_dim)
        capped = compile_piece("attention", module, (*inputs, torch.zeros(_TRACED_TOKENS, context)))
    windows = [layer.window_within(context) or (context if capped else None) for layer in spec.attention]
    return [_CachedAttention(spec, context, window, capped) for window in windows]
