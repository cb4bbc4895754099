"""Gemma 4's per-layer embeddings: each layer looks the token up again, and the residual gates what it finds."""

from pteline.ir.builder import Builder
from pteline.ir.graph import TOKENS, Excerpt, Node
from pteline.model.spec import ModelSpec, residual_name


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    """The checkpoint has one table and one projection for all layers. Each layer takes its own slice of them."""
    width, hidden, rows = spec.setting("hidden_size_per_layer_input"), spec.hidden_size, spec.vocab_size
    own, every = (index * width, (index + 1) * width), spec.num_hidden_layers * width
    in_table = Excerpt(shape=(rows, every), spans=((0, rows), own), factor=(width / 2) ** 0.5)
    looked_up = b.embedding("embedding", b.earlier(TOKENS), rows, width, "/model.embed_tokens_per_layer", in_table)
    in_projection = Excerpt(shape=(every, hidden), spans=(own, (0, hidden)), factor=hidden**-0.5)
    first = b.earlier(residual_name(0))
    projected = b.linear("model_proj", first, width, False, "/model.per_layer_model_projection", in_projection)
    halved = Excerpt(shape=(width,), spans=((0, width),), factor=0.5**0.5)
    normed = b.rms_norm("model_norm", projected, spec.rms_norm_eps, "/model.per_layer_projection_norm", halved)
    found = b.op("add", "found", normed, looked_up)
    gate = b.op(spec.activation, "gelu", b.linear("gate_proj", x, width, source="per_layer_input_gate"))
    return b.linear("out_proj", b.op("mul", "gated", gate, found), hidden, source="per_layer_projection")
