"""One conversation with a .pte in ExecuTorch's own runtime."""

from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.runtime.kernels import load_kernels


class Session(Protocol):
    context: int
    position: int

    def feed(self, tokens: list[int]) -> Tensor:
        """Append tokens to the conversation and return the logits [vocab] after the last."""

    def reset(self) -> None: ...


class ForwardSession:
    """Drives `forward` as TextLLMRunner does: the cache is inside the file, and a prompt goes in chunks."""

    def __init__(self, program: Any) -> None:
        self._program = program  # the method's memory belongs to it
        self.chunk: int = _metadata(program, "get_max_seq_len")
        self.context: int = _metadata(program, "get_max_context_len") or self.chunk
        self.position = 0
        self._forward = program.load_method("forward")
        widest = self._forward.metadata.input_tensor_meta(0).sizes()[1]
        self.chunk = min(self.chunk, widest)

    def feed(self, tokens: list[int]) -> Tensor:
        if self.position + len(tokens) > self.context:
            raise InputError(
                f"The conversation needs {self.position + len(tokens)} tokens, but the context holds {self.context}. "
                "Shorten it, or export with a larger max_seq_len."
            )
        for start in range(0, len(tokens), self.chunk):
            chunk = tokens[start : start + self.chunk]
            (logits,) = self._forward.execute([torch.tensor([chunk]), torch.tensor([self.position])])
            self.position += len(chunk)
        return logits.flatten(0, -2)[-1]

    def reset(self) -> None:
        self.position = 0  # attention reads the cache only up to the position


def open_session(path: Path) -> Session:
    load_kernels()
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    if not {"forward", "get_max_seq_len"} <= program.method_names:
        raise InputError(f"{path} is not a language model that pteline can run. `pteline inspect` shows what it lacks.")
    return ForwardSession(program)


def _metadata(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0] if name in program.method_names else None
