"""From exported methods to `model.pte`, for runners that leave the cache to the file."""

from pathlib import Path

from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export import ExportedProgram

from pteline.checkpoint.tokenizer import TokenSettings
from pteline.model.spec import ModelSpec


def metadata_of(spec: ModelSpec, tokens: TokenSettings, context: int, chunk: int) -> dict[str, object]:
    return {
        "get_max_seq_len": chunk,
        "get_max_context_len": context,
        "get_n_layers": spec.num_hidden_layers,
        "get_vocab_size": spec.vocab_size,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        **tokens.as_metadata(),
    }


def write_program(
    path: Path, methods: dict[str, ExportedProgram], metadata: dict[str, object], inline_delegates: bool = False
) -> None:
    edge = to_edge(methods, constant_methods=metadata, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    config = ExecutorchBackendConfig(
        # Python's Program lets methods share an arena, so with several of them the cache gets one of its own.
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False, share_mutable_buffers=len(methods) > 1),
        extract_delegate_segments=not inline_delegates,
        sym_shape_eval_pass=ConstraintBasedSymShapeEvalPass(),
    )
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)
