"""calibrate: what transformers makes of the validation text, for every target to be scored against."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.reference import REFERENCE_FILE, reference_states
from pteline.process.progress import report_progress
from pteline.quant.samples import TextSource
from pteline.quant.windows import WINDOWS_FILE, Windows, token_windows

_WINDOW_TOKENS = 256
_TOKENS = 2048


def score_reference(out: Path, checkpoint: Checkpoint, validation_text: TextSource) -> None:
    length = min(_WINDOW_TOKENS, checkpoint.spec.max_position_embeddings)
    windows = token_windows(validation_text.samples(), checkpoint.tokenizer(), length, _TOKENS)
    Windows(windows=windows).write(out / WINDOWS_FILE)
    states = reference_states(checkpoint, windows, report_progress)
    save_file({str(index): state for index, state in enumerate(states)}, out / REFERENCE_FILE)
    checkpoint.check_unchanged()
