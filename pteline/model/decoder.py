"""One decoder for every family. A `Parts` decides what its linears and norms are: float, simulated, or a backend's.

A layer comes as two stateless halves, so that whoever runs it owns attention and the cache between them.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from pteline.model.encoder_spec import Activation
from pteline.model.rope import QuarterTurn, cos_sin, frequencies
from pteline.model.spec import (
    EMBEDDING,
    EMBEDDING_MIX,
    FINAL_NORM,
    HEAD,
    HEAD_COMMON,
    HEAD_MEAN,
    HEAD_MIX,
    MEDIA,
    ModelSpec,
    layer_name,
)

_QUERIES_AT_ONCE = 512  # so that a mask grows with the context, not with its square


class Weights(Protocol):
    """Tensors by stable name, read when asked for."""

    def __getitem__(self, name: str, /) -> Tensor: ...

    def __contains__(self, name: object, /) -> bool: ...


class WithMedia:
    """Weights, and the rows that negative tokens stand for."""

    def __init__(self, weights: Weights, rows: Tensor) -> None:
        self._weights, self._rows = weights, rows

    def __contains__(self, name: object) -> bool:
        return name == f"{MEDIA}.weight" or name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        return self._rows if name == f"{MEDIA}.weight" else self._weights[name]


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class RmsNorm(nn.Module):
    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps))


class SoftCap(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap, self.inverse = nn.Buffer(torch.tensor(cap)), nn.Buffer(torch.tensor(1 / cap))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x * self.inverse) * self.cap


class QuickGelu(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Buffer(torch.tensor([1.702]))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x * self.slope)


class Parts:
    """Builds float32 modules from weights. Subclasses build other kinds."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.spec = spec
        self.weights = weights

    def weight(self, name: str) -> Tensor:
        return self.weights[f"{name}.weight"].float()

    def bias(self, name: str) -> Tensor | None:
        return self.weights[f"{name}.bias"].float() if f"{name}.bias" in self.weights else None

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.weights

    def embedding(self) -> nn.Module:
        return nn.Embedding.from_pretrained(self.weight(EMBEDDING))

    def mix(self, name: str) -> nn.Module:
        return self.linear(name) if self.has(name) else nn.Identity()

    def linear(self, name: str) -> nn.Module:
        return Linear(self.weight(name), self.bias(name))

    def norm(self, name: str) -> nn.Module:
        return RmsNorm(self.weight(name), self.spec.rms_norm_eps)

    def rotate_half(self) -> nn.Module:
        return QuarterTurn()

    def activation(self, kind: Activation) -> nn.Module:
        if kind in ("gelu", "gelu_tanh"):
            return nn.GELU(approximate="none" if kind == "gelu" else "tanh")
        return nn.SiLU() if kind == "silu" else QuickGelu()

    def media(self) -> Tensor | None:
        return self.weight(MEDIA) if self.has(MEDIA) else None

    def norm_if_any(self, name: str) -> nn.Module:
        return self.norm(name) if self.has(name) else nn.Identity()


class BeforeAttention(nn.Module):
    """Residual [batch, tokens, hidden] to queries, keys and values [batch, tokens, heads, head_dim]."""

    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__()
        attn = f"{layer_name(index)}.attn"
        self.spec = parts.spec
        self.norm = parts.norm(f"{attn}.norm")
        self.q_proj = parts.linear(f"{attn}.q_proj")
        self.k_proj = parts.linear(f"{attn}.k_proj")
        self.v_proj = parts.linear(f"{attn}.v_proj")
        self.q_norm, self.k_norm = parts.norm_if_any(f"{attn}.q_norm"), parts.norm_if_any(f"{attn}.k_norm")
        self.rotate_half = parts.rotate_half()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, spec = x.shape[0], self.spec
        x = self.norm(x)
        q = self.q_norm(self.q_proj(x).view(batch, -1, spec.num_attention_heads, spec.head_dim))
        k = self.k_norm(self.k_proj(x).view(batch, -1, spec.num_key_value_heads, spec.head_dim))
        v = self.v_proj(x).view(batch, -1, spec.num_key_value_heads, spec.head_dim)
        return q * cos + self.rotate_half(q) * sin, k * cos + self.rotate_half(k) * sin, v


class AfterAttention(nn.Module):
    """The residual and attention's result [batch, tokens, heads, head_dim] to the next residual."""

    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__()
        layer = layer_name(index)
        self.o_proj = parts.linear(f"{layer}.attn.o_proj")
        self.norm = parts.norm(f"{layer}.mlp.norm")
        self.gate_proj = parts.linear(f"{layer}.mlp.gate_proj")
        self.up_proj = parts.linear(f"{layer}.mlp.up_proj")
        self.down_proj = parts.linear(f"{layer}.mlp.down_proj")
        self.activation = parts.activation(parts.spec.activation)
        self.attn_post_norm = parts.norm_if_any(f"{layer}.attn.post_norm")
        self.mlp_post_norm = parts.norm_if_any(f"{layer}.mlp.post_norm")

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        batch, _, heads, head_dim = attended.shape
        x = x + self.attn_post_norm(self.o_proj(attended.reshape(batch, -1, heads * head_dim)))
        return x + self.mlp_post_norm(self.down_proj(self.gated(x)))

    def gated(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return self.activation(self.gate_proj(normed)) * self.up_proj(normed)


class Head(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.norm = parts.norm(FINAL_NORM)
        self.mix = parts.mix(HEAD_MIX)
        self.proj = parts.linear(HEAD)
        self.common = parts.linear(HEAD_COMMON) if parts.has(HEAD_COMMON) else None
        self.mean = parts.linear(HEAD_MEAN) if parts.has(HEAD_MEAN) else None
        self.cap = SoftCap(cap) if (cap := parts.spec.final_logit_softcapping) else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        logits = self.proj(mixed := self.mix(x))
        if self.common is not None:
            first = self.common(mixed)
            logits = logits + functional.pad(first, (0, logits.shape[-1] - first.shape[-1]))
        return self.cap(logits if self.mean is None else logits + self.mean(x))


def window_mask(positions: Tensor, slots: int, window: int) -> Tensor:
    """[positions, slots], to add to scores: 0 where a token sees a slot."""
    distances = positions.unsqueeze(1) - torch.arange(slots)
    return torch.where((distances >= 0) & (distances < window), 0.0, -torch.inf)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None, cap: float | None = None) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if not (window or cap):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    spans = ((start, start + _QUERIES_AT_ONCE) for start in range(0, q.shape[2], _QUERIES_AT_ONCE))
    attended = [_masked_attention(q[:, :, a:b], k[:, :, :b], v[:, :, :b], window, cap) for a, b in spans]
    return torch.cat(attended, 2).transpose(1, 2)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float | None) -> Tensor:
    """The queries are the last tokens."""
    length, group = k.shape[2], q.shape[1] // k.shape[1]
    mask = window_mask(torch.arange(length - q.shape[2], length), length, window or length).to(q.device)
    if not cap:
        return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    scores = SoftCap(cap)(q @ k.repeat_interleave(group, 1).mT / q.shape[3] ** 0.5)
    return (scores + mask).softmax(-1) @ v.repeat_interleave(group, 1)


class Layer(nn.Module):
    """Both halves, for a window that starts at position 0 and has no cache."""

    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__()
        self.before, self.after = BeforeAttention(parts, index), AfterAttention(parts, index)
        self._attention, self._cap = parts.spec.attention[index], parts.spec.attn_logit_softcapping
        self._frequencies = frequencies(self._attention.rope, parts.spec.head_dim)
        self._angles: dict[int, list[Tensor]] = {}

    def attend(self, x: Tensor) -> Tensor:
        if (length := x.shape[1]) not in self._angles:
            self._angles[length] = [table.to(x.device) for table in cos_sin(self._frequencies, torch.arange(length))]
        q, k, v = self.before(x, *self._angles[length])
        return causal_attention(q, k, v, self._attention.window_within(length), self._cap)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(x, self.attend(x))


def with_media(lookup: Callable[[Tensor], Tensor], tokens: Tensor, rows: Tensor | None) -> Tensor:
    """The embeddings of tokens, of which the negative ones stand for `rows`."""
    x, is_medium = lookup(tokens.clamp(min=0)), tokens < 0
    if not is_medium.any():
        return x
    assert rows is not None
    return torch.where(is_medium[..., None], rows[(~tokens).clamp(min=0)].to(x.dtype), x)


@torch.no_grad()
def embedded(parts: Parts, windows: list[list[int]]) -> list[Tensor]:
    table, mix = parts.weight(EMBEDDING), parts.mix(EMBEDDING_MIX)
    if parts.has(EMBEDDING_MIX) and parts.has(HEAD_COMMON):
        common = parts.weight(HEAD_COMMON)
        table[: len(common)] += common
    batches, rows = (torch.tensor([window]).to(table.device) for window in windows), parts.media()
    return [with_media(lambda tokens: mix(table[tokens]), batch, rows) for batch in batches]


@torch.no_grad()
def final_residuals(
    parts: Parts, windows: list[list[int]], on_layer: Callable[[int, int], None] = lambda done, total: None
) -> list[Tensor]:
    """Run windows of tokens with one layer in memory at a time. Each result is `Head`'s input, [tokens, hidden]."""
    residuals, count = embedded(parts, windows), parts.spec.num_hidden_layers
    for index in range(count):
        residuals = list(map(Layer(parts, index), residuals))
        on_layer(index + 1, count)
    return [x[0] for x in residuals]
