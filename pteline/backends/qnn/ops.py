"""The NPU's operators. One kind of `Ops` simulates them, and another records them for the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from pteline.quant.encodings import CacheNorm

T = TypeVar("T")

MASK = "mask"
ROPE = "rope"


@dataclass(frozen=True)
class Cut:
    """The piece of a linear that one convolution computes."""

    rows: slice | list[int] = field(default_factory=lambda: slice(None))
    columns: list[int] | None = None  # a piece with only some columns has no bias
    silenced: Sequence[int] = ()  # rows that give zero
    factor: float | Tensor = 1.0  # one for all rows, or one for each
    shift: Tensor | None = None  # added to each row's result, after the factor

    def to(self, device: torch.device) -> "Cut":
        factor = self.factor.to(device) if isinstance(self.factor, Tensor) else self.factor
        return replace(self, factor=factor, shift=None if self.shift is None else self.shift.to(device))

    def of(self, tensor: Tensor) -> Tensor:
        """Of a weight or a bias, before the factor."""
        if self.silenced:
            tensor = tensor.index_fill(0, torch.tensor(self.silenced).to(tensor.device), 0)
        return tensor[self.rows] if self.columns is None else tensor[self.rows][:, self.columns]

    def of_weight(self, weight: Tensor) -> Tensor:
        is_plain = isinstance(self.factor, float) and self.factor == 1
        return self.of(weight) if is_plain else self.of(weight) * torch.as_tensor(self.factor).view(-1, 1)

    def of_bias(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or self.columns:
            return self.shift
        return self.of(bias) * self.factor + (0 if self.shift is None else self.shift)


WHOLE = Cut()


class Ops(Protocol[T]):
    """`name` is the result's entry in the table of encodings. Operations without one keep their input's encoding."""

    outliers: Mapping[str, list[int]]
    cache_norms: Mapping[str, CacheNorm]

    def embed(self, name: str, tokens: T, part: str) -> T: ...

    def enter(self, name: str, x: T) -> T:
        """From a runner's float32 into the graph's arithmetic."""

    def leave(self, x: T) -> T: ...

    def rows(self, name: str, table: Tensor, positions: T | None) -> T:
        """The rows of a constant table at `positions`, or all of them."""

    def linear(self, name: str, x: T, part: str, cut: Cut = WHOLE) -> T: ...

    def normalize(self, name: str, x: T, eps: float) -> T: ...

    def weight(self, part: str) -> Tensor: ...

    def scale(self, name: str, x: T, factors: Tensor) -> T:
        """Times a constant: one for each channel, or one for all."""

    def saturate(self, name: str, x: T, factor: float, reach: float) -> T:
        """Times a constant. What then lies beyond `reach` may be cut off, anywhere from there on."""

    def hide(self, mask: T, positions: T | None, limits: Tensor) -> T:
        """Hides a column from a token whose position has reached the limit. Without positions, all are 0."""

    def add(self, name: str, a: T, b: T) -> T: ...

    def multiply(self, name: str, a: T, b: T) -> T: ...

    def matmul(self, name: str, a: T, b: T) -> T: ...

    def sigmoid(self, name: str, x: T) -> T: ...

    def tanh(self, name: str, x: T) -> T: ...

    def gelu(self, name: str, x: T) -> T: ...

    def softmax(self, name: str, x: T) -> T: ...

    def convert(self, name: str, x: T) -> T: ...

    def split(self, x: T, count: int, axis: int) -> Sequence[T]: ...

    def slice(self, x: T, axis: int, start: int, stop: int) -> T: ...

    def take(self, x: T, axis: int, table: Tensor, position: T) -> T:
        """The entries along an axis whose indices are the table's row at one position."""

    def concat(self, parts: Sequence[T], axis: int) -> T: ...

    def reshape(self, x: T, *shape: int) -> T: ...

    def transpose(self, x: T, order: Sequence[int] = (0, 1, 3, 2)) -> T: ...


@dataclass(frozen=True)
class Cache(Generic[T]):
    keys: T  # [1, heads, head_dim, tokens]
    values: T  # [1, heads, tokens, head_dim]


def cache_names(scope: str) -> Cache[str]:
    return Cache(f"{scope}.k_cache", f"{scope}.v_cache")
