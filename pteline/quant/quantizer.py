"""quantize: one file of integer weights and scales for each block, the graph, and the table of encodings."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_map

from pteline.ir.graph import GRAPH_FILE, MEDIA, Graph
from pteline.ir.model import Model
from pteline.ir.streaming import Values, inputs_of
from pteline.media.attachments import normalized
from pteline.model.graphs import graph_of
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.allocation import LOSSES_FILE, Budget, Choices, StoredLosses, allocate
from pteline.quant.devices import calibration_model, fast_dtype, repeatable_device, tensors_on
from pteline.quant.effort import Methods
from pteline.quant.encodings import ENCODINGS_FILE, LAYER_ERRORS_FILE, Encodings, LayerErrors
from pteline.quant.fisher import FISHER_FILE
from pteline.quant.losses import estimate_losses
from pteline.quant.media_tensors import INPUTS, media_tensor, stored_rows
from pteline.quant.methods.quarot import rotation_matrix
from pteline.quant.recipe import recipe_text
from pteline.quant.resuming import FinishedBlocks, block_file
from pteline.quant.sequential import RoundedBlock, round_blocks
from pteline.quant.setup import Setup
from pteline.quant.statistics import STATISTICS_FILE
from pteline.quant.transforms import transformed
from pteline.quant.windows import WINDOWS_FILE, Windows
from pteline.store.bundle import RECIPE_FILE

_MEDIA_POSITIONS = 8192  # of the calibration media, in all


def quantize(
    out: Path,
    checkpoint: Checkpoint,
    encodings: Encodings,
    methods: Methods,
    statistics: Path | None = None,
    fisher: Path | None = None,
    choices: Choices | None = None,
    size_limit: Budget | None = None,
    described: Path | None = None,
    unfinished: Path | None = None,
) -> None:
    """With `fisher`, the loss of each of `choices` is estimated, for `size_limit` to choose by and for the report."""
    device = repeatable_device()
    information = tensors_on(device, fisher, FISHER_FILE)
    setup = Setup(encodings, methods, tensors_on(device, statistics, STATISTICS_FILE), information)
    original = calibration_model(checkpoint.model(described), device, stored_rows(statistics) if statistics else None)
    model = transformed(original, setup)
    losses = estimate_losses(model, choices, information) if choices and fisher else {}
    if size_limit:
        encodings, _ = allocate(graph_of(checkpoint.spec), encodings, size_limit, losses)
        model = Model(encodings.applied_to(original.graph), model.weights)
    windows = Windows.read(statistics / WINDOWS_FILE).short(methods.tokens) if statistics else []
    finished = FinishedBlocks(unfinished if windows else None)
    # bfloat16 errs a seventh as much as 8 bits do, and more where outliers are not rotated away.
    is_coarse = encodings.rotated and any(scheme.bits == 4 for scheme in encodings.weights.values())
    setup = replace(setup, encodings=encodings, dtype=fast_dtype(device) if is_coarse else torch.float32)
    _write_rounded(out, checkpoint, model, setup, inputs_of(windows, device), finished, device)
    StoredLosses.of(losses).write(out / LOSSES_FILE)
    if size_limit:
        text = recipe_text(size_limit.recipe, graph_of(checkpoint.spec), encodings)
        (out / RECIPE_FILE).write_text(text, encoding="utf-8")


def quantize_encoder(
    out: Path, checkpoint: Checkpoint, encodings: Encodings, rotation_seed: int | None, media: Path | None = None
) -> None:
    """`rotation_seed` is that of the decoder's residual, if it is rotated. Only 4-bit weights gain from `media`."""
    basis = None if rotation_seed is None else rotation_matrix(checkpoint.spec.hidden_size, rotation_seed)
    is_calibrated = any(scheme.bits == 4 for scheme in encodings.weights.values())
    inputs = [{MEDIA: x} for x in media_inputs(checkpoint, media).split(1)] if media and is_calibrated else []
    setup = Setup(encodings, Methods(needs_full_rank=True))
    _write_rounded(out, checkpoint, checkpoint.media_model(basis), setup, inputs, FinishedBlocks(None))


def media_inputs(checkpoint: Checkpoint, media: Path) -> torch.Tensor:
    """Return the first tiles or chunks of the calibration media."""
    graph = checkpoint.media_model().graph
    count = max(2, _MEDIA_POSITIONS // graph.by_name[graph.blocks[0].result].shape[1])
    return normalized(media_tensor(media, INPUTS)[:count], checkpoint.preprocessing)


def _write_rounded(
    out: Path,
    checkpoint: Checkpoint,
    model: Model,
    setup: Setup,
    inputs: list[Values],
    finished: FinishedBlocks,
    device: torch.device | str = "cpu",
) -> None:
    graph, state = model.graph, tree_map(lambda x: x.to(device), finished.resume(out))
    for block in round_blocks(model, setup, inputs, len(finished.errors), state):
        save_block(out, block, graph, setup.encodings)
        checkpoint.watch.check()  # a finished block outlives this run
        finished.add(out, block.name, block.error, block.state)
        report_progress(len(finished.errors), len(graph.blocks))
    graph.write(out / GRAPH_FILE)
    setup.encodings.write(out / ENCODINGS_FILE)
    LayerErrors(errors=dict(list(finished.errors.items())[:-1])).write(out / LAYER_ERRORS_FILE)


def save_block(out: Path, block: RoundedBlock, graph: Graph, encodings: Encodings) -> None:
    tensors = {}
    for part in graph.parts_by_block[block.name]:
        if part.name in block.rounded:
            tensors[f"{part.name}.weight"], tensors[f"{part.name}.scales"] = block.rounded[part.name]
        else:
            weight = block.weights[f"{part.name}.weight"]
            tensors[f"{part.name}.weight"] = weight.half() if encodings.float_dtype == "float16" else weight
        if part.has_bias:
            tensors[f"{part.name}.bias"] = block.weights[f"{part.name}.bias"]
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, out / block_file(block.name))
