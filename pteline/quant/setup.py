"""What a method that prepares weights for rounding may read."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pteline.quant.effort import Methods
from pteline.quant.encodings import Encodings


@dataclass(frozen=True)
class Setup:
    encodings: Encodings
    methods: Methods
    statistics: dict[str, Tensor] = field(default_factory=dict)
    fisher: dict[str, Tensor] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32  # of the products that calibration takes
