"""Scoring on the host every token that a device wrote."""

from pathlib import Path

import torch

from pteline.device.agreement import Agreement
from pteline.device.orders import Order
from pteline.device.readings import Reading, Trial
from pteline.evaluation.continuations import Continuation, Vocabulary, judge_continuations
from pteline.evaluation.measurements import Subject
from pteline.evaluation.subject import open_subject
from pteline.model.reader import Checkpoint
from pteline.runtime.stock_tokenizer import StockTokenizer


@torch.no_grad()
def judge_trials(
    trials: dict[str, Trial], order: Order, checkpoint: Checkpoint, subject: Subject, tokenizer: Path, tie: float
) -> dict[str, Agreement]:
    """Return the agreement of each model that ran. An answer that several runs gave counts once."""

    def count(label: str, reading: Reading) -> int:
        """With lookahead, the runner writes all that its last call accepted."""
        return max(order.new_tokens, reading.decoded + 1) if "ngram" in order.flags_of(label) else order.new_tokens

    answers = {
        label: dict.fromkeys(
            Continuation(tuple(order.prompts[r.prompt].tokens), bytes.fromhex(r.answer), r.form, count(label, r))
            for r in trial.readings
        )
        for label, trial in trials.items()
        if not trial.failure
    }
    if not (distinct := list(dict.fromkeys(answer for each in answers.values() for answer in each))):
        return {}
    vocabulary = Vocabulary.of(checkpoint, StockTokenizer(tokenizer))
    found = judge_continuations(distinct, open_subject(subject, checkpoint).logits, vocabulary, tie)
    return {label: Agreement.of_all([found[distinct.index(one)] for one in each]) for label, each in answers.items()}
