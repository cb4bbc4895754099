"""The two stateful models: one for ExecuTorch's delegate, and one for OpenVINO GenAI.

OpenVINO's paging drops every mask but those that it recognises. So a window and ALiBi are spelled as it expects them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy

from pteline.backends.openvino.library import load
from pteline.backends.openvino.operators import Translator, index, integers, number, ops, ov, reshape
from pteline.errors import InputError
from pteline.ir.graph import AttentionShape

_HIDDEN = float(numpy.finfo(numpy.float32).min)


class _Attention:
    """Each call is one layer's. `recall` gives what is kept of a state; `known` [batch, keys] is 0 for padding."""

    def __init__(self, tokens: Any, length: Any, known: Any, recall: Callable[[Any], Any]) -> None:
        self._shape, self._recall, self.sinks = ops.shape_of(tokens), recall, list[Any]()
        self._length, self._known = length, known
        self._mask = cache(self._new_mask)

    def __call__(self, layer: AttentionShape, q: Any, k: Any, v: Any) -> Any:
        q = self._by_head(q, layer.heads, layer.key_size)
        k, v = (self._with_past(x, layer, size) for x, size in ((k, layer.key_size), (v, layer.value_size)))
        mask = self._mask(layer.window, layer.slopes)
        attended = ops.scaled_dot_product_attention(q, k, v, mask, number(layer.scale), causal=False)
        return ops.transpose(attended, integers(0, 2, 1, 3))

    def _by_head(self, x: Any, heads: int, size: int) -> Any:
        shaped = ops.reshape(x, ops.concat([self._shape, integers(heads, size)], 0), False)
        return ops.transpose(shaped, integers(0, 2, 1, 3))

    def _with_past(self, x: Any, layer: AttentionShape, size: int) -> Any:
        util, batch = load("openvino.op.util"), ops.gather(self._shape, integers(0), index(0))
        about = util.VariableInfo()
        about.data_shape, about.data_type = ov.PartialShape([-1, layer.kv_heads, -1, size]), ov.Type.f32
        about.variable_id = f"past_key_values.{len(self.sinks) // 2}.{('key', 'value')[len(self.sinks) % 2]}"
        state, empty = (
            util.Variable(about),
            ops.broadcast(number(0), ops.concat([batch, integers(layer.kv_heads, 0, size)], 0)),
        )
        joined = ops.concat([self._recall(ops.read_value(empty, state)), self._by_head(x, layer.kv_heads, size)], 2)
        self.sinks.append(ops.assign(joined, state))
        if (group := layer.heads // layer.kv_heads) == 1:
            return joined
        repeated = ops.broadcast(
            ops.unsqueeze(joined, index(2)), integers(1, 1, group, 1, 1), broadcast_spec="BIDIRECTIONAL"
        )
        return ops.reshape(repeated, integers(0, layer.heads, -1, size), True)

    def _new_mask(self, window: int | None, slopes: tuple[float, ...] | None) -> Any:
        count = ops.gather(self._shape, index(1), index(0))
        keys = ops.range(index(0), self._length, index(1), "i64")
        queries = reshape(ops.range(ops.subtract(self._length, count), self._length, index(1), "i64"), 1, 1, -1, 1)
        causal = ops.less_equal(keys, queries)
        known = causal if self._known is None else ops.unsqueeze(ops.convert(self._known, "boolean"), integers(1, 2))
        if window:
            near = ops.greater(keys, ops.add(queries, index(-window)))
            seen = ops.bitwise_and(known, ops.bitwise_and(ops.bitwise_and(causal, near), known))
            seen = ops.broadcast(ops.bitwise_and(seen, causal), integers(1, 1, 1, 1), broadcast_spec="BIDIRECTIONAL")
            mask = ops.slice(
                ops.select(seen, number(0), number(_HIDDEN)),
                integers(0),
                reshape(self._length, 1),
                integers(1),
                integers(3),
            )
            return ops.add(mask, self._alibi(keys, slopes)) if slopes else mask
        hidden = ops.logical_not(ops.logical_and(causal, known))
        return ops.select(hidden, number(_HIDDEN), self._alibi(keys, slopes) if slopes else number(0))

    def _alibi(self, keys: Any, slopes: tuple[float, ...]) -> Any:
        behind = ops.convert(ops.subtract(keys, self._length), "f32")
        # Its pattern takes the first factor for the slopes.
        bias = ops.multiply(ops.constant(numpy.array(slopes, numpy.float32)[:, None]), behind)
        return reshape(reshape(bias, len(slopes), 1, -1), 1, len(slopes), 1, -1)


def model_for_delegate(translator: Translator) -> Any:
    """It takes TextLLMRunner's inputs. The state is cut to the position, so that 0 starts a new conversation."""
    tokens, start = _input("tokens", [1, -1]), _input("position", [1])
    length = ops.add(ops.squeeze(start, integers(0)), ops.gather(ops.shape_of(tokens), index(1), index(0)))
    attention = _Attention(
        tokens, length, None, lambda past: ops.slice(past, integers(0), start, integers(1), integers(2))
    )
    positions = ops.range(ops.squeeze(start, integers(0)), length, index(1), "i64")
    return _model(translator.logits(tokens, positions, attention, only_last=True), attention, [tokens, start])


def model_for_genai(translator: Translator) -> Any:
    graph = translator.model.graph
    if any(node.attention.window and node.attention.slopes for node in graph.with_op("attention")):
        raise InputError("OpenVINO's paging keeps a sliding window or ALiBi, and this model has both. Use xnnpack.")
    tokens, known, positions = (_input(name, [-1, -1]) for name in ("input_ids", "attention_mask", "position_ids"))
    beams, length = _input("beam_idx", [-1], numpy.int32), ops.gather(ops.shape_of(known), index(1), index(0))
    attention = _Attention(tokens, length, known, lambda past: ops.gather(past, beams, index(0)))
    logits = translator.logits(reshape(tokens, 1, -1), reshape(positions, -1), attention, only_last=False)
    logits = ops.reshape(logits, ops.concat([ops.shape_of(tokens), integers(graph.width)], 0), False)
    return _model(logits, attention, [tokens, known, positions, beams])


def _input(name: str, shape: list[int], dtype: Any = numpy.int64) -> Any:
    parameter = ops.parameter(shape, dtype, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _model(logits: Any, attention: _Attention, inputs: list[Any]) -> Any:
    logits.output(0).set_names({"logits"})
    model = ov.Model([ops.result(logits)], attention.sinks, inputs, "pteline")
    # Nodes are numbered by a counter of the process, which must not reach the file.
    for count, node in enumerate(node for node in model.get_ordered_ops() if node.get_type_name() != "Parameter"):
        node.set_friendly_name(f"{node.get_type_name()}_{count}")
    return model
