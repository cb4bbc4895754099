"""KL divergence, perplexity and top-1 agreement, gathered one window at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pteline.evaluation.measurements import Excess, Score
from pteline.runtime.session import Session

_LOGITS_AT_ONCE = 1 << 18  # several copies of these, in float64, stay in the processor's cache


@dataclass(frozen=True)
class Window:
    """Tokens, of which the predictions made at `first` and later are scored. The last token is only a target."""

    tokens: list[int]
    first: int
    only: tuple[int, ...] = ()  # the scored positions, if they are not all of those

    @classmethod
    def second_half(cls, tokens: list[int]) -> "Window":
        return cls(tokens, len(tokens) // 2)

    @classmethod
    def at(cls, tokens: list[int], positions: Iterable[int]) -> "Window":
        only = tuple(sorted(set(positions)))
        return cls(tokens, only[0], only)

    @property
    def fed(self) -> tuple[int, ...]:
        return tuple(self.tokens[:-1])

    @property
    def scored(self) -> list[int]:
        return list(self.only or range(self.first, len(self.tokens) - 1))

    @property
    def targets(self) -> list[int]:
        return [self.tokens[position + 1] for position in self.scored]


class Scorer:
    def __init__(self) -> None:
        self._rows: list[Tensor] = []
        self._last_position: int | None = None

    def add(self, reference: Tensor, logits: Tensor, targets: list[int], last_position: int | None = None) -> None:
        if last_position is not None:
            self._last_position = max(last_position, self._last_position or 0)
        for start in range(0, len(targets), count := max(1, _LOGITS_AT_ONCE // logits.shape[-1])):
            rows = slice(start, start + count)
            self._add(reference[rows], logits[rows], targets[rows])

    def add_window(self, reference: Tensor, logits: Tensor, window: Window) -> None:
        self.add(reference, logits, window.targets, max(window.scored, default=None))

    def _add(self, reference: Tensor, logits: Tensor, targets: list[int]) -> None:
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
            last_position=self._last_position,
        )


def difference(expected: Tensor, actual: Tensor, last_position: int | None = None) -> Score:
    scorer = Scorer()
    scorer.add(expected, actual, expected.argmax(-1).tolist(), last_position)
    return scorer.score()


def excess_of(score: Score, over: Score) -> Excess:
    return Excess(kl=score.kl - over.kl, tokens=score.tokens, last_position=score.last_position)


def sqnr_db(expected: Tensor, actual: Tensor) -> float:
    return float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10())


def _standard_error(values: Tensor) -> float:
    return float(values.std() / len(values) ** 0.5)


def session_logits(session: Session, window: Window) -> Tensor:
    """Feed the tokens up to each scored position in turn: a prompt and then one at a time, as a runner would."""
    session.reset()
    return torch.stack([session.feed(window.tokens[session.position : position + 1]) for position in window.scored])
