"""Scoring a .pte against its float model on a text of the user's choosing."""

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.ladder import compare
from pteline.evaluation.measurements import Score, Subject
from pteline.evaluation.metrics import Window
from pteline.evaluation.subject import float_logits, open_subject
from pteline.process.progress import report_progress
from pteline.quant.windows import cut


def yardstick_windows(tokens: list[int], window_tokens: int, count: int) -> list[Window]:
    """The second half of each of the first `count` windows is scored."""
    return [Window.second_half(window) for window in cut(tokens, window_tokens)[:count]]


@torch.no_grad()
def score_text(subject: Subject, checkpoint: Checkpoint, tokens: list[int], window_tokens: int, count: int) -> Score:
    opened = open_subject(subject, checkpoint)
    windows = yardstick_windows(tokens, min(window_tokens, opened.context), count)
    expected, actual = float_logits(checkpoint, windows), opened.logits(windows)

    def reporting(index: int) -> Tensor:
        report_progress(index, len(windows))
        return actual(index)

    return compare(expected, reporting, windows)
