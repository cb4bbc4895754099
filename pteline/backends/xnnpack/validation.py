"""validate for XNNPACK."""

from pathlib import Path

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.host_ladder import measure_on_host
from pteline.evaluation.measurements import MEASUREMENTS_FILE
from pteline.store.bundle import MODEL_FILE


def measure(
    out: Path,
    checkpoint: Checkpoint,
    prefill_ar_len: int,
    reference: Path,
    context: Path,
    quantized: Path,
    model: Path,
) -> None:
    measured = measure_on_host(checkpoint, prefill_ar_len, reference, context, quantized, model / MODEL_FILE)
    measured.write(out / MEASUREMENTS_FILE)
