"""The tensors that transformers stores for a model, and where in them each of ours is."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from pteline.ir.graph import Excerpt, Part
from pteline.model.encoders.places import encoder_shapes
from pteline.model.graphs import graph_of
from pteline.model.spec import ModelSpec


@dataclass(frozen=True)
class TensorPlace:
    name: str
    excerpt: Excerpt
    shape: tuple[int, ...]  # of ours


def places(spec: ModelSpec) -> dict[str, TensorPlace]:
    """Return them by our name of each tensor. Parts with one source and no excerpt are its rows, in turn."""
    modules: dict[str, list[tuple[Part, Excerpt | None]]] = defaultdict(list)
    for node in graph_of(spec).nodes:
        if node.part and node.source:
            modules[node.source].append((node.part, node.excerpt))
    result = {}
    for module, parts in modules.items():
        stops = list(accumulate(part.shape[0] for part, _ in parts))
        for (part, excerpt), stop in zip(parts, stops, strict=True):
            spans = ((stop - part.shape[0], stop), *((0, size) for size in part.shape[1:]))
            own = excerpt or Excerpt(shape=(stops[-1], *part.shape[1:]), spans=spans)
            name = module if part.kind == "constant" else f"{module}.weight"
            result[f"{part.name}.weight"] = TensorPlace(name, own, part.shape)
            if part.has_bias:
                rows = Excerpt(shape=own.shape[:-1], view=own.view and own.view[:-1], spans=own.spans[:-1])
                result[f"{part.name}.bias"] = TensorPlace(f"{module}.bias", rows, part.shape[:1])
    return result


def their_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes = {place.name: place.excerpt.shape for place in places(spec).values()}
    return shapes | (encoder_shapes(spec.encoder) if spec.encoder else {})


def unused_modules(spec: ModelSpec) -> tuple[str, ...]:
    """A layer that reads another's cache may still have been saved with projections, which transformers ignores."""
    sharing = [number for number, layer in enumerate(spec.attention) if layer.cache_of is not None]
    return tuple(f"model.layers.{number}.self_attn.{kind}_" for number in sharing for kind in "kv")
