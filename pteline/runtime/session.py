"""One conversation with a .pte in ExecuTorch's own runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from pteline.checkpoint.medium import Medium
from pteline.errors import InputError
from pteline.ir.torch_operators import with_media
from pteline.runtime.contracts import (
    DECODE_METHOD,
    HISTORY_METADATA,
    PAGED_METHOD,
    PREFILL_METHOD,
    check_room,
    lookahead_in,
    positions_for,
)
from pteline.runtime.encoding import DTYPES, Encoder
from pteline.runtime.hybrid import HybridSession, Method, StaticModel
from pteline.runtime.kernels import load_kernels
from pteline.runtime.kv_updaters import UPDATERS
from pteline.runtime.media_contracts import (
    ENCODER_METHODS,
    STATIC_EMBEDDINGS,
    STATIC_ENCODER,
    TEXT_DECODER,
    TOKEN_EMBEDDING,
)
from pteline.runtime.paged import PagedModel

Lookup = Callable[[Tensor], Tensor]  # from tokens to embeddings


class Session(Protocol):
    context: int
    encoder: Encoder | None
    accepted: int  # how many tokens have needed no call, since an earlier one had guessed them

    @property
    def position(self) -> int: ...

    @property
    def longest_stock_prompt(self) -> int: ...

    def feed(self, tokens: list[int]) -> Tensor:
        """Append tokens to the conversation and return the logits [vocab] after the last.

        Negative ones stand for the rows that the encoder gave last.
        """

    def reset(self) -> None: ...


class CachedSession:
    """Drives a method that keeps its own cache, as TextLLMRunner and MultimodalRunner do. A prompt goes in chunks."""

    accepted = 0

    def __init__(self, program: Any, method: str, lookup: Lookup | None = None, encoder: Encoder | None = None) -> None:
        self._program = program  # the method's memory belongs to it
        self._method, self._lookup, self.encoder = program.load_method(method), lookup, encoder
        self.chunk: int = _metadata(program, "get_max_seq_len")
        self.context: int = _metadata(program, "get_max_context_len") or self.chunk
        self.position = 0
        self._declared = self._method.metadata.input_tensor_meta(1).sizes()
        self.chunk = min(self.chunk, self._method.metadata.input_tensor_meta(0).sizes()[1])

    @property
    def longest_stock_prompt(self) -> int:
        return self.context - 1

    def feed(self, tokens: list[int]) -> Tensor:
        check_room(self.position + len(tokens), self.context)
        for chunk in torch.tensor([tokens]).split(self.chunk, 1):
            positions = torch.tensor(positions_for(self._declared, self.position, chunk.shape[1]))
            (logits,) = self._method.execute([self._lookup(chunk) if self._lookup else chunk, positions])
            self.position += chunk.shape[1]
        return logits.flatten(0, -2)[-1]

    def reset(self) -> None:
        self.position = 0  # attention reads the cache only up to the position


def open_session(
    path: Path, kv_updater: str | None = None, model_mode: str | None = None, medium: Medium | None = None
) -> Session:
    """The first two options are for files with static graphs. `medium` picks among a file's encoders."""
    program = load_program(path)
    if PAGED_METHOD in program.method_names:
        return PagedModel(program)
    if DECODE_METHOD in program.method_names:
        return HybridSession(static_model(program), UPDATERS[kv_updater or "smart_mask"], model_mode)
    if {TEXT_DECODER, TOKEN_EMBEDDING, "get_max_seq_len"} <= program.method_names:
        names = [
            name for kind, name in ENCODER_METHODS.items() if name in program.method_names and medium in (None, kind)
        ]
        # The methods of one program share their memory, so another's file could overwrite its own cache.
        stateless = load_program(path)
        encoder = Encoder(stateless, names[0]) if names else None
        return CachedSession(program, TEXT_DECODER, _lookup(stateless, TOKEN_EMBEDDING, encoder), encoder)
    if not {"forward", "get_max_seq_len"} <= program.method_names:
        raise InputError(f"{path} is not a language model that pteline can run. `pteline inspect` shows what it lacks.")
    return CachedSession(program, "forward")


def _lookup(program: Any, method: str, encoder: Encoder | None) -> Lookup:
    def of_text(tokens: Tensor) -> Tensor:
        return program.load_method(method).execute([tokens])[0]

    program.load_method(method)
    return lambda tokens: with_media(of_text(tokens.clamp(min=0)), tokens, encoder.rows if encoder else None)


def has_static_graphs(path: Path) -> bool:
    return DECODE_METHOD in load_program(path).method_names


def load_program(path: Path) -> Any:
    load_kernels()
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path)


def static_model(program: Any) -> StaticModel:
    """Sizes and types come from the signatures, as in the stock runner."""
    takes_embeddings = STATIC_EMBEDDINGS[DECODE_METHOD] in program.method_names
    encoder = Encoder(program, STATIC_ENCODER) if takes_embeddings else None

    def method(name: str) -> Method:
        program.load_method(name)  # now, so that it counts as load time; the program keeps it, and owns its memory
        lookup = _lookup(program, STATIC_EMBEDDINGS[name], encoder) if encoder else lambda tokens: tokens
        return lambda inputs: program.load_method(name).execute([lookup(inputs[0]), *inputs[1:]])

    decode, has_prefill = program.metadata(DECODE_METHOD), PREFILL_METHOD in program.method_names
    tokens, mask, keys = decode.input_tensor_meta(0), decode.input_tensor_meta(1), decode.output_tensor_meta(1)
    return StaticModel(
        decode=method(DECODE_METHOD),
        prefill=method(PREFILL_METHOD) if has_prefill else None,
        prefill_length=program.metadata(PREFILL_METHOD).input_tensor_meta(0).sizes()[1] if has_prefill else 1,
        context=mask.sizes()[3],
        heads=keys.sizes()[1],
        head_dims=[decode.output_tensor_meta(1 + layer).sizes()[2] for layer in range(decode.num_outputs() // 2)],
        token_dtype="int64" if encoder else DTYPES[tokens.dtype()],
        mask_dtype=DTYPES[mask.dtype()],
        cache_dtype=DTYPES[keys.dtype()],
        logits_scale=_metadata(program, "get_logits_scale") or 1.0,
        logits_zero_point=_metadata(program, "get_logits_zero_point") or 0,
        takes_window_mask=decode.input_tensor_meta(2).sizes() == mask.sizes(),
        window=_metadata(program, "get_sliding_window"),
        has_history=bool(_metadata(program, HISTORY_METADATA)),
        encoder=encoder,
        decode_length=tokens.sizes()[1],
        lookahead=lookahead_in(lambda name: _metadata(program, name)),
    )


def _metadata(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0] if name in program.method_names else None
