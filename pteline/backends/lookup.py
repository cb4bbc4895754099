"""Looking tokens up in a rounded table, on the CPU."""

import torch
from torch import Tensor, nn

from pteline.quant.encodings import WeightEncoding


class QuantizedEmbedding(nn.Module):
    """ExecuTorch's own kernel."""

    def __init__(self, codes: Tensor, scales: Tensor, encoding: WeightEncoding) -> None:
        super().__init__()
        self.encoding = encoding
        if encoding.bits == 4:
            nibbles = (codes + 8).to(torch.uint8)
            codes = nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(scales)

    def forward(self, tokens: Tensor) -> Tensor:
        kernels = torch.ops.quantized_decomposed
        kernel = kernels.embedding_4bit if self.encoding.bits == 4 else kernels.embedding_byte
        return kernel.dtype(self.codes, self.scales, None, *self.encoding.limits, tokens, dtype=torch.float32)


class HalfEmbedding(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table.half())

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.table).float()
