"""How calibrate and quantize compute: repeatably, and in the fastest type that is exact enough."""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from pteline.ir.devices import best_device, on_device
from pteline.ir.graph import Node
from pteline.ir.model import Model, with_rows
from pteline.ir.torch_operators import TorchOperators


def repeatable_device() -> torch.device:
    if (device := best_device()).type == "cuda":
        # Without these, two runs on a GPU give different bytes.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return device


def fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware multiplies it, which is at least twice as fast as float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    has_it = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_it else torch.float32


class FastOperators(TorchOperators):
    """Multiplies by weights in `dtype`. All else stays in float32."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.dtype, self._narrowed = dtype, dict[str, Tensor]()

    def forget(self) -> None:
        super().forget()
        self._narrowed.clear()

    def linear(self, node: Node, x: Tensor) -> Tensor:
        weight, bias = self.read(node.part_name)
        if node.part_name not in self._narrowed:
            self._narrowed[node.part_name] = weight.to(self.dtype)
        y = functional.linear(x.to(self.dtype), self._narrowed[node.part_name]).float()
        return y if bias is None else y + bias


def tensors_on(device: torch.device, folder: Path | None, file: str) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in load_file(folder / file).items()} if folder else {}


def calibration_model(model: Model, device: torch.device, rows: Tensor | None) -> Model:
    """`rows` are what negative tokens stand for."""
    return on_device(Model(model.graph, with_rows(model.weights, rows)), device)
