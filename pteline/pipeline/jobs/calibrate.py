"""calibrate: token windows, and how loud the float model's channels are in them."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.samples import TextSource
from pteline.quant.statistics import STATISTICS_FILE, channel_statistics
from pteline.quant.windows import WINDOWS_FILE, Windows, token_windows

_WINDOW_TOKENS = 512
_OPENING_TOKENS = 128


def gather_statistics(out: Path, checkpoint: Checkpoint, calibration_text: TextSource, tokens: int) -> None:
    length = min(_WINDOW_TOKENS, checkpoint.spec.max_position_embeddings)
    windows = token_windows(calibration_text.samples(), checkpoint.tokenizer(), length, tokens)
    Windows(windows=windows).write(out / WINDOWS_FILE)
    # Many short openings: a mean needs few tokens, and each first token is a chance to see a loud channel.
    openings = [window[:_OPENING_TOKENS] for window in windows]
    statistics = channel_statistics(checkpoint.spec, checkpoint.weights(), openings, report_progress)
    save_file(statistics, out / STATISTICS_FILE)
    checkpoint.check_unchanged()
