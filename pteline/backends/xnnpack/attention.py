"""Moving attention from ExecuTorch's fused kernel into a delegate, wherever that is faster.

The delegate sees only the filled part of a cache, through a tensor that lies in the cache's own memory.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pteline.backends.xnnpack.delegates import Delegate, compile_piece
from pteline.backends.xnnpack.instructions import Instructions, Value
from pteline.ir.graph import AttentionShape

_MOST_SCORES = 2**25  # a delegate holds all of a call's at once; the kernel goes through them in blocks
_LEAST_ROWS = 3  # for each key; with fewer, rearranging the cache costs more than the products gain
_HIDDEN = 1e30
_TRACED_TOKENS, _TRACED_KEYS = 5, 7  # any numbers above 1 give the same bytes


def rewrite_attention(program: Any, method: str, layers: Sequence[AttentionShape]) -> None:
    code, waiting, rewriters = Instructions(program, method), list(layers), dict[int, _Rewriter]()
    for instruction in code.earlier:
        if arguments := code.arguments(instruction, "llama::custom_sdpa"):
            # Layers that take only the last token have a position and masks of their own.
            if (most := code.sizes(arguments[0])[1]) not in rewriters:
                rewriters[most] = _Rewriter(code, arguments[0], arguments[3])
            rewriters[most].attend(waiting.pop(0), instruction, arguments)
        else:
            code.write(instruction)


class _Rewriter:
    def __init__(self, code: Instructions, q: Value, start: Value) -> None:
        self.code, self.start, self.chunk = code, start, code.sizes(q)[1]
        self.count = code.kernel("aten::sym_size.int", q, 1, 0)
        self.end = code.kernel("executorch_prim::add.Scalar", start, self.count, 0)
        self.is_one = code.kernel("executorch_prim::eq.Scalar", self.count, 1, False)
        self.is_many = code.kernel("executorch_prim::gt.Scalar", self.count, 1, False)
        self._shared: dict[AttentionShape, list[Value]] = {}  # computed where the first layer of a shape needs it

    def attend(self, layer: AttentionShape, stock: Any, arguments: list[Value]) -> None:
        code, (q, k, v, _, mask, *_, out) = self.code, arguments
        # The kernel has no soft cap.
        takes_one = bool(layer.cap) or layer.heads >= _LEAST_ROWS * layer.kv_heads
        takes_many = bool(layer.cap) or layer.heads * self.chunk * code.sizes(k)[1] <= _MOST_SCORES
        branches = (
            [(None, takes_one)] if takes_one == takes_many else [(self.is_one, takes_one), (self.is_many, takes_many)]
        )
        for condition, is_delegated in branches:
            with code.only_if(condition):
                if not is_delegated:
                    code.write(stock)
                    continue
                if layer not in self._shared:
                    self._shared[layer] = self._mask_and_factors(layer, mask, code.sizes(k)[1], takes_many)
                inputs = [q, self._filled(layer, k), self._filled(layer, v), *self._shared[layer]]
                code.delegate(_compiled(layer.model_copy(update={"window": None})), inputs, out)

    def _filled(self, layer: AttentionShape, stored: Value) -> Value:
        """A ring is read whole, through the mask that the graph gave the kernel."""
        slots, *row = self.code.sizes(stored)[1:]
        view = self.code.view(stored, slots, *row)
        return view if layer.window else self.code.kernel("aten::empty.out", [self.end, *row], None, view)

    def _mask_and_factors(self, layer: AttentionShape, mask: Value, slots: int, takes_many: bool) -> list[Value]:
        code, tokens, rows = self.code, self.chunk if takes_many else 1, layer.heads // layer.kv_heads
        if not layer.window:
            mask = code.kernel("aten::full.out", [self.count, self.end], _HIDDEN, code.tensor(tokens, slots))
            seen = code.kernel("aten::tril.out", mask, self.start, code.tensor(tokens, slots))
            code.kernel("aten::add.Scalar_out", seen, -_HIDDEN, 1, mask)
        factors = [layer.scale / layer.cap, layer.cap] if layer.cap else [layer.scale]
        return [
            code.kernel("aten::repeat.out", mask, [rows, 1], code.tensor(rows * tokens, slots)),
            *(code.kernel("aten::full.out", [1], factor, code.tensor(1)) for factor in factors),
        ]


class _GroupedAttention(nn.Module):
    """The heads that share keys are rows of one product, so the cache is never repeated."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Tensor, cap: Tensor | None = None
    ) -> Tensor:
        heads, (_, groups, width) = q.shape[2], k.shape
        queries = torch.permute_copy(q * scale, (0, 2, 1, 3)).view(groups, -1, width)  # a clone is slow to compile
        scores = torch.bmm(queries, k.permute(1, 2, 0))
        weights = ((scores if cap is None else torch.tanh(scores) * cap) + mask).softmax(-1)
        return torch.bmm(weights, v.permute(1, 0, 2)).view(1, heads, -1, width).permute(0, 2, 1, 3)


@cache
def _compiled(layer: AttentionShape) -> Delegate:
    query, stored = (1, _TRACED_TOKENS, layer.heads, layer.key_size), (_TRACED_KEYS, layer.kv_heads, layer.key_size)
    mask, factors = (layer.heads // layer.kv_heads * _TRACED_TOKENS, _TRACED_KEYS), [(1,)] * (1 + bool(layer.cap))
    return compile_piece(
        "attention", _GroupedAttention(), tuple(map(torch.zeros, (query, stored, stored, mask, *factors)))
    )
