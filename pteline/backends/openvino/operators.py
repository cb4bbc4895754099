"""A `Graph` in OpenVINO's operators. Rounded weights stay integers, in the pattern that its plugins decompress."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy

from pteline.backends.openvino.library import load
from pteline.ir.graph import POSITIONS, TOKENS, AttentionShape, Node
from pteline.ir.interpreter import value_of
from pteline.ir.passes import for_last_tokens
from pteline.ir.rope import frequencies
from pteline.quant.simulation import QuantizedModel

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


def _pad(x: Any, widths: list[int]) -> Any:
    none = [0] * (len(x.get_output_partial_shape(0)) - len(widths) // 2)
    return ops.pad(x, integers(*none, *widths[-2::-2]), integers(*none, *widths[::-2]), "constant", number(0))


def _rms_norm(x: Any, eps: float) -> Any:
    squares = ops.reduce_mean(ops.power(x, number(2)), integers(-1), True)
    return ops.multiply(x, ops.divide(number(1), ops.sqrt(ops.add(squares, number(eps)))))


def _rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = ops.split(x, index(-1), 2).outputs()
    return ops.add(ops.multiply(x, cos), ops.multiply(ops.concat([ops.negative(second).output(0), first], -1), sin))


def _angles(positions: Any, **settings: Any) -> Any:
    column = reshape(ops.convert(positions, numpy.float32), 1, -1, 1, 1)
    return ops.multiply(column, ops.constant(frequencies(**settings).numpy()))


# Each takes a node's inputs and settings. An operator that is not listed is OpenVINO's of that name.
_OPERATORS: dict[str, Callable[..., Any]] = {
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
    "rms_norm": _rms_norm,
    "rope": _rope,
    "angles": _angles,
    "softcap": lambda x, cap: ops.multiply(ops.tanh(ops.multiply(x, number(1 / cap))), number(cap)),
    "quick_gelu": lambda x: ops.swish(x, number(1.702)),
    "clamp": _clamp,
    "neg": ops.negative,
    "rsqrt": lambda x: ops.divide(number(1), ops.sqrt(x)),
    "silu": ops.swish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
}


class Translator:
    def __init__(self, model: QuantizedModel, context: int) -> None:
        self.model, self._context = model, context

    def logits(self, tokens: Any, positions: Any, attend: Attend, only_last: bool) -> Any:
        """From [1, tokens] and [tokens] to [tokens or 1, vocabulary]."""
        graph = for_last_tokens(self.model.graph) if only_last else self.model.graph
        given = {TOKENS: tokens, POSITIONS: positions}
        return reshape(value_of(graph.nodes, given, graph.result, partial(self._apply, attend)), -1, graph.width)

    def _apply(self, attend: Attend, node: Node, *inputs: Any) -> Any:
        if node.op in ("reshape", "attention"):
            x = attend(node.attention.within(self._context), *inputs) if node.op == "attention" else inputs[0]
            return reshape(x, *(max(size, -1) for size in node.shape))
        if node.op == "last":
            return ops.gather(inputs[0], integers(-1), index(node.token_axis))
        if node.op == "constant":
            return self._weight(node.part_name)
        if node.op == "embedding":
            return ops.gather(self._weight(node.part_name), inputs[0], index(0))
        if node.op == "linear":
            product, bias = (
                ops.matmul(inputs[0], self._weight(node.part_name), False, True),
                self.model.bias(node.part_name),
            )
            return product if bias is None else ops.add(product, ops.constant(bias.numpy()))
        result = (_OPERATORS.get(node.op) or getattr(ops, node.op))(*inputs, **node.settings)
        return ops.multiply(self._weight(node.part_name), result) if node.part else result

    def _weight(self, part: str) -> Any:
        if not (scheme := self.model.encodings.weights.get(part)):
            return ops.constant(self.model.weight(part).numpy())
        codes, scales = (tensor.numpy() for tensor in self.model.codes_and_scales(part))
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
