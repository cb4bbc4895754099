"""quantize: one file of integer weights and scales for each block, and the table of encodings."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.model.decoder import Parts, Weights
from pteline.model.spec import HEAD, blocks
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, LAYER_ERRORS_FILE, Encodings, LayerErrors
from pteline.quant.methods import Methods
from pteline.quant.rotation import RotatedWeights
from pteline.quant.sequential import Block, round_blocks
from pteline.quant.smoothing import SmoothedWeights, smoothing_factors
from pteline.quant.statistics import SHARES, STATISTICS_FILE
from pteline.quant.windows import WINDOWS_FILE, Windows


def quantize(out: Path, checkpoint: Checkpoint, encodings: Encodings, methods: Methods, statistics: Path) -> None:
    spec, errors = checkpoint.spec, {}
    weights: Weights = checkpoint.weights()
    if factors := inner_factors(encodings, methods, statistics):
        weights = SmoothedWeights(weights, factors)
    if encodings.rotated:
        weights = RotatedWeights(spec, weights)
    all_blocks = blocks(spec)
    results: Iterable[Block] = (Block(name, {}, 0.0) for name in all_blocks)
    if encodings.weights:
        windows = Windows.read(statistics / WINDOWS_FILE).windows[:: methods.window_stride]
        results = round_blocks(Parts(spec, weights), encodings, methods, windows)
    for block in results:
        tensors = {}
        for part in all_blocks[block.name]:
            if part.name in block.rounded:
                tensors[f"{part.name}.weight"], tensors[f"{part.name}.scales"] = block.rounded[part.name]
            else:
                weight = weights[f"{part.name}.weight"]
                tensors[f"{part.name}.weight"] = weight.half() if encodings.float_dtype == "float16" else weight
            if part.has_bias:
                tensors[f"{part.name}.bias"] = weights[f"{part.name}.bias"]
        save_file(tensors, out / f"{block.name}.safetensors")
        if block.name != HEAD:
            errors[block.name] = block.error
        report_progress(len(errors), len(all_blocks))
    encodings.write(out / ENCODINGS_FILE)
    LayerErrors(errors=errors).write(out / LAYER_ERRORS_FILE)
    checkpoint.check_unchanged()


def inner_factors(encodings: Encodings, methods: Methods, statistics: Path) -> dict[str, Tensor]:
    """By MLP, what smoothing divides its inner channels by. Empty if there is no smoothing."""
    if not (methods.smooth and encodings.weights):
        return {}
    stored = load_file(statistics / STATISTICS_FILE).items()
    return {name.removesuffix(SHARES): smoothing_factors(shares) for name, shares in stored if name.endswith(SHARES)}
