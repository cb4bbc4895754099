"""calibrate: what transformers makes of the validation text, for every target to be scored against."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from pteline.data.samples import TextSource
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswer, FloatAnswers, answer_tokens, report_prompts
from pteline.model.graphs import parameter_count
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress
from pteline.quant.windows import WINDOWS_FILE, Windows, token_windows

REFERENCE_FILE = "reference.safetensors"
_WINDOW_TOKENS = 256
_WINDOWS_AT_ONCE = 8


def score_reference(out: Path, checkpoint: Checkpoint, validation_text: TextSource, tokens: int) -> None:
    length, tokenizer = min(_WINDOW_TOKENS, checkpoint.spec.longest_context), checkpoint.tokenizer()
    tokenizer.write(out)  # for the stock runners
    windows = token_windows(validation_text.samples, tokenizer, length, tokens)
    Windows(windows=windows).write(out / WINDOWS_FILE)
    groups, states = [windows[at : at + _WINDOWS_AT_ONCE] for at in range(0, len(windows), _WINDOWS_AT_ONCE)], []
    reference = reference_of(checkpoint)
    for number, group in enumerate(groups):
        states += reference.states(group, partial(_report, number, len(groups)))
    save_file({str(index): state for index, state in enumerate(states)}, out / REFERENCE_FILE)
    prompts, count = report_prompts(tokenizer), answer_tokens(parameter_count(checkpoint.spec))
    pairs = zip(prompts.items(), reference.answers(list(prompts.values()), count), strict=True)
    answers = {prompt: FloatAnswer(prompt_tokens=asked, tokens=tokens) for (prompt, asked), tokens in pairs}
    FloatAnswers(most_tokens=count, answers=answers).write(out / ANSWERS_FILE)


def read_reference(folder: Path) -> tuple[list[list[int]], list[Tensor]]:
    """Return the windows in a folder, and transformers' final states for them."""
    windows, states = Windows.read(folder / WINDOWS_FILE).windows, load_file(folder / REFERENCE_FILE)
    return windows, [states[str(index)] for index in range(len(windows))]


def _report(group: int, groups: int, done: int, total: int) -> None:
    report_progress(group * total + done, groups * total)
