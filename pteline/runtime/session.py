"""One conversation with a .pte in ExecuTorch's own runtime."""

from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.runtime.contracts import DECODE_METHOD, PREFILL_METHOD, check_room
from pteline.runtime.hybrid import HybridSession, Method, StaticModel
from pteline.runtime.kernels import load_kernels
from pteline.runtime.kv_updaters import UPDATERS

_DTYPES = {0: "uint8", 3: "int32", 4: "int64", 6: "float32", 27: "uint16"}  # by ExecuTorch's ScalarType


class Session(Protocol):
    context: int
    position: int

    @property
    def longest_stock_prompt(self) -> int: ...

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

    @property
    def longest_stock_prompt(self) -> int:
        return self.context - 1

    def feed(self, tokens: list[int]) -> Tensor:
        check_room(self.position + len(tokens), self.context)
        for start in range(0, len(tokens), self.chunk):
            chunk = tokens[start : start + self.chunk]
            (logits,) = self._forward.execute([torch.tensor([chunk]), torch.tensor([self.position])])
            self.position += len(chunk)
        return logits.flatten(0, -2)[-1]

    def reset(self) -> None:
        self.position = 0  # attention reads the cache only up to the position


def open_session(path: Path, kv_updater: str | None = None, use_prefill: bool = True) -> Session:
    """The two options are for files with static graphs."""
    program = load_program(path)
    if DECODE_METHOD in program.method_names:
        return HybridSession(static_model(program), UPDATERS[kv_updater or "smart_mask"], use_prefill)
    if not {"forward", "get_max_seq_len"} <= program.method_names:
        raise InputError(f"{path} is not a language model that pteline can run. `pteline inspect` shows what it lacks.")
    return ForwardSession(program)


def has_static_graphs(path: Path) -> bool:
    return DECODE_METHOD in load_program(path).method_names


def load_program(path: Path) -> Any:
    load_kernels()
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path)


def static_model(program: Any) -> StaticModel:
    """Sizes and types come from the signatures, as in the stock runner."""

    def method(name: str) -> Method:
        program.load_method(name)  # now, so that it counts as load time; the program keeps it, and owns its memory
        return lambda inputs: program.load_method(name).execute(inputs)

    decode, has_prefill = program.metadata(DECODE_METHOD), PREFILL_METHOD in program.method_names
    tokens, mask, keys = decode.input_tensor_meta(0), decode.input_tensor_meta(1), decode.output_tensor_meta(1)
    return StaticModel(
        decode=method(DECODE_METHOD),
        prefill=method(PREFILL_METHOD) if has_prefill else None,
        prefill_length=program.metadata(PREFILL_METHOD).input_tensor_meta(0).sizes()[1] if has_prefill else 1,
        context=mask.sizes()[3],
        layers=_metadata(program, "get_n_layers"),
        heads=keys.sizes()[1],
        head_dim=keys.sizes()[2],
        token_dtype=_DTYPES[tokens.dtype()],
        mask_dtype=_DTYPES[mask.dtype()],
        cache_dtype=_DTYPES[keys.dtype()],
        logits_scale=_metadata(program, "get_logits_scale") or 1.0,
        logits_zero_point=_metadata(program, "get_logits_zero_point") or 0,
        takes_window_mask=decode.input_tensor_meta(2).sizes() == mask.sizes(),
        window=_metadata(program, "get_sliding_window"),
    )


def _metadata(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0] if name in program.method_names else None
