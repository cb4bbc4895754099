"""Faults that are compiled into a real file: each patches a backend's lowering, and nothing that validates."""

import contextlib
from functools import wraps
from importlib import import_module
from unittest import mock

import torch

from pteline.model.spec import HEAD
from pteline.quant.simulation import QuantizedModel

FAR = 512  # the last position that two of the faults leave alone
_BACKENDS = "pteline.backends"


def wrapped(name, wrapper):
    """Patch `module:attribute`, and give the wrapper the original as its first argument."""
    module, _, path = name.partition(":")
    owner, (*parents, last) = import_module(module), path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    original = getattr(owner, last)
    return mock.patch.object(owner, last, wraps(original)(lambda *args, **named: wrapper(original, *args, **named)))


def scaled(part, factor):
    original = QuantizedModel.codes_and_scales

    def codes_and_scales(self, name):
        codes, scales = original(self, name)
        return (codes, scales * factor) if name == part else (codes, scales)

    return mock.patch.object(QuantizedModel, "codes_and_scales", codes_and_scales)


def uniform_logits(backend, sharpening):
    return scaled(HEAD, 1e-3)


def sharper_logits(backend, sharpening):
    return scaled(HEAD, sharpening)


def flatter_logits(backend, sharpening):
    return scaled(HEAD, 2 - sharpening)


def last_shard(backend, sharpening):
    return scaled("layers.1.mlp.down_proj", 1.3)


def _one_method(backend, sharpening, is_decode):
    def record_graph(original, parts, layers, length, context):
        with scaled(HEAD, sharpening) if (length == 1) == is_decode else contextlib.nullcontext():
            return original(parts, layers, length, context)

    def forward(original, self, tokens, position):
        is_hit = (torch.ones_like(tokens).sum() == 1) == is_decode
        return original(self, tokens, position) * (1 + (sharpening - 1) * is_hit.float())

    if backend == "qnn":
        return wrapped(f"{_BACKENDS}.qnn.lowering:record_graph", record_graph)
    method = "fixed_cache:CachedDecoder" if backend == "xnnpack" else "openvino.assembly:_Forward"
    return wrapped(f"{_BACKENDS}.{method}.forward", forward)


def only_decode(backend, sharpening):
    return _one_method(backend, sharpening, True)


def only_prefill(backend, sharpening):
    return _one_method(backend, sharpening, False)


def far_rope(backend, sharpening):
    def logits(original, self, tokens, positions, *others, **keywords):
        operators = import_module(f"{_BACKENDS}.openvino.operators")
        return original(self, tokens, operators.ops.minimum(positions, operators.index(FAR)), *others, **keywords)

    if backend == "openvino":
        return wrapped(f"{_BACKENDS}.openvino.operators:Translator.logits", logits)
    return angles_that_stop(f"{_BACKENDS}.modules" if backend == "xnnpack" else "pteline.ir.rope")


def angles_that_stop(module):
    return wrapped(f"{module}:angles_at", lambda original, positions, table: original(positions.clamp(max=FAR), table))


def state_not_reset():
    return mock.patch(f"{_BACKENDS}.states._State.read", lambda self, call: self.state)


def history_one_token_late():
    def take(original, self, x, axis, table, position):
        return original(self, x, axis, (table - 1).clamp(min=0), position)

    return wrapped(f"{_BACKENDS}.qnn.netlist:Recorder.take", take)


def rewired(change):
    """Lowering alone reads a graph with other inputs to some nodes."""

    def init(original, self, *given, **named):
        original(self, *given, **named)
        self.graph = self.graph.rewritten(lambda node: [node.changed(inputs=change(node, self.graph) or node.inputs)])

    return wrapped("pteline.quant.simulation:QuantizedModel.__init__", init)


def wrong_shared_layer():
    def change(node, graph):
        return (
            node.name == "layers.3.attn.attended"
            and node.inputs[:1] + graph.by_name["layers.0.attn.attended"].inputs[1:]
        )

    return rewired(change)


def dropped_gate():
    """The gate of attention, of a convolution or of a per-layer embedding is not applied, in one layer."""

    def change(node, graph):
        gated = {"layers.3.attn.gated": 0, "layers.1.conv.result": 0, "layers.1.ple.gated": 1}
        return node.name in gated and 2 * [node.inputs[gated[node.name]]]

    return rewired(change)


def far_mask(backend, sharpening):
    def within(original, self, context):
        return self.model_copy(update={"window": FAR + 1})

    return wrapped("pteline.ir.graph:AttentionShape.within", within)
