"""Where layers are computed: on a CUDA GPU if torch sees one. Weights reach it one tensor at a time."""

from copy import copy
from typing import TypeVar

import torch
from torch import Tensor

from pteline.ir.model import Model, Weights

M = TypeVar("M", bound=Model)
CPU = torch.device("cpu")


def best_device() -> torch.device:
    return _gpu() or CPU


def _gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


def on_device(model: M, device: torch.device) -> M:
    (moved := copy(model)).weights = WeightsOn(device, model.weights)
    return moved


class WeightsOn:
    def __init__(self, device: torch.device, weights: Weights) -> None:
        self._device, self._weights = device, weights

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[name].to(self._device)
