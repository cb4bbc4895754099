"""Chaining lowered pieces into one `forward` method, around ExecuTorch's fused cache and attention kernels."""

from collections.abc import Container
from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch import Tensor, nn

from pteline.backends.precompiled import precompiled
from pteline.backends.xnnpack.aliasing import write_with_aliases
from pteline.backends.xnnpack.attention import attentions_of
from pteline.backends.xnnpack.backend import Xnnpack
from pteline.backends.xnnpack.delegates import DATA_ALIGNMENT, named_bytes
from pteline.backends.xnnpack.lowering import DATA_FOLDER, PIECES_FILE, LoweredPiece, LoweredShard
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.backends.xnnpack.pieces import Piece, pieces_of
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.decoder import window_mask
from pteline.model.rope import cos_sin, frequencies
from pteline.model.spec import EMBEDDING_MIX, ModelSpec
from pteline.runtime.kernels import load_kernels
from pteline.store.bundle import MODEL_FILE


class _PieceCall(nn.Module):
    def __init__(
        self, piece: Piece, spec: ModelSpec, lowered: LoweredPiece, shard: Path, aliased: Container[str]
    ) -> None:
        super().__init__()
        self.arguments, self.results = lowered.arguments, lowered.results
        shapes = [shape for _, shape in sorted(zip(lowered.results, piece.output_shapes(spec), strict=True))]

        def make_results(x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            if piece.kind == "head":
                return (x.new_empty(shapes[0]),)
            return tuple(x.new_empty(1, x.shape[1], *shape[2:]) for shape in shapes)

        data = NamedDataStore()
        for key in (key for key in lowered.data_keys if key not in aliased):
            data.add_named_data(key, FileBackedData(str(shard / DATA_FOLDER / key)), DATA_ALIGNMENT)
        program = (shard / lowered.program_file).read_bytes()
        self.delegate = precompiled(
            Xnnpack.delegate_id, program, make_results, named_data=data.get_named_data_store_output()
        )

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        results = self.delegate(*(inputs[index] for index in self.arguments))
        return [results[index] for index in self.results]


class _Angles(nn.Module):
    """Computing the angles, not looking them up, leaves no table for a position to overrun."""

    def __init__(self, channel_frequencies: Tensor) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(channel_frequencies)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return cos_sin(self.frequencies, positions)


class _Forward(nn.Module):
    def __init__(self, parts: XnnpackParts, calls: list[_PieceCall], context: int) -> None:
        super().__init__()
        spec = parts.spec
        self.embedding = parts.embedding()
        self.has_entry = int(parts.has(EMBEDDING_MIX))
        ropes = list(dict.fromkeys(layer.rope for layer in spec.attention))
        self.ropes = nn.ModuleList(_Angles(frequencies(rope, spec.head_dim)) for rope in ropes)
        self.rope_numbers = [ropes.index(layer.rope) for layer in spec.attention]
        self.context = context
        self.calls = nn.ModuleList(calls)
        self.attentions = nn.ModuleList(attentions := attentions_of(spec, context))
        self.windows = list(dict.fromkeys(attention.window for attention in attentions))

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        start = position[0].item()
        first, *middle, last, head = self.calls[self.has_entry :]
        *attentions, final_attention = self.attentions
        positions = torch.arange(tokens.shape[1]) + position
        tables = [rope(positions) for rope in self.ropes]
        angles = [tables[number] for number in self.rope_numbers]
        masks = {window: window and window_mask(positions, self.context, window) for window in self.windows}
        x = self.embedding(tokens)
        if self.has_entry:
            (x,) = self.calls[0](x)
        q, k, v = first(x, *angles[0])
        for attention, call, following in zip(attentions, middle, angles[1:], strict=True):
            x, q, k, v = call(x, attention(q, k, v, start, masks), *following)
        (x,) = last(x, final_attention(q, k, v, start, masks))
        return head(x[:, -1])[0]


def assemble(
    out: Path,
    spec: ModelSpec,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
) -> None:
    load_kernels()
    pieces = {
        name: (piece, shard)
        for shard in lowered
        for name, piece in LoweredShard.read(shard / PIECES_FILE).pieces.items()
    }
    parts = XnnpackParts(spec, quantized)
    ordered = pieces_of(parts, range(spec.num_hidden_layers))
    aliases = _held_by(parts.embedding(), pieces[ordered[-1].name][0]) if parts.encodings.shared_table else {}
    calls = [_PieceCall(piece, spec, *pieces[piece.name], aliases) for piece in ordered]
    dimension = torch.export.Dim("tokens", min=1, max=max(prefill_ar_len, 2))  # tracing takes a size of 1 as constant
    inputs = (torch.zeros(1, dimension.max, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
    exported = torch.export.export(_Forward(parts, calls, max_seq_len), inputs, dynamic_shapes=({1: dimension}, None))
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
    edge = to_edge(exported, constant_methods=metadata, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False),
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with (out / MODEL_FILE).open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
    if aliases:
        unfinished = (out / MODEL_FILE).rename(out / "unfinished.pte")
        write_with_aliases(unfinished, out / MODEL_FILE, aliases)
        unfinished.unlink()


def _held_by(embedding: nn.Module, head: LoweredPiece) -> dict[str, bytes]:
    """The head's named data that the embedding has as constants."""
    constants = dict(map(named_bytes, embedding.state_dict().values()))
    return {key: constants[key[-64:]] for key in head.data_keys if key[-64:] in constants}
