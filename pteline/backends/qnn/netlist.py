"""`Ops` that record QNN operators, with every tensor stamped from the table of encodings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy
import torch
from torch import Tensor

from pteline.backends.qnn.ops import WHOLE, Cut
from pteline.quant.encodings import LPBQ_LEVELS, CacheNorm, StaticEncoding
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.hybrid import HIDDEN

Array = numpy.ndarray[Any, Any]


@dataclass(frozen=True)
class ChannelScales:
    """One scale for each entry of the last axis. LPBQ adds `multiples` [channels, blocks], a factor for each block."""

    bits: int
    scales: Array
    multiples: Array | None = None


@dataclass(frozen=True, eq=False)
class Wire:
    shape: tuple[int, ...]
    encoding: StaticEncoding | ChannelScales | None = None
    data: Array | None = None  # of a constant
    is_index: bool = False
    is_flag: bool = False


@dataclass(frozen=True)
class Operator:
    kind: str
    inputs: Sequence[Wire]
    outputs: Sequence[Wire]
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Netlist:
    nodes: list[Operator]
    inputs: dict[str, Wire]
    outputs: dict[str, Wire]


class Recorder:
    def __init__(self, model: QuantizedModel) -> None:
        self.model = model
        self.outliers: Mapping[str, list[int]] = model.encodings.outliers
        self.cache_norms: Mapping[str, CacheNorm] = model.encodings.cache_norms
        self.nodes: list[Operator] = []
        self._is_float = model.encodings.arithmetic == "float16"

    def encoding(self, name: str) -> StaticEncoding | None:
        return None if self._is_float else self.model.encodings.ranges[name]

    def _emit(self, kind: str, inputs: Sequence[Wire], shape: Sequence[int], encoding: Any, **parameters: Any) -> Wire:
        self.nodes.append(Operator(kind, inputs, [Wire(tuple(shape), encoding)], parameters))
        return self.nodes[-1].outputs[0]

    def _gather(self, table: Wire, indices: Wire) -> Wire:
        rows = self._emit(
            "Gather", [table, indices], indices.shape + table.shape[1:], table.encoding, axis=numpy.int32(0)
        )
        return self.reshape(rows, 1, *indices.shape, prod(table.shape[1:]))

    def reshape(self, x: Wire, *shape: int) -> Wire:
        free = prod(x.shape) // abs(prod(shape))
        return self._emit("Reshape", [x], [free if size == -1 else size for size in shape], x.encoding)

    def enter(self, name: str, x: Wire) -> Wire:
        return x if self._is_float else self._emit("Quantize", [x], x.shape, self.encoding(name))

    def leave(self, x: Wire) -> Wire:
        return x if self._is_float else self._emit("Dequantize", [x], x.shape, None)

    def embed(self, name: str, tokens: Wire, part: str) -> Wire:
        if self._is_float:
            return self._gather(_constant(self.model.weight(part), None), tokens)
        # The NPU looks up only in tables with one scale, so a row's codes and its scale are looked up apart.
        codes, scales = self.model.codes_and_scales(part)
        narrow, wide = (
            StaticEncoding(bits=bits, scale=2.0 ** (8 - bits), zero_point=2 ** (bits - 1)) for bits in (8, 16)
        )
        rows = self._gather(Wire(tuple(codes.shape), narrow, (codes.view(torch.uint8) ^ 0x80).numpy()), tokens)
        scheme = StaticEncoding(bits=16, scale=float(scales.max()) / 65535, zero_point=0)
        # As a long table of one column, QAIRT 2.49 compiles this wrongly at AR lengths of 128 and 256.
        factors = self._gather(_constant(scales.flatten(), scheme), tokens)
        rows = self._emit("Convert", [rows], rows.shape, wide)
        product = self._emit(
            "ElementWiseMultiply", [rows, factors], rows.shape, _widened(self.model.encodings.ranges[name])
        )
        return self.convert(name, product)

    def rows(self, name: str, table: Tensor, positions: Wire | None) -> Wire:
        if positions is None:
            return _constant(table[None, None], self.encoding(name))
        return self._gather(_constant(table, self.encoding(name)), positions)

    def linear(self, name: str, x: Wire, part: str, cut: Cut = WHOLE) -> Wire:
        weight, bias = self._filter(part, cut), cut.of_bias(self.model.bias(part))
        inputs = [x, weight] if bias is None else [x, weight, _bias(bias, x, weight)]
        ones = numpy.ones(2, numpy.uint32)
        settings = {"stride": ones, "dilation": ones, "pad_amount": numpy.zeros((2, 2), numpy.uint32)}
        shape = (*x.shape[:3], weight.shape[3])
        return self._emit("Conv2d", inputs, shape, self.encoding(name), **settings, group=numpy.uint32(1))

    def _filter(self, part: str, cut: Cut) -> Wire:
        if self._is_float:
            return _constant(cut.of_weight(self.model.weight(part)).T[None, None], None)
        (codes, scales), scheme = self.model.codes_and_scales(part), self.model.encodings.weights[part]
        units = scales.amax(1, keepdim=True) / (LPBQ_LEVELS if scheme.group_size else 1)
        multiples, bits = (scales / units).round().byte(), scheme.bits
        if scheme.group_size and cut.columns:  # single columns of a block; a code times its multiple fits 8 bits
            codes, bits = codes * multiples.char().repeat_interleave(scheme.group_size, 1), 8
        blocks = multiples[cut.rows].numpy() if scheme.group_size and not cut.columns else None
        matrix = cut.of(codes).T.numpy()
        return Wire(
            (1, 1, *matrix.shape), ChannelScales(bits, (units[cut.rows, 0] * cut.factor).numpy(), blocks), matrix
        )

    def normalize(self, name: str, x: Wire, eps: float) -> Wire:
        width, scheme = x.shape[3], self.encoding(name)
        unit = scheme and StaticEncoding(bits=scheme.bits, scale=1 / scheme.top, zero_point=0)
        inputs = [x, _constant(torch.ones(width), unit), _constant(torch.zeros(width), unit)]
        epsilon = numpy.float32(eps)
        return self._emit("RmsNorm", inputs, x.shape, scheme, epsilon=epsilon, axes=numpy.array([3], numpy.uint32))

    def weight(self, part: str) -> Tensor:
        return self.model.weight(part)

    def scale(self, name: str, x: Wire, factors: Tensor) -> Wire:
        scheme = self.encoding(name)
        own = scheme and StaticEncoding.spanning(float(factors.min()), float(factors.max()), scheme.bits, 1e-20)
        return self.multiply(name, x, _constant(factors.view(1, 1, 1, -1), own))

    def saturate(self, name: str, x: Wire, factor: float, reach: float) -> Wire:
        return self.scale(name, x, torch.tensor([factor]))  # the end of its range cuts it off

    def hide(self, mask: Wire, positions: Wire | None, limits: Tensor) -> Wire:
        if positions is None:
            seen = Wire(mask.shape, data=(limits > 0).numpy(), is_flag=True)
        else:
            column, seen = Wire((1, 1, mask.shape[2], 1), is_index=True), Wire(mask.shape, is_flag=True)
            table = Wire((1, 1, *limits.shape), data=limits.int().numpy(), is_index=True)
            self.nodes += [
                Operator("Reshape", [positions], [column]),
                Operator("ElementWiseLess", [column, table], [seen]),
            ]
        scheme = mask.encoding if isinstance(mask.encoding, StaticEncoding) else None
        hidden = _constant(torch.full((1, 1, 1, 1), HIDDEN), scheme)
        return self._emit("ElementWiseSelect", [seen, mask, hidden], mask.shape, scheme)

    def add(self, name: str, a: Wire, b: Wire) -> Wire:
        return self._emit("ElementWiseAdd", [a, b], a.shape, self.encoding(name))

    def multiply(self, name: str, a: Wire, b: Wire) -> Wire:
        return self._emit("ElementWiseMultiply", [a, b], a.shape, self.encoding(name))

    def matmul(self, name: str, a: Wire, b: Wire) -> Wire:
        return self._emit("MatMul", [a, b], (*a.shape[:3], b.shape[3]), self.encoding(name))

    def sigmoid(self, name: str, x: Wire) -> Wire:
        return self._emit("Sigmoid", [x], x.shape, self.encoding(name))

    def tanh(self, name: str, x: Wire) -> Wire:
        return self._emit("Tanh", [x], x.shape, self.encoding(name))

    def gelu(self, name: str, x: Wire) -> Wire:
        return self._emit("Gelu", [x], x.shape, self.encoding(name))

    def softmax(self, name: str, x: Wire) -> Wire:
        return self._emit("Softmax", [x], x.shape, self.encoding(name), axis=numpy.uint32(3))

    def convert(self, name: str, x: Wire) -> Wire:
        return x if x.encoding == self.encoding(name) else self._emit("Convert", [x], x.shape, self.encoding(name))

    def split(self, x: Wire, count: int, axis: int) -> Sequence[Wire]:
        if count == 1:
            return [x]
        size = x.shape[axis] // count
        pieces = [Wire(_resized(x.shape, axis, size), x.encoding) for _ in range(count)]
        cuts = numpy.arange(size, x.shape[axis], size, dtype=numpy.uint32)
        self.nodes.append(Operator("Split", [x], pieces, {"split_index": cuts, "axis": numpy.uint32(axis)}))
        return pieces

    def slice(self, x: Wire, axis: int, start: int, stop: int) -> Wire:
        if stop - start == x.shape[axis]:
            return x
        ranges = numpy.array(
            [(start, stop, 1) if n == axis else (0, size, 1) for n, size in enumerate(x.shape)], "int32"
        )
        result = replace(x, shape=_resized(x.shape, axis, stop - start))
        self.nodes.append(Operator("StridedSlice", [x], [result], {"ranges": ranges}))
        return result

    def take(self, x: Wire, axis: int, table: Tensor, position: Wire) -> Wire:
        count, stored = table.shape[1], Wire(tuple(table.shape), data=table.int().numpy(), is_index=True)
        row, indices = Wire((*position.shape, count), is_index=True), Wire((count,), is_index=True)
        self.nodes += [
            Operator("Gather", [stored, position], [row], {"axis": numpy.int32(0)}),
            Operator("Reshape", [row], [indices]),
        ]
        return self._emit("Gather", [x, indices], _resized(x.shape, axis, count), x.encoding, axis=numpy.int32(axis))

    def concat(self, parts: Sequence[Wire], axis: int) -> Wire:
        if len(parts) == 1:
            return parts[0]
        shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self._emit("Concat", parts, shape, parts[0].encoding, axis=numpy.uint32(axis))

    def transpose(self, x: Wire, order: Sequence[int] = (0, 1, 3, 2)) -> Wire:
        shape = [x.shape[axis] for axis in order]
        return self._emit("Transpose", [x], shape, x.encoding, perm=numpy.array(order, numpy.uint32))


def _constant(values: Tensor, scheme: StaticEncoding | None) -> Wire:
    if scheme is None:
        return Wire(tuple(values.shape), None, values.numpy())
    codes = (values / scheme.scale + scheme.zero_point).round().clamp(0, scheme.top)
    return Wire(tuple(values.shape), scheme, codes.numpy().astype(f"uint{scheme.bits}"))


def _bias(bias: Tensor, x: Wire, weight: Wire) -> Wire:
    if not isinstance(x.encoding, StaticEncoding) or not isinstance(weight.encoding, ChannelScales):
        return _constant(bias, None)
    # The accumulator's own scale, unless the bias would overflow 32 bits in it.
    scales = numpy.maximum(weight.encoding.scales * x.encoding.scale, bias.abs().numpy() / 2**30)
    return Wire(tuple(bias.shape), ChannelScales(32, scales), (bias.numpy() / scales).round().astype(numpy.int32))


def _widened(scheme: StaticEncoding) -> StaticEncoding:
    steps = 65535 // scheme.top
    return StaticEncoding(bits=16, scale=scheme.scale / steps, zero_point=scheme.zero_point * steps)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
