"""KL divergence, perplexity and top-1 agreement, gathered one window at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pteline.evaluation.measurements import Score
from pteline.runtime.session import Session


@dataclass(frozen=True)
class Window:
    """Tokens, of which the predictions made at `first` and later are scored. The last token is only a target."""

    tokens: list[int]
    first: int

    @classmethod
    def second_half(cls, tokens: list[int]) -> "Window":
        return cls(tokens, len(tokens) // 2)

    @property
    def scored(self) -> slice:
        return slice(self.first, len(self.tokens) - 1)

    @property
    def targets(self) -> list[int]:
        return self.tokens[self.first + 1 :]


class Scorer:
    def __init__(self) -> None:
        self._rows: list[Tensor] = []

    def add(self, reference: Tensor, logits: Tensor, targets: list[int]) -> None:
        expected, actual = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
        rows = torch.arange(len(targets))
        columns = [
            (expected.exp() * (expected - actual)).sum(-1),
            -actual[rows, targets],
            -expected[rows, targets],
            (reference.argmax(-1) == logits.argmax(-1)).double(),
            (reference - logits).abs().amax(-1).double(),
            reference.abs().amax(-1).double(),
            reference.square().sum(-1).double(),
            (reference - logits).square().sum(-1).double(),
        ]
        self._rows.append(torch.stack(columns))

    def score(self) -> Score:
        kl, loss, reference_loss, same, error, magnitude, signal, noise = torch.cat(self._rows, dim=1)
        perplexity, ratio = float(loss.mean().exp()), float((loss - reference_loss).mean().exp())
        return Score(
            tokens=len(kl),
            kl=float(kl.mean().clamp(min=0)),
            kl_standard_error=_standard_error(kl),
            kl_median=float(kl.median().clamp(min=0)),
            kl_99th_percentile=float(kl.quantile(0.99).clamp(min=0)),
            perplexity=perplexity,
            perplexity_standard_error=perplexity * _standard_error(loss),
            reference_perplexity=float(reference_loss.mean().exp()),
            ppl_ratio=ratio,
            ppl_ratio_standard_error=ratio * _standard_error(loss - reference_loss),
            top1=float(same.mean()),
            top1_standard_error=_standard_error(same),
            max_logit_error=float(error.max()),
            max_logit=float(magnitude.max()),
            snr_db=float(10 * (signal.sum() / noise.sum()).log10()),
        )


def difference(expected: Tensor, actual: Tensor) -> Score:
    scorer = Scorer()
    scorer.add(expected, actual, expected.argmax(-1).tolist())
    return scorer.score()


def snr_db(expected: Tensor, actual: Tensor) -> float:
    return float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10())


def _standard_error(values: Tensor) -> float:
    return float(values.std() / len(values) ** 0.5)


def session_logits(session: Session, window: Window) -> Tensor:
    """Prefill up to the first scored position, then decode token by token, as a runner would."""
    session.reset()
    rows = [session.feed(window.tokens[: window.first + 1])]
    rows += [session.feed([token]) for token in window.targets[:-1]]
    return torch.stack(rows)
