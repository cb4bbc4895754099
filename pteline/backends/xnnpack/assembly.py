"""Chaining lowered pieces into a runner's methods, around ExecuTorch's fused cache and attention kernels."""

from collections.abc import Container
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, export

from pteline.backends.xnnpack.aliasing import write_with_aliases
from pteline.backends.xnnpack.attention import attentions_of
from pteline.backends.xnnpack.calls import PieceCall
from pteline.backends.xnnpack.delegates import named_bytes
from pteline.backends.xnnpack.encoder_methods import encoder_methods
from pteline.backends.xnnpack.lowering import PIECES_FILE, LoweredPiece, LoweredShard
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.backends.xnnpack.pieces import Piece, pieces_of
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.decoder import window_mask
from pteline.model.rope import cos_sin, frequencies
from pteline.model.spec import EMBEDDING_MIX, ModelSpec
from pteline.runtime.contracts import Positions
from pteline.runtime.kernels import load_kernels
from pteline.runtime.media_contracts import TEXT_DECODER, TOKEN_EMBEDDING
from pteline.store.bundle import MODEL_FILE


class _Angles(nn.Module):
    """Computing the angles, not looking them up, leaves no table for a position to overrun."""

    def __init__(self, channel_frequencies: Tensor) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(channel_frequencies)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return cos_sin(self.frequencies, positions)


class _Decoder(nn.Module):
    """`lookup` takes its first input to embeddings."""

    def __init__(
        self, spec: ModelSpec, lookup: nn.Module, calls: list[PieceCall], context: int, form: Positions
    ) -> None:
        super().__init__()
        self.lookup, self.context, self.form = lookup, context, form
        ropes = list(dict.fromkeys(layer.rope for layer in spec.attention))
        self.ropes = nn.ModuleList(_Angles(frequencies(rope, spec.head_dim)) for rope in ropes)
        self.rope_numbers = [ropes.index(layer.rope) for layer in spec.attention]
        self.calls = nn.ModuleList(calls)
        self.attentions = nn.ModuleList(attentions := attentions_of(spec, context))
        self.windows = list(dict.fromkeys(attention.window for attention in attentions))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        start = position[0].item()
        first, *middle, last, head = self.calls
        *attentions, final_attention = self.attentions
        positions = torch.arange(x.shape[1]) + position if self.form == "start_pos" else position
        tables = [rope(positions) for rope in self.ropes]
        angles = [tables[number] for number in self.rope_numbers]
        masks = {window: window and window_mask(positions, self.context, window) for window in self.windows}
        x = self.lookup(x)
        q, k, v = first(x, *angles[0])
        for attention, call, following in zip(attentions, middle, angles[1:], strict=True):
            x, q, k, v = call(x, attention(q, k, v, start, masks), *following)
        return head(last(x, final_attention(q, k, v, start, masks))[:, -1])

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
    pieces = {
        name: (piece, shard)
        for shard in lowered
        for name, piece in LoweredShard.read(shard / PIECES_FILE).pieces.items()
    }
    parts = XnnpackParts(spec, quantized)
    ordered, table = pieces_of(parts, range(spec.num_hidden_layers)), parts.embedding()
    aliases = _held_by(table, pieces[ordered[-1].name][0]) if parts.encodings.shared_table else {}
    calls = [_call_of(piece, spec, *pieces[piece.name], aliases) for piece in ordered]
    lookup = nn.Sequential(table, *([calls.pop(0)] if parts.has(EMBEDDING_MIX) else []))
    # MultimodalRunner prefills each input whole. Tracing takes a size of 1 as constant.
    length = Dim("tokens", min=1, max=max_seq_len if encoder else max(prefill_ar_len, 2))
    ids = torch.zeros(1, length.max, dtype=torch.int64)
    if spec.encoder and encoder and preprocessing:
        decoder = _Decoder(spec, nn.Identity(), calls, max_seq_len, positions)
        methods = {
            TOKEN_EMBEDDING: export(lookup, (ids,), dynamic_shapes=({1: length},)),
            TEXT_DECODER: decoder.exported(torch.zeros(1, length.max, spec.hidden_size), length),
            **encoder_methods(spec.encoder, preprocessing, encoder, max_seq_len),
        }
    else:
        methods = {"forward": _Decoder(spec, lookup, calls, max_seq_len, positions).exported(ids, length)}
    metadata = {
        "get_max_seq_len": prefill_ar_len,
        "get_max_context_len": max_seq_len,
        "get_n_layers": spec.num_hidden_layers,
        "get_vocab_size": spec.vocab_size,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        **tokens.as_metadata(),
    }
    edge = to_edge(methods, constant_methods=metadata, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    config = ExecutorchBackendConfig(
        # Python's Program lets methods share an arena, so with several of them the cache gets one of its own.
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False, share_mutable_buffers=len(methods) > 1),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with (out / MODEL_FILE).open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
    if aliases:
        unfinished = (out / MODEL_FILE).rename(out / "unfinished.pte")
        write_with_aliases(unfinished, out / MODEL_FILE, aliases)
        unfinished.unlink()


def _call_of(piece: Piece, spec: ModelSpec, lowered: LoweredPiece, shard: Path, aliased: Container[str]) -> PieceCall:
    def shapes(x: Tensor) -> list[tuple[int, ...]]:
        return [s if piece.kind == "head" else (1, x.shape[1], *s[2:]) for s in piece.output_shapes(spec)]

    return PieceCall(lowered, shard, shapes, aliased)


def _held_by(embedding: nn.Module, head: LoweredPiece) -> dict[str, bytes]:
    """The head's named data that the embedding has as constants."""
    constants = dict(map(named_bytes, embedding.state_dict().values()))
    return {key: constants[key[-64:]] for key in head.data_keys if key[-64:] in constants}
