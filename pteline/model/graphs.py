"""A model's graphs, whatever their origin. Needs no torch."""

from functools import lru_cache
from typing import Literal

from pteline.ir.graph import Block, Graph, Node
from pteline.model.decoder import decoder_graph
from pteline.model.encoders.graph import encoder_graph
from pteline.model.spec import HEAD, ModelSpec

CacheKind = Literal["fixed", "paged"]
HELD_BYTES = 550_000_000  # of float weights that stay in memory while transformers answers, since each token reads all


def graph_of(spec: ModelSpec) -> Graph:
    """Return the decoder's graph. Where that has yet to be traced, return an outline that has only its parts."""
    return _graphs(spec.model_dump_json())[0]


def media_graph_of(spec: ModelSpec) -> Graph | None:
    """Return the graph that turns a picture or a sound into embeddings, if the model takes one."""
    return _graphs(spec.model_dump_json())[1]


@lru_cache(maxsize=8)
def _graphs(dumped: str) -> tuple[Graph, Graph | None]:
    if not (spec := ModelSpec.model_validate_json(dumped)).traced:
        return decoder_graph(spec), encoder_graph(spec.encoder) if spec.encoder else None
    blocks = [
        Block(name=name, nodes=[Node(name=p.name, op=p.kind, inputs=[], shape=p.shape, part=p) for p in parts])
        for name, parts in spec.traced.items()
    ]
    return Graph(blocks=blocks, is_tied=spec.tie_word_embeddings), None


def parameter_count(spec: ModelSpec) -> int:
    parts = graph_of(spec).parts
    return sum(part.size for part in parts.values()) - spec.tie_word_embeddings * parts[HEAD].size


def layer_size(spec: ModelSpec) -> int:
    return max(sum(node.part.size for node in layer.nodes if node.part) for layer in graph_of(spec).layers)


def reference_size(spec: ModelSpec) -> int:
    """Return how many of its weights transformers' model holds at one time."""
    return parameter_count(spec) if spec.traced else layer_size(spec)


def refused_caches(spec: ModelSpec) -> dict[CacheKind, str]:
    """Return the kinds of KV cache that no backend can give this model, each with the reason."""
    if spec.traced:
        return {"fixed": f"{spec.model_type} is traced from transformers, and so has a paged cache"}
    what = "an encoder" if spec.encoder else "a soft cap on its scores" if spec.attn_logit_softcapping else None
    what = what or ("a state" if graph_of(spec).has_state else None)
    what = what or ("layers that share a cache" if any(x.cache_of is not None for x in spec.attention) else None)
    return {"paged": f"a model with {what} has no paged cache"} if what else {}
