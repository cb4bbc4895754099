"""Chaining the shards' binaries into the methods that the stock runners call. Nothing runs between two shards."""

from pathlib import Path

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor, nn

from pteline.backends.modules import Modules
from pteline.backends.precompiled import BytesOnDisk, CopyingWriter, precompiled
from pteline.backends.qnn.caches import cache_sizes
from pteline.backends.qnn.compiler import Binary, Port, Ports, compile_options
from pteline.backends.qnn.lowering import BINARY_FILE, CONTENTS_FILE, EMBEDDINGS, NEW, OPTIONS_FILE, CompiledShard
from pteline.backends.qnn.ops import MASK, cache_names
from pteline.backends.qnn.options import DELEGATE_ID, OPTIONS_KEY, WINDOW_MASK_RUNNERS
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.ir.graph import POSITIONS, TOKENS, Graph
from pteline.ir.lookahead import Lookahead
from pteline.model.spec import LOGITS, ModelSpec
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.contracts import CACHES_METADATA, HISTORY_METADATA, LOOKAHEAD_METADATA
from pteline.runtime.kernels import load_kernels
from pteline.runtime.media_contracts import STATIC_EMBEDDINGS, STATIC_ENCODER
from pteline.store.bundle import MODEL_FILE

_WINDOW_MASK = "window_mask"
_BINARY_ALIGNMENT = 256  # the NPU maps a binary where it lies


class _Method(nn.Module):
    def __init__(
        self,
        name: str,
        graph: Graph,
        shards: list[CompiledShard],
        binaries: list[bytes],
        options: bytes,
        has_window_mask: bool,
    ) -> None:
        super().__init__()
        self.wiring = [(shard.inputs[name], shard.outputs[name]) for shard in shards]
        self.ports = {
            tensor: port
            for shard in shards
            for tensor, port in zip(shard.inputs[name], shard.binary.graphs[name].inputs, strict=True)
        }
        caches = list(map(cache_names, cache_sizes(graph)))
        caches_in_order = [*(cache.keys for cache in caches), *(cache.values for cache in caches)]
        if has_window_mask:
            # Taken and not read: the runner's window mask cuts only the past, and the graphs work out their own.
            self.ports[_WINDOW_MASK] = self.ports[MASK]
        in_order = (TOKENS, EMBEDDINGS, MASK, _WINDOW_MASK, POSITIONS, *caches_in_order)
        self.input_names = [tensor for tensor in in_order if tensor in self.ports]
        self.output_names = [LOGITS, *caches_in_order]
        self.delegates = nn.ModuleList(
            _delegate(binary, shard.binary.graphs[name], options)
            for shard, binary in zip(shards, binaries, strict=True)
        )

    def exported(self) -> torch.export.ExportedProgram:
        return torch.export.export(self, tuple(_empty(self.ports[name]) for name in self.input_names))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # As an argument, a cache's name stands for the past. As a result, it stands for the new entries.
        given, made = dict(zip(self.input_names, inputs, strict=True)), dict[str, Tensor]()
        for delegate, (arguments, results) in zip(self.delegates, self.wiring, strict=True):
            tensors = (given[name] if name in given else made[name.removesuffix(NEW)] for name in arguments)
            made |= zip(results, delegate(*tensors), strict=True)
        return tuple(made[name] for name in self.output_names)


class _DelegatedEncoder(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.ports = CompiledShard.read(folder / CONTENTS_FILE).binary.graphs[STATIC_ENCODER]
        self.delegate = _delegate(BytesOnDisk(folder / BINARY_FILE), self.ports, (folder / OPTIONS_FILE).read_bytes())

    def exported(self) -> torch.export.ExportedProgram:
        return torch.export.export(self, tuple(map(_empty, self.ports.inputs)))

    def forward(self, tile: Tensor) -> Tensor:
        return self.delegate(tile)[0]


def assemble(
    out: Path,
    spec: ModelSpec,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    soc: str,
    max_seq_len: int,
    weight_sharing: bool,
    lookahead: Lookahead | None = None,
    encoder: Path | None = None,
    lowered_encoder: Path | None = None,
) -> None:
    model = QuantizedModel(quantized)
    graph, encodings, masks = model.graph, model.encodings, spec.model_type in WINDOW_MASK_RUNNERS
    shards = [CompiledShard.read(folder / CONTENTS_FILE) for folder in lowered]
    binaries: list[bytes] = [BytesOnDisk(folder / BINARY_FILE) for folder in lowered]
    spill_fill = max(shard.binary.spill_fill_bytes for shard in shards) if len(shards) > 1 else 0
    options = compile_options(soc, encodings.arithmetic == "float16", weight_sharing, spill_fill)
    methods = {name: _Method(name, graph, shards, binaries, options, masks).exported() for name in shards[0].inputs}
    if lowered_encoder:
        methods |= _lookups(model, shards[0].binary) | {STATIC_ENCODER: _DelegatedEncoder(lowered_encoder).exported()}
    logits = encodings.ranges.get(LOGITS)
    metadata = {
        "get_n_layers": spec.num_hidden_layers,
        "get_vocab_size": spec.vocab_size,
        "get_max_seq_len": max_seq_len,
        "get_max_context_len": max_seq_len,
        "get_logits_scale": logits.scale if logits else 1.0,
        "get_logits_zero_point": logits.zero_point if logits else 0,
        "get_kv_io_bit_width": encodings.ranges[cache_names(graph.with_op("attention")[0].scope).keys].bits
        if logits
        else 32,
        **tokens.as_metadata(),
        **{LOOKAHEAD_METADATA[key]: value for key, value in lookahead or ()},
    }
    if len(cache_sizes(graph)) < spec.num_hidden_layers:
        metadata[CACHES_METADATA] = len(cache_sizes(graph))
    if graph.has_state:
        metadata[HISTORY_METADATA] = True
    if window := spec.smallest_window(max_seq_len):
        metadata["get_sliding_window"] = window
    edge = to_edge(methods, constant_methods=metadata, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    config = ExecutorchBackendConfig(
        memory_planning_pass={
            # The runner owns every input and output, but for the encoder's result.
            name: MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=name == STATIC_ENCODER)
            for name in methods
        },
        segment_alignment=_BINARY_ALIGNMENT,
    )
    with (out / MODEL_FILE).open("wb") as file:
        edge.to_executorch(config).write_to_file(CopyingWriter(file))
    FileTraffic.of([shard.traffic for shard in shards]).write(out / TRAFFIC_FILE)


def _lookups(model: QuantizedModel, first_shard: Binary) -> dict[str, torch.export.ExportedProgram]:
    """They run on the CPU, where the runner merges their results with the encoder's. The file holds the table once."""
    load_kernels()
    table = Modules(model).embedding(*model.graph.with_op("embedding"))
    return {
        STATIC_EMBEDDINGS[name]: torch.export.export(
            table, (torch.zeros(ports.inputs[0].shape[:2], dtype=torch.int64),)
        )
        for name, ports in first_shard.graphs.items()
    }


def _delegate(binary: bytes, ports: Ports, options: bytes) -> nn.Module:
    return precompiled(
        DELEGATE_ID, binary, lambda *_: tuple(map(_empty, ports.outputs)), [CompileSpec(OPTIONS_KEY, options)]
    )


def _empty(port: Port) -> Tensor:
    return torch.empty(port.shape, dtype=getattr(torch, port.dtype))
