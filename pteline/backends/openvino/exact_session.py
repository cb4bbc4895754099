"""The blob inside a .pte, run in float32 on a CPU where the delegate would use a 16-bit type."""

from pathlib import Path

import numpy
import torch
from torch import Tensor

from pteline.backends.openvino.genai import EXACT
from pteline.backends.openvino.library import load
from pteline.runtime.encoding import Encoder
from pteline.runtime.program import read_flatbuffer


class ExactSession:
    encoder: Encoder | None = None
    accepted = 0

    def __init__(self, path: Path, chunk: int, context: int) -> None:
        self.chunk, self.context, self.position, self.longest_stock_prompt = chunk, context, 0, context - 1
        self._blob, self._core = bytes(read_flatbuffer(path)[0].backend_delegate_data[0].data), load().Core()
        self._request = self._core.import_model(self._blob, "CPU", EXACT).create_infer_request()

    def feed(self, tokens: list[int]) -> Tensor:
        for chunk in (tokens[start : start + self.chunk] for start in range(0, len(tokens), self.chunk)):
            logits = self._request.infer([numpy.array([chunk]), numpy.array([self.position])])[0]
            self.position += len(chunk)
        return torch.from_numpy(logits[0])

    def reset(self) -> None:
        self.position = 0
