"""The operators, spelled so that XNNPACK's partitioner takes all of them with a dynamic token count."""

import math
from functools import reduce

import torch
import torchao.quantization.quant_primitives as affine
from torch import Tensor, nn
from torch.nn import functional

from pteline.backends.modules import Applied, Modules
from pteline.ir.graph import Node
from pteline.ir.rope import rotate_half
from pteline.model.spec import EMBEDDING
from pteline.quant.encodings import WeightEncoding
from pteline.quant.forms import EMBEDDING_MIX, HEAD_COMMON

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


class DynamicLinear(nn.Module):
    """The quantize-dequantize pattern that the partitioner turns into one integer matrix product."""

    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None, encoding: WeightEncoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(scales.float())
        self.zeros = nn.Buffer(torch.zeros_like(scales, dtype=torch.int8))
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        token = (1,) * (x.dim() - 1) + (x.shape[-1],)
        scale, zero = affine.choose_qparams_affine(
            x, affine.MappingType.ASYMMETRIC, token, torch.int8, -128, 127, zero_point_dtype=torch.int8
        )
        x = affine.quantize_affine(x, token, scale, zero, torch.int8, -128, 127)
        x = affine.dequantize_affine(x, token, scale, zero, torch.int8, -128, 127)
        group = (1, self.encoding.group_size or self.codes.shape[1])
        weight = affine.dequantize_affine(self.codes, group, self.scales, self.zeros, torch.int8, *self.encoding.limits)
        return functional.linear(x, weight, self.bias)


class XnnpackModules(Modules):
    """The partitioner takes a constant only as a tensor."""

    def codes_and_scales(self, node: Node) -> tuple[Tensor, Tensor]:
        """The lookup and XNNPACK read a byte's halves in opposite orders.

        The bytes of a shared 4-bit table thus give the lookup each pair of columns swapped, and the matrix after it
        takes them so.
        """
        (codes, scales), encodings = super().codes_and_scales(node), self.model.encodings
        is_swapped = encodings.shared_table and HEAD_COMMON in encodings.weights
        if is_swapped and (
            node.part_name in (EMBEDDING, EMBEDDING_MIX) or (node.op, node.part_name) == ("embedding", HEAD_COMMON)
        ):
            codes = codes.view(len(codes), -1, 2).flip(2).flatten(1)
        return codes, scales

    def linear(self, node: Node) -> nn.Module:
        if not (encoding := self.model.encodings.weights.get(node.part_name)):
            return super().linear(node)
        return DynamicLinear(*self.codes_and_scales(node), self.model.bias(node.part_name), encoding)

    def mean(self, node: Node) -> nn.Module:
        """XNNPACK has no mean over the last axis, so a product with a constant row takes it."""
        return Applied(functional.linear, _average(self.model.graph.by_name[node.inputs[0]]))

    def rms_norm(self, node: Node) -> nn.Module:
        weight = self.model.weight(node.part_name) if node.part else None
        return Applied(_rms_norm, _average(node), *_numbers(node.settings["eps"]), weight)

    def layer_norm(self, node: Node) -> nn.Module:
        def layer_norm(x: Tensor, average: Tensor, eps: Tensor) -> Tensor:
            return _rms_norm(x - functional.linear(x, average), average, eps)

        return Applied(layer_norm, _average(node), *_numbers(node.settings["eps"]))

    def rope(self, node: Node) -> nn.Module:
        """XNNPACK cannot slice a tensor of dynamic size, so a signed permutation matrix swaps the halves."""
        matrix = rotate_half(torch.eye(node.shape[-1])).T.contiguous()
        return Applied(lambda x, cos, sin, matrix: x * cos + functional.linear(x, matrix) * sin, matrix)

    def pow(self, node: Node) -> nn.Module:
        return Applied(lambda x: reduce(torch.mul, [x] * int(node.settings["exponent"])))

    def softcap(self, node: Node) -> nn.Module:
        return soft_cap(node.settings["cap"])

    def gelu_tanh(self, node: Node) -> nn.Module:
        """XNNPACK's own operator computes the other form."""
        slopes = _numbers(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)
        return Applied(lambda x, linear, cubic: x * torch.sigmoid(x * (x * x * cubic + linear)), *slopes)

    def quick_gelu(self, node: Node) -> nn.Module:
        return Applied(lambda x, slope: x * torch.sigmoid(x * slope), *_numbers(1.702))


def soft_cap(cap: float, scale: float = 1.0) -> nn.Module:
    return Applied(lambda x, inverse, cap: torch.tanh(x * inverse) * cap, *_numbers(scale / cap, cap))


def _rms_norm(x: Tensor, average: Tensor, eps: Tensor, weight: Tensor | None = None) -> Tensor:
    normed = x * torch.rsqrt(functional.linear(x * x, average, eps))
    return normed if weight is None else weight * normed


def _average(node: Node) -> Tensor:
    width = node.shape[-1]
    return (torch.arange(width) >= node.settings.get("skips_first", 0))[None] / width


def _numbers(*values: float) -> list[Tensor]:
    return [torch.tensor([value]) for value in values]
