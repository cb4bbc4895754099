"""calibrate, for a model with no decoder of ours: its graph with paged attention, its weights, and token windows."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.traced import linears_of
from pteline.data.samples import TextSource
from pteline.errors import InputError
from pteline.model.graph import GRAPH_FILE, GRAPH_WEIGHTS
from pteline.model.spec import EMBEDDING
from pteline.passes.flattening import Names, flatten
from pteline.passes.paged_attention import to_paged_attention
from pteline.passes.tracing import trace_step
from pteline.process.progress import report_progress
from pteline.quant.windows import CALIBRATION_WINDOW, WINDOWS_FILE, Windows, token_windows


def trace_model(out: Path, checkpoint: Checkpoint, calibration_text: TextSource, tokens: int, context: int) -> None:
    """`context` is the longest that any target has."""
    model = checkpoint.their_model()
    linears = {linear.weight.data_ptr(): name for name, linear in linears_of(model).items()}
    names = Names(linears, {model.get_input_embeddings().weight.data_ptr(): EMBEDDING})
    try:
        step = trace_step(model)
        report_progress(1, 2)
        graph, weights = flatten(to_paged_attention(step, context).module, names)
        if again := next((node for node in graph.nodes if node.part != node.name), None):
            raise InputError(f"it uses the weight {again.part} twice, and each use would be rounded for itself")
    except InputError as error:
        raise InputError(
            f"This {checkpoint.spec.model_type} cannot get a paged cache: {error}. Use another model, or if only long "
            "texts are at fault, a lower max_seq_len."
        ) from None
    graph.write(out / GRAPH_FILE)
    save_file({name: each.contiguous().clone() for name, each in weights.items()}, out / f"{GRAPH_WEIGHTS}.safetensors")
    length = min(CALIBRATION_WINDOW, checkpoint.spec.longest_context)
    windows = token_windows(calibration_text.samples, checkpoint.tokenizer(), length, tokens)
    Windows(windows=windows).write(out / WINDOWS_FILE)
