"""calibrate: token windows, and what the float model's linears see in them."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.samples import TextSource
from pteline.quant.statistics import STATISTICS_FILE, input_mean_squares
from pteline.quant.windows import WINDOWS_FILE, Windows, token_windows

_WINDOW_TOKENS = 512


def gather_statistics(out: Path, checkpoint: Checkpoint, calibration_text: TextSource, tokens: int) -> None:
    length = min(_WINDOW_TOKENS, checkpoint.spec.max_position_embeddings)
    windows = token_windows(calibration_text.samples(), checkpoint.tokenizer(), length, tokens)
    Windows(windows=windows).write(out / WINDOWS_FILE)
    save_file(
        input_mean_squares(checkpoint.spec, checkpoint.weights(), windows, report_progress), out / STATISTICS_FILE
    )
    checkpoint.check_unchanged()
