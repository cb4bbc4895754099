"""What each operator computes, in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pteline.ir.graph import MEDIA, AttentionShape, Node
from pteline.ir.model import Model
from pteline.ir.recurrence import delay, delta_rule
from pteline.ir.rope import angles, rotate_half

_QUERIES_AT_ONCE = 512  # so that a mask grows with the context, not with its square


def softcap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x * (1 / cap)) * cap


def with_media(x: Tensor, tokens: Tensor, rows: Tensor | None) -> Tensor:
    """Return the embeddings `x`, with one of `rows` in place of each negative token's."""
    if not (is_medium := tokens < 0).any():
        return x
    assert rows is not None
    return torch.where(is_medium[..., None], rows[(~tokens).clamp(min=0)].to(x.dtype), x)


def window_mask(positions: Tensor, slots: int, window: int) -> Tensor:
    """Return [positions, slots], to add to scores: 0 where a token sees a slot."""
    distances = positions.unsqueeze(1) - torch.arange(slots)
    return torch.where((distances >= 0) & (distances < window), 0.0, -torch.inf)


def attend(layer: AttentionShape, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return attention's result. The queries are those of the last tokens."""
    shape, dtype = (*q.shape[:-1], layer.value_size), torch.float64 if layer.in_float64 else q.dtype
    heads = [x.reshape(-1, *x.shape[-3:]).transpose(1, 2).to(dtype) for x in (q, k, v)]
    layer, past = layer.within(k.shape[-3]), k.shape[-3] - q.shape[-3]
    if layer.window or layer.cap or layer.slopes or past:
        spans = ((start, start + _QUERIES_AT_ONCE) for start in range(0, q.shape[-3], _QUERIES_AT_ONCE))
        pieces = ([heads[0][:, :, a:b], *(x[:, :, : past + b] for x in heads[1:])] for a, b in spans)
        attended = torch.cat([_masked_attention(layer, *piece) for piece in pieces], 2)
    else:
        attended = _fused(*heads, is_causal=layer.is_causal, scale=layer.scale)
    return attended.transpose(1, 2).reshape(shape).to(q.dtype)


def _masked_attention(layer: AttentionShape, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    length, group = k.shape[2], layer.heads // layer.kv_heads
    positions = torch.arange(length - q.shape[2], length)
    mask = window_mask(positions, length, layer.window or length)
    if layer.slopes:
        mask = mask - torch.tensor(layer.slopes)[:, None, None] * (positions[:, None] - torch.arange(length))
    if not layer.cap:
        return _fused(q, k, v, mask.to(q.device, q.dtype), scale=layer.scale)
    scores = softcap(q @ k.repeat_interleave(group, 1).mT / layer.scale**-1, layer.cap)
    return (scores + mask.to(q.device)).softmax(-1) @ v.repeat_interleave(group, 1)


def _rms_norm(x: Tensor, eps: float, skips_first: bool = False) -> Tensor:
    """Where the first channel holds the mean, leaving it out makes this a layer norm."""
    squares = x[..., 1:].square().sum(-1, True) / x.shape[-1] if skips_first else x.square().mean(-1, True)
    return x * torch.rsqrt(squares + eps)


_fused: Callable[..., Tensor] = partial(functional.scaled_dot_product_attention, enable_gqa=True)
# Each takes a node's inputs and settings. An operator that is not listed is torch's function of that name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "permute": lambda x, order: x.permute(order),
    "slice": lambda x, axis, start, stop, step: torch.ops.aten.slice(x, axis, start, stop, step),
    "cat": lambda *pieces, axis: torch.cat(pieces, axis),
    "pad": lambda x, widths: functional.pad(x, widths),
    "gather": lambda x, indices, axis: x.index_select(axis, indices),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "pow": lambda x, exponent: x.pow(exponent),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "layer_norm": lambda x, eps: functional.layer_norm(x, x.shape[-1:], eps=eps),
    "rms_norm": _rms_norm,
    "clamp": lambda x, low, high: x.clamp(low, high),
    "softcap": softcap,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(x * 1.702),
    "delay": delay,
    "delta_rule": delta_rule,
    "angles": angles,
    "rope": lambda x, cos, sin: x * cos + rotate_half(x) * sin,
}


def compute(node: Node, *inputs: Tensor) -> Tensor:
    """Return the result of a node that has no weight."""
    if node.op == "reshape":
        return inputs[0].reshape([max(size, -1) for size in node.shape])
    if node.op == "attention":
        return attend(node.attention, *inputs)
    return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*inputs, **node.settings)


class TorchOperators:
    """Runs a model in float32. It keeps the weights that it has read, until `forget` is called."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.held: dict[str, tuple[Tensor, Tensor | None]] = {}

    def forget(self) -> None:
        self.held.clear()

    def read(self, part: str) -> tuple[Tensor, Tensor | None]:
        """Return a part's weight and bias."""
        if part not in self.held:
            self.held[part] = self.model.weight(part), self.model.bias(part)
        return self.held[part]

    def __call__(self, node: Node, *inputs: Any) -> Tensor:
        if node.op == "media":
            rows = self.read(MEDIA)[0] if f"{MEDIA}.weight" in self.model.weights else None
            return with_media(inputs[0], inputs[1], rows)
        if not node.part:
            return compute(node, *inputs)
        if node.op == "linear":
            return self.linear(node, *inputs)
        weight = self.read(node.part.name)[0]
        if node.op == "embedding":
            return weight[inputs[0].clamp(min=0)]
        return weight if node.op == "constant" else weight * compute(node, *inputs)

    def linear(self, node: Node, x: Tensor) -> Tensor:
        return functional.linear(x, *self.read(node.part_name))
