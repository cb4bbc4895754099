"""quantize: one file of integer weights and scales for each block, and the table of encodings."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.model.decoder import Parts, Weights
from pteline.model.spec import HEAD, HEAD_MIX, Part
from pteline.process.progress import report_progress
from pteline.quant.allocation import LOSSES_FILE, Budget, Choices, StoredLosses, allocate
from pteline.quant.devices import WeightsOn, best_device
from pteline.quant.encodings import ENCODINGS_FILE, LAYER_ERRORS_FILE, Encodings, LayerErrors
from pteline.quant.fisher import FISHER_FILE, FREQUENCIES
from pteline.quant.losses import estimate_losses
from pteline.quant.media_tensors import with_stored_media
from pteline.quant.methods import Methods
from pteline.quant.recipe import recipe_text
from pteline.quant.resuming import FinishedBlocks, block_file
from pteline.quant.rotation import RotatedWeights
from pteline.quant.sequential import Block, round_blocks
from pteline.quant.smoothing import SmoothedWeights, inner_factors
from pteline.quant.statistics import STATISTICS_FILE
from pteline.quant.table import FactoredWeights
from pteline.quant.windows import WINDOWS_FILE, Windows
from pteline.store.bundle import RECIPE_FILE


def quantize(
    out: Path,
    checkpoint: Checkpoint,
    encodings: Encodings,
    methods: Methods,
    statistics: Path,
    choices: Choices | None = None,
    size_limit: Budget | None = None,
    unfinished: Path | None = None,
) -> None:
    """The loss of each of `choices` is estimated, for `size_limit` to choose by and for the report."""
    spec, finished = checkpoint.spec, FinishedBlocks(unfinished if encodings.weights else None)
    with best_device() as device:
        fisher = {name: tensor.to(device) for name, tensor in load_file(statistics / FISHER_FILE).items()}
        weights = _transformed(checkpoint, encodings, methods, statistics, fisher[FREQUENCIES], device)
        parts = Parts(spec, weights)
        losses = estimate_losses(parts, choices, fisher) if choices else {}
        if size_limit:
            encodings, _ = allocate(spec, encodings, size_limit, losses)
        blocks = encodings.blocks(spec)
        results: Iterable[Block] = (Block(name, {}, 0.0) for name in blocks)
        if encodings.weights:
            windows = Windows.read(statistics / WINDOWS_FILE).spread(methods.tokens)
            state = {name: x.to(device, copy=True) for name, x in finished.resume(out).items()}
            results = round_blocks(parts, encodings, methods, windows, fisher, len(finished.errors), state)
        for block in results:
            save_block(out, block, blocks[block.name], weights, encodings)
            checkpoint.watch.check()  # a finished block outlives this run
            finished.add(out, block.name, block.error, block.state)
            block.state.clear()  # the next block replaces these, and they would stay in memory
            report_progress(len(finished.errors), len(blocks))
    encodings.write(out / ENCODINGS_FILE)
    LayerErrors(errors={name: error for name, error in finished.errors.items() if name != HEAD}).write(
        out / LAYER_ERRORS_FILE
    )
    StoredLosses.of(losses).write(out / LOSSES_FILE)
    if size_limit:
        (out / RECIPE_FILE).write_text(recipe_text(size_limit.recipe, spec, encodings), encoding="utf-8")


def smoothing_of(encodings: Encodings, methods: Methods, statistics: Path) -> dict[str, Tensor]:
    """By MLP, what smoothing divides its inner channels by. Empty if there is no smoothing."""
    return inner_factors(load_file(statistics / STATISTICS_FILE)) if methods.smooth and encodings.weights else {}


def _transformed(
    checkpoint: Checkpoint,
    encodings: Encodings,
    methods: Methods,
    statistics: Path,
    frequencies: Tensor,
    device: torch.device,
) -> Weights:
    """Other weights for the same function, which round better."""
    weights: Weights = WeightsOn(device, with_stored_media(checkpoint.weights(), statistics))
    if factors := smoothing_of(encodings, methods, statistics):
        weights = SmoothedWeights(weights, factors)
    if HEAD_MIX in encodings.weights:
        weights = FactoredWeights(weights, frequencies, encodings.shared_table, methods.seed)
    return RotatedWeights(checkpoint.spec, weights, methods.seed) if encodings.rotated else weights


def save_block(out: Path, block: Block, parts: list[Part], weights: Weights, encodings: Encodings) -> None:
    tensors = {}
    for part in parts:
        if part.name in block.rounded:
            tensors[f"{part.name}.weight"], tensors[f"{part.name}.scales"] = block.rounded[part.name]
        else:
            weight = weights[f"{part.name}.weight"]
            tensors[f"{part.name}.weight"] = weight.half() if encodings.float_dtype == "float16" else weight
        if part.has_bias:
            tensors[f"{part.name}.bias"] = weights[f"{part.name}.bias"]
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, out / block_file(block.name))
