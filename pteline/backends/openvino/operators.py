"""A `Graph` in OpenVINO's operators. Rounded weights stay integers, in the pattern that its plugins decompress."""

from collections.abc import Callable
from typing import Any

import numpy
from torch import Tensor

from pteline.backends.openvino.library import load
from pteline.model.graph import AttentionShape, Graph, Node
from pteline.quant.simulation import QuantizedParts

ov, ops = load(), load("openvino.opset13")
Attend = Callable[[AttentionShape, Any, Any, Any], Any]


def integers(*values: int) -> Any:
    return ops.constant(numpy.array(values, numpy.int64))


def index(value: int) -> Any:
    return ops.constant(numpy.int64(value))


def number(value: float) -> Any:
    return ops.constant(numpy.float32(value))


def reshape(x: Any, *shape: int) -> Any:
    return ops.reshape(x, integers(*shape), False)


def _clamp(x: Any, low: float | None, high: float | None) -> Any:
    for bound, limit in ((low, ops.maximum), (high, ops.minimum)):
        x = x if bound is None else limit(x, ops.constant(bound, x.get_element_type()))
    return x


def _pad(x: Any, after: int) -> Any:
    none = [0] * len(x.get_output_partial_shape(0))
    return ops.pad(x, integers(*none), integers(*none[1:], after), "constant", number(0))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, shape: reshape(x, *shape),
    "permute": lambda x, order: ops.transpose(x, integers(*order)),
    "slice": lambda x, axis, start, stop, step: ops.slice(x, *map(integers, (start, stop, step, axis))),
    "cat": lambda *pieces, axis: ops.concat(list(pieces), axis),
    "pad": _pad,
    "gather": lambda x, indices, axis: ops.gather(x, indices, index(axis)),
    "cast": lambda x, dtype: ops.convert(x, numpy.dtype(dtype)),
    "sub": ops.subtract,
    "mul": ops.multiply,
    "div": ops.divide,
    "pow": lambda x, exponent: ops.power(x, number(exponent)),
    "matmul": lambda a, b: ops.matmul(a, b, False, False),
    "mean": lambda x: ops.reduce_mean(x, integers(-1), True),
    "layer_norm": lambda x, eps: ops.mvn(x, integers(-1), True, eps, "inside_sqrt"),
    "clamp": _clamp,
    "neg": ops.negative,
    "rsqrt": lambda x: ops.divide(number(1), ops.sqrt(x)),
    "silu": ops.swish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
}


class Translator:
    def __init__(self, graph: Graph, parts: QuantizedParts, constants: dict[str, Tensor]) -> None:
        self._graph, self._parts, self._constants = graph, parts, constants

    def logits(self, tokens: Any, positions: Any, attend: Attend, only_last: bool) -> Any:
        """From [tokens] to [tokens or 1, vocabulary]."""
        values = {"tokens": tokens, "positions": positions}
        for node in (node for node in self._graph.nodes if node.name not in values):
            inputs = [values[name] for name in node.inputs]
            if node.op == "last":
                values[node.name] = (
                    ops.gather(inputs[0], integers(-1), index(node.shape.index(-1))) if only_last else inputs[0]
                )
            else:
                values[node.name] = (
                    attend(node.attention, *inputs) if node.op == "attention" else self._node(node, inputs)
                )
        return values[self._graph.nodes[-1].name]

    def _node(self, node: Node, inputs: list[Any]) -> Any:
        if node.op == "constant":
            name = f"{node.name}.weight"
            return ops.constant(
                (self._constants[name] if name in self._constants else self._parts.weights[name]).numpy()
            )
        if node.op == "embedding":
            return ops.gather(self._weight(node.part), inputs[0], index(0))
        if node.op == "linear":
            product, bias = ops.matmul(inputs[0], self._weight(node.part), False, True), self._parts.bias(node.part)
            return product if bias is None else ops.add(product, ops.constant(bias.numpy()))
        return (_OPERATORS.get(node.op) or getattr(ops, node.op))(*inputs, **node.settings)

    def _weight(self, part: str) -> Any:
        if not (scheme := self._parts.encodings.weights.get(part)):
            return ops.constant(self._parts.weight(part).numpy())
        codes, scales = (tensor.numpy() for tensor in self._parts.codes_and_scales(part))
        shape = [*scales.shape, scheme.group_size] if scheme.group_size else codes.shape
        # Unsigned with a zero point is the form for which the CPU plugin has its fast kernels.
        zero, kind = 2 ** (scheme.bits - 1), ov.Type.u4 if scheme.bits == 4 else ov.Type.u8
        stored, flat = ov.Tensor(kind, shape), (codes.astype(numpy.int16) + zero).astype(numpy.uint8).ravel()
        stored.data.view(numpy.uint8).reshape(-1)[:] = flat[0::2] | flat[1::2] << 4 if scheme.bits == 4 else flat
        wide = scales.dtype
        centred = ops.subtract(ops.convert(ops.constant(stored), wide), ops.convert(ops.constant([zero], kind), wide))
        weight = ops.multiply(centred, ops.constant(scales[..., None] if scheme.group_size else scales))
        weight = reshape(weight, *codes.shape) if scheme.group_size else weight
        return weight if wide == numpy.float32 else ops.convert(weight, numpy.float32)
