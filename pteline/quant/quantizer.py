"""quantize: one file of integer weights and scales for each block, and the table of encodings."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.model.decoder import Weights
from pteline.model.spec import blocks
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, Encodings, input_name
from pteline.quant.rotation import RotatedWeights, keeps_its_input
from pteline.quant.rounding import round_weight
from pteline.quant.statistics import STATISTICS_FILE


def quantize(out: Path, checkpoint: Checkpoint, encodings: Encodings, statistics: Path) -> None:
    weights: Weights = checkpoint.weights()
    importance = load_file(statistics / STATISTICS_FILE)
    if encodings.rotated:
        weights = RotatedWeights(checkpoint.spec, weights)
        importance = {name: v for name, v in importance.items() if keeps_its_input(name.rpartition(".")[0])}
    all_blocks = blocks(checkpoint.spec)
    for done, (block, parts) in enumerate(all_blocks.items(), start=1):
        tensors = {}
        for part in parts:
            weight = weights[f"{part.name}.weight"]
            if encoding := encodings.weights.get(part.name):
                weight, scales = round_weight(weight, encoding, importance.get(input_name(part.name)))
                tensors[f"{part.name}.scales"] = scales
            elif encodings.float_dtype == "float16":
                weight = weight.half()
            tensors[f"{part.name}.weight"] = weight
            if part.has_bias:
                tensors[f"{part.name}.bias"] = weights[f"{part.name}.bias"]
        save_file(tensors, out / f"{block}.safetensors")
        report_progress(done, len(all_blocks))
    encodings.write(out / ENCODINGS_FILE)
    checkpoint.check_unchanged()
