"""Chaining lowered pieces into a runner's methods."""

from pathlib import Path

import torch
from torch.export import export

from pteline.backends.fixed_cache import CachedDecoder, token_count
from pteline.backends.modules import OneInput
from pteline.backends.writing import metadata_of, write_program
from pteline.backends.xnnpack.aliasing import add_aliases
from pteline.backends.xnnpack.calls import Calls
from pteline.backends.xnnpack.capped_attention import attention_for
from pteline.backends.xnnpack.media_methods import media_methods
from pteline.backends.xnnpack.paged_methods import paged_methods
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.encoders.preprocessing import Preprocessing
from pteline.runtime.contracts import PoolShape, Positions
from pteline.runtime.kernels import load_kernels
from pteline.runtime.media_contracts import TEXT_DECODER, TOKEN_EMBEDDING
from pteline.store.bundle import MODEL_FILE


def assemble(
    out: Path,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
    positions: Positions = "start_pos",
    pool: PoolShape | None = None,
    preprocessing: Preprocessing | None = None,
    encoder: Path | None = None,
    lowered_encoder: Path | None = None,
) -> None:
    load_kernels()
    graph = (calls := Calls(quantized, lowered)).model.graph
    if pool:
        methods = paged_methods(calls.module(graph.result), pool, max_seq_len, prefill_ar_len)
    elif preprocessing and encoder and lowered_encoder:
        (merge,), length = (
            graph.with_op("media"),
            token_count(max_seq_len),
        )  # MultimodalRunner prefills each input whole
        ids, body = torch.zeros(1, length.max, dtype=torch.int64), calls.module(graph.result, merge.name)
        methods = {
            TOKEN_EMBEDDING: export(OneInput(calls.module(merge.inputs[0])), (ids,), dynamic_shapes=({1: length},)),
            TEXT_DECODER: CachedDecoder(body, max_seq_len, positions, attention_for).exported(length),
            **media_methods(Calls(encoder, [lowered_encoder]), preprocessing, max_seq_len),
        }
    else:
        decoder = CachedDecoder(calls.module(graph.result), max_seq_len, positions, attention_for)
        methods = {"forward": decoder.exported(token_count(prefill_ar_len))}
    metadata = metadata_of(graph, tokens, max_seq_len, prefill_ar_len) | (pool.as_metadata() if pool else {})
    write_program(out / MODEL_FILE, methods, metadata)
    add_aliases(out / MODEL_FILE, calls.aliases)
