"""Scoring a .pte against its float model on a text of the user's choosing."""

import torch

from pteline.evaluation.logits import ReferenceLogits
from pteline.evaluation.measurements import Score, Subject
from pteline.evaluation.metrics import Scorer, Window
from pteline.evaluation.subject import open_subject
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.windows import cut


def yardstick_windows(tokens: list[int], window_tokens: int, count: int) -> list[Window]:
    """The second half of each of the first `count` windows is scored."""
    return [Window.second_half(window) for window in cut(tokens, window_tokens)[:count]]


@torch.no_grad()
def score_text(subject: Subject, checkpoint: Checkpoint, tokens: list[int], window_tokens: int, count: int) -> Score:
    opened = open_subject(subject, checkpoint)
    windows = yardstick_windows(tokens, min(window_tokens, opened.context), count)
    expected, actual, scorer = ReferenceLogits(checkpoint).once(windows), opened.logits(windows), Scorer()
    for index, window in enumerate(windows):
        report_progress(index, len(windows))
        scorer.add_window(expected(index), actual(index), window)
    return scorer.score()
