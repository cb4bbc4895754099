"""Where calibrate and quantize compute: on a CUDA GPU if torch sees one. Weights reach it one tensor at a time."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from pteline.errors import PtelineError
from pteline.ir.model import Model, Weights, with_rows


@contextlib.contextmanager
def best_device() -> Iterator[torch.device]:
    if not torch.cuda.is_available():
        yield torch.device("cpu")
        return
    # Without these, two runs on a GPU give different bytes.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield torch.device("cuda")
    except torch.OutOfMemoryError:
        raise PtelineError(
            "The GPU ran out of memory. Lower calibration.tokens, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        ) from None


def on_device(model: Model, device: torch.device, rows: Tensor | None) -> Model:
    """`rows` are what negative tokens stand for."""
    return Model(model.graph, _WeightsOn(device, with_rows(model.weights, rows)))


class _WeightsOn:
    def __init__(self, device: torch.device, weights: Weights) -> None:
        self._device, self._weights = device, weights

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[name].to(self._device)
