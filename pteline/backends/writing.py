"""From exported methods to `model.pte`, for runners that leave the cache to the file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export import ExportedProgram

from pteline.checkpoint.tokenizer import TokenSettings
from pteline.ir.graph import Graph


def metadata_of(graph: Graph, tokens: TokenSettings, context: int, chunk: int) -> dict[str, object]:
    return {
        "get_max_seq_len": chunk,
        "get_max_context_len": context,
        "get_n_layers": len(graph.layers),
        "get_vocab_size": graph.width,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        **tokens.as_metadata(),
    }


def write_program(
    path: Path,
    methods: dict[str, ExportedProgram],
    metadata: dict[str, object],
    partitioners: Sequence[Any] = (),
    inline_delegates: bool = False,
) -> None:
    lower = partial(to_edge_transform_and_lower, partitioner=partitioners) if partitioners else to_edge
    edge = lower(methods, constant_methods=metadata, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    config = ExecutorchBackendConfig(
        # Python's Program lets methods share an arena, so with several of them the cache gets one of its own.
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False, share_mutable_buffers=len(methods) > 1),
        extract_delegate_segments=not inline_delegates,
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
