"""The jobs that answer the user's examples: with the float model, and with the file or its simulation."""

from pathlib import Path

import torch

from pteline.deferred import Function
from pteline.evaluation.examples import REPLIES_FILE, ExamplePrompts, Examples, Graded, Replies, check_fit, grade
from pteline.evaluation.greedy import Answering, in_batches
from pteline.evaluation.measurements import Subject
from pteline.evaluation.subject import open_subject
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress


def reply_in_float(out: Path, checkpoint: Checkpoint, prompts: ExamplePrompts) -> None:
    _float_replies(checkpoint, prompts).write(out / REPLIES_FILE)


@torch.no_grad()
def reply_as_built(
    out: Path,
    checkpoint: Checkpoint,
    prompts: ExamplePrompts,
    context: int,
    model: Path,
    quantized: Path,
    simulation: Function | None,
) -> None:
    opened = open_subject(Subject.of(model, simulation, quantized, context), checkpoint)
    _replies(opened.answers, checkpoint, prompts, context).write(out / REPLIES_FILE)


@torch.no_grad()
def grade_examples(subject: Subject, checkpoint: Checkpoint, examples: Examples) -> list[Graded]:
    """Do both, for `eval`."""
    opened = open_subject(subject, checkpoint)
    check_fit(examples, opened.context, opened.context - 1)
    ours = _replies(opened.answers, checkpoint, examples.prompts, opened.context)
    return grade(examples, checkpoint.tokenizer(), ours, _float_replies(checkpoint, examples.prompts))


def _float_replies(checkpoint: Checkpoint, prompts: ExamplePrompts) -> Replies:
    return _replies(reference_of(checkpoint).answers, checkpoint, prompts, checkpoint.spec.longest_context)


def _replies(answering: Answering, checkpoint: Checkpoint, prompts: ExamplePrompts, context: int) -> Replies:
    counts = [min(count, context - len(prompt)) for prompt, count in zip(prompts.tokens, prompts.counts, strict=True)]
    return Replies(
        tokens=in_batches(answering, checkpoint.spec, prompts.tokens, counts, (), report_progress), counts=counts
    )
