"""validate: climbing the ladder."""

from pathlib import Path

from safetensors.torch import load_file

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.ladder import climb
from pteline.evaluation.measurements import MEASUREMENTS_FILE
from pteline.evaluation.reference import REFERENCE_FILE
from pteline.quant.windows import WINDOWS_FILE, Windows
from pteline.store.bundle import MODEL_FILE


def measure(
    out: Path, checkpoint: Checkpoint, prefill_ar_len: int, reference: Path, quantized: Path, model: Path
) -> None:
    windows = Windows.read(reference / WINDOWS_FILE).windows
    stored = load_file(reference / REFERENCE_FILE)
    states = [stored[str(index)] for index in range(len(windows))]
    climb(checkpoint, windows, states, quantized, model / MODEL_FILE, prefill_ar_len).write(out / MEASUREMENTS_FILE)
    checkpoint.check_unchanged()
