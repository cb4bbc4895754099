"""Chaining lowered pieces into a runner's methods."""

from pathlib import Path

import torch
from torch.export import export

from pteline.backends.fixed_cache import CachedDecoder, token_count
from pteline.backends.modules import OneInput
from pteline.backends.writing import metadata_of, write_program
from pteline.backends.xnnpack.attention import rewrite_attention
from pteline.backends.xnnpack.calls import Calls
from pteline.backends.xnnpack.media_methods import media_methods
from pteline.backends.xnnpack.paged_methods import paged_methods
from pteline.backends.xnnpack.rewriting import add_aliases, rewritten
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
    decoders = dict[str, CachedDecoder]()
    if pool:
        methods = paged_methods(calls.module(graph.result), pool, max_seq_len, prefill_ar_len)
    elif preprocessing and encoder and lowered_encoder:
        (merge,), length = graph.with_op("media"), token_count(max_seq_len)  # MultimodalRunner prefills inputs whole
        ids, body = torch.zeros(1, length.max, dtype=torch.int64), calls.module(graph.result, merge.name)
        decoders[TEXT_DECODER] = CachedDecoder(body, max_seq_len, max_seq_len, positions)
        methods = {
            TOKEN_EMBEDDING: export(OneInput(calls.module(merge.inputs[0])), (ids,), dynamic_shapes=({1: length},)),
            **media_methods(Calls(encoder, [lowered_encoder]), preprocessing, max_seq_len),
        }
    else:
        methods = {}
        decoders["forward"] = CachedDecoder(calls.module(graph.result), max_seq_len, prefill_ar_len, positions)
    methods |= {name: decoder.exported() for name, decoder in decoders.items()}
    metadata = metadata_of(graph, tokens, max_seq_len, prefill_ar_len) | (pool.as_metadata() if pool else {})
    write_program(out / MODEL_FILE, methods, metadata)
    with rewritten(out / MODEL_FILE) as (program, read):
        add_aliases(program, read, calls.aliases)
        for name, decoder in decoders.items():
            rewrite_attention(program, name, list(decoder.layers.values()))
