"""The tensors that transformers stores for a model, and where in them each of ours is."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from pteline.ir.graph import Part
from pteline.model.encoders.places import encoder_shapes
from pteline.model.graphs import graph_of
from pteline.model.spec import ModelSpec


@dataclass(frozen=True)
class TensorPlace:
    name: str
    rows: slice
    shape: tuple[int, ...]  # of their whole tensor


def places(spec: ModelSpec) -> dict[str, TensorPlace]:
    """Return them by our name of each tensor. Parts with one source are its rows, in turn."""
    modules: dict[str, list[Part]] = defaultdict(list)
    for node in graph_of(spec).nodes:
        if node.part and node.source:
            modules[node.source].append(node.part)
    result = {}
    for module, parts in modules.items():
        stops = list(accumulate(part.shape[0] for part in parts))
        for part, stop in zip(parts, stops, strict=True):
            rows = slice(stop - part.shape[0], stop)
            result[f"{part.name}.weight"] = TensorPlace(f"{module}.weight", rows, (stops[-1], *part.shape[1:]))
            if part.has_bias:
                result[f"{part.name}.bias"] = TensorPlace(f"{module}.bias", rows, (stops[-1],))
    return result


def their_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes = {place.name: place.shape for place in places(spec).values()}
    return shapes | (encoder_shapes(spec.encoder) if spec.encoder else {})
