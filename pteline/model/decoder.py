"""A decoder's graph: an embedding, layers that each add to the residual, and a head. Needs no torch."""

from importlib import import_module

from pteline.ir.builder import Builder
from pteline.ir.graph import POSITIONS, TOKENS, Graph, Node
from pteline.model import layers
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, LOGITS, ModelSpec, layer_name, residual_name

# For each step of a layer, the names that transformers gives to the norms before and after it.
_NORMS = {"attn": ("input_layernorm", None), "mlp": ("post_attention_layernorm", None)}
_WITH_POST_NORMS = {
    "attn": ("input_layernorm", "post_attention_layernorm"),
    "mlp": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    "ple": (None, "post_per_layer_input_norm"),
}


def decoder_graph(spec: ModelSpec) -> Graph:
    b = Builder(spec.module_names)
    x = _embed(b, spec)
    for index in range(spec.num_hidden_layers):
        x = _layer(b, x, spec, index)
    b.start_block(HEAD)
    normed = b.rms_norm(FINAL_NORM, x, spec.rms_norm_eps, "model.norm")
    logits = b.linear(HEAD, normed, spec.vocab_size, source="lm_head")
    if cap := spec.final_logit_softcapping:
        logits = b.op("softcap", "capped", b.named(f"{HEAD}.uncapped", logits), cap=cap)
    b.named(LOGITS, logits)
    return Graph(blocks=b.blocks, is_tied=spec.tie_word_embeddings, unruled=b.unruled)


def _embed(b: Builder, spec: ModelSpec) -> Node:
    b.start_block(EMBEDDING)
    tokens, _ = b.input(TOKENS, [1, -1], "int64"), b.input(POSITIONS, [-1], "int64")
    x = b.embedding(EMBEDDING, tokens, spec.vocab_size, spec.hidden_size, "model.embed_tokens")
    return b.named(residual_name(0), b.op("media", "merged", x, tokens) if spec.encoder else x)


def _layer(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    b.start_block(layer_name(index))
    b.source_scope, norms = f"model.layers.{index}.", _WITH_POST_NORMS if spec.post_norms else _NORMS
    for (step, (before, after)), kind in zip(norms.items(), spec.layer_types_of(index), strict=False):
        module = import_module(f"{layers.__name__}.{kind}")
        b.scope = f"{layer_name(index)}.{getattr(module, 'SCOPE', step)}"
        added = module.describe(b, b.rms_norm("norm", x, spec.rms_norm_eps, before) if before else x, spec, index)
        x = b.op("add", "residual", x, b.rms_norm("post_norm", added, spec.rms_norm_eps, after) if after else added)
    if spec.layer_scalar:
        b.scope = layer_name(index)
        x = b.op("mul", "scaled", x, b.constant("scalar", 1, "layer_scalar"))
    return b.named(residual_name(index + 1), x)
