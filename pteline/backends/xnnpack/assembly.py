"""Chaining lowered pieces into a runner's methods, around ExecuTorch's fused cache and attention kernels."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.writing import metadata_of, write_program
from pteline.backends.xnnpack.aliasing import add_aliases
from pteline.backends.xnnpack.attention import attentions_of
from pteline.backends.xnnpack.chain import Chain, chain_of
from pteline.backends.xnnpack.encoder_methods import encoder_methods
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.decoder import window_mask
from pteline.model.spec import ModelSpec
from pteline.runtime.contracts import Positions
from pteline.runtime.kernels import load_kernels
from pteline.runtime.media_contracts import TEXT_DECODER, TOKEN_EMBEDDING
from pteline.store.bundle import MODEL_FILE


class _Decoder(nn.Module):
    """`lookup` takes its first input to embeddings."""

    def __init__(self, spec: ModelSpec, lookup: nn.Module, chain: Chain, context: int, form: Positions) -> None:
        super().__init__()
        self.lookup, self.chain, self.context, self.form = lookup, chain, context, form
        self.attentions = nn.ModuleList(attentions := attentions_of(spec, context))
        self.windows = list(dict.fromkeys(attention.window for attention in attentions))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        start = position[0].item()
        positions = torch.arange(x.shape[1]) + position if self.form == "start_pos" else position
        masks = {window: window and window_mask(positions, self.context, window) for window in self.windows}

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            return self.attentions[layer](*qkv, start, masks)

        return self.chain(self.lookup(x), positions, attend, lambda residual: residual[:, -1])

    def exported(self, x: Tensor, length: Dim) -> ExportedProgram:
        takes_all = self.form == "cache_position"
        inputs = (x, torch.zeros(x.shape[1] if takes_all else 1, dtype=torch.int64))
        return export(self, inputs, dynamic_shapes=({1: length}, {0: length} if takes_all else None))


def assemble(
    out: Path,
    spec: ModelSpec,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
    positions: Positions = "start_pos",
    encoder: Path | None = None,
    preprocessing: Preprocessing | None = None,
) -> None:
    load_kernels()
    lookup, chain, aliases = chain_of(spec, quantized, lowered)
    # MultimodalRunner prefills each input whole. Tracing takes a size of 1 as constant.
    length = Dim("tokens", min=1, max=max_seq_len if encoder else max(prefill_ar_len, 2))
    ids = torch.zeros(1, length.max, dtype=torch.int64)
    if spec.encoder and encoder and preprocessing:
        decoder = _Decoder(spec, nn.Identity(), chain, max_seq_len, positions)
        methods = {
            TOKEN_EMBEDDING: export(lookup, (ids,), dynamic_shapes=({1: length},)),
            TEXT_DECODER: decoder.exported(torch.zeros(1, length.max, spec.hidden_size), length),
            **encoder_methods(spec.encoder, preprocessing, encoder, max_seq_len),
        }
    else:
        methods = {"forward": _Decoder(spec, lookup, chain, max_seq_len, positions).exported(ids, length)}
    write_program(out / MODEL_FILE, methods, metadata_of(spec, tokens, max_seq_len, prefill_ar_len))
    add_aliases(out / MODEL_FILE, aliases)
