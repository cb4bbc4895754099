"""The decoder's parts, spelled so that XNNPACK's partitioner takes all of them with a dynamic token count."""

import math

import torch
import torchao.quantization.quant_primitives as affine
from torch import Tensor, nn
from torch.nn import functional

from pteline.backends.lookup import QuantizedEmbedding
from pteline.model.encoder_spec import Activation
from pteline.model.rope import QuarterTurn
from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, HEAD, HEAD_COMMON, feeds_linears
from pteline.quant.encodings import WeightEncoding
from pteline.quant.simulation import QuantizedParts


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


class ProductRmsNorm(nn.Module):
    """XNNPACK has no mean over the last axis, so a product with a constant row takes it."""

    def __init__(self, weight: Tensor, eps: float, is_folded: bool) -> None:
        super().__init__()
        self.weight = None if is_folded else nn.Buffer(weight)
        self.average = nn.Buffer(torch.full((1, len(weight)), 1 / len(weight)))
        self.eps = nn.Buffer(torch.tensor([eps]))

    def forward(self, x: Tensor) -> Tensor:
        normed = x * torch.rsqrt(functional.linear(x * x, self.average, self.eps))
        return normed if self.weight is None else self.weight * normed


class ProductQuarterTurn(nn.Module):
    """XNNPACK cannot slice a tensor of dynamic size, so a signed permutation matrix swaps the halves."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.matrix = nn.Buffer(QuarterTurn()(torch.eye(head_dim)).T.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.matrix)


class SigmoidGelu(nn.Module):
    """The tanh form of GELU, spelled out because XNNPACK's own operator computes the other form."""

    def __init__(self) -> None:
        super().__init__()
        slope = 2 * math.sqrt(2 / math.pi)
        self.linear, self.cubic = nn.Buffer(torch.tensor([slope])), nn.Buffer(torch.tensor([0.044715 * slope]))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x * (x * x * self.cubic + self.linear))


class TwiceRoundedEmbedding(nn.Module):
    def __init__(self, table: QuantizedEmbedding, common: QuantizedEmbedding) -> None:
        super().__init__()
        self.table, self.common = table, common

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table(tokens) + self.common(tokens.clamp(max=len(self.common.codes) - 1))


class XnnpackParts(QuantizedParts):
    """The lookup and XNNPACK read a byte's halves in opposite orders. The bytes of a shared 4-bit table thus give the
    lookup each pair of columns swapped, and the matrix after it takes them so."""

    @property
    def _swaps_pairs(self) -> bool:
        return self.encodings.shared_table and HEAD_COMMON in self.encodings.weights

    def embedding(self) -> nn.Module:
        """The lookup alone."""
        encoding = self.encodings.weights.get(EMBEDDING)
        if encoding is None:
            return super().embedding()
        if not self._swaps_pairs:
            return QuantizedEmbedding(*self.codes_and_scales(EMBEDDING), encoding)
        table, common = (QuantizedEmbedding(*self._swapped(name), encoding) for name in (HEAD, HEAD_COMMON))
        return TwiceRoundedEmbedding(table, common)

    def _swapped(self, name: str) -> tuple[Tensor, Tensor]:
        codes, scales = self.codes_and_scales(name)
        return codes.view(len(codes), -1, 2).flip(2).flatten(1), scales

    def linear(self, name: str) -> nn.Module:
        encoding = self.encodings.weights.get(name)
        if encoding is None:
            return super().linear(name)
        read = self._swapped if name == EMBEDDING_MIX and self._swaps_pairs else self.codes_and_scales
        return DynamicLinear(*read(name), self.bias(name), encoding)

    def norm(self, name: str) -> nn.Module:
        is_folded = self.encodings.rotated and feeds_linears(name)
        return ProductRmsNorm(self.weight(name), self.spec.rms_norm_eps, is_folded)

    def activation(self, kind: Activation) -> nn.Module:
        return SigmoidGelu() if kind == "gelu_tanh" else super().activation(kind)

    def rotate_half(self) -> nn.Module:
        return ProductQuarterTurn(self.spec.head_dim)
