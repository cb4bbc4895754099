"""A graph with its weights."""

from typing import TYPE_CHECKING, Protocol

from pteline.ir.graph import MEDIA, Graph

if TYPE_CHECKING:
    from torch import Tensor


class Weights(Protocol):
    """Tensors by stable name, read when asked for."""

    def __getitem__(self, name: str, /) -> "Tensor": ...

    def __contains__(self, name: object, /) -> bool: ...


class Overlaid:
    """Weights, with some tensors added or replaced."""

    def __init__(self, weights: Weights, tensors: dict[str, "Tensor"]) -> None:
        self._weights, self._tensors = weights, tensors

    def __contains__(self, name: object) -> bool:
        return name in self._tensors or name in self._weights

    def __getitem__(self, name: str) -> "Tensor":
        return self._tensors[name] if name in self._tensors else self._weights[name]


def with_rows(weights: Weights, rows: "Tensor | None") -> Weights:
    """Return the weights with the rows that negative tokens stand for."""
    return weights if rows is None else Overlaid(weights, {f"{MEDIA}.weight": rows})


class Model:
    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph, self.weights = graph, weights

    def weight(self, part: str) -> "Tensor":
        tensor = self.weights[f"{part}.weight"]
        return tensor.float() if tensor.is_floating_point() else tensor

    def bias(self, part: str) -> "Tensor | None":
        return self.weights[f"{part}.bias"].float() if f"{part}.bias" in self.weights else None
