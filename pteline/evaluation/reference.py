"""calibrate: what transformers makes of the validation text, for every target to be scored against."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from pteline.data.samples import TextSource
from pteline.data.sampling import batches
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswer, FloatAnswers, answer_tokens, sample_questions
from pteline.evaluation.greedy import in_batches
from pteline.model.graphs import parameter_count
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress
from pteline.quant.windows import VALIDATION_TOKENS, WINDOWS_FILE, Windows, validation_windows

REFERENCE_FILE = "reference.safetensors"


def score_reference(out: Path, checkpoint: Checkpoint, validation_text: TextSource, tokens: int) -> None:
    spec, tokenizer, reference, states = checkpoint.spec, checkpoint.tokenizer(), reference_of(checkpoint), []
    tokenizer.write(out)  # for the stock runners
    (text := validation_windows(validation_text, tokenizer, spec.longest_context, tokens)).write(out / WINDOWS_FILE)
    groups = batches(list(map(len, text.windows)), VALIDATION_TOKENS)
    for number, group in enumerate(groups):
        states += reference.states(text.windows[group], partial(_report, number, len(groups)))
    save_file({str(index): state for index, state in enumerate(states)}, out / REFERENCE_FILE)

    count = answer_tokens(parameter_count(spec))
    questions = [
        each for each in sample_questions(validation_text, tokenizer) if len(each.tokens) < spec.longest_context
    ]
    found = in_batches(reference.answers, spec, [each.tokens for each in questions], [count] * len(questions))
    answers = {q.text: FloatAnswer(question=q, tokens=tokens) for q, tokens in zip(questions, found, strict=True)}
    FloatAnswers(most_tokens=count, answers=answers, is_built_in=validation_text.is_built_in).write(out / ANSWERS_FILE)


def read_reference(folder: Path) -> tuple[list[list[int]], list[Tensor]]:
    """Return the windows in a folder, and transformers' final states for them."""
    windows, states = Windows.read(folder / WINDOWS_FILE).windows, load_file(folder / REFERENCE_FILE)
    return windows, [states[str(index)] for index in range(len(windows))]


def _report(group: int, groups: int, done: int, total: int) -> None:
    report_progress(group * total + done, groups * total)
