"""Sampling a continuation."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, computed_field

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.media.prompts import Prompt, check_fits
from pteline.records import Record

if TYPE_CHECKING:
    from torch import Tensor

    from pteline.runtime.session import Session

StopReason = Literal["stop_token", "max_new_tokens", "context_full", "stop_text"]


class Sampling(Record):
    max_new_tokens: PositiveInt
    temperature: NonNegativeFloat = 0.0
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    stop_texts: list[str] = []  # each ends the answer, and stays in it


class Output(Record):
    text: str
    tokens: list[int]
    prompt_tokens: int
    stop_reason: StopReason
    prefill_seconds: float
    decode_seconds: float
    media_tokens: int = 0  # of the prompt's
    encode_seconds: float = 0.0
    shared_tokens: int = 0  # of the prompt's, which another conversation had in a paged cache
    accepted_tokens: int = 0  # of the answer's, which lookahead had guessed

    @computed_field  # type: ignore[prop-decorator]
    @property
    def prefill_tokens_per_second(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_tokens_per_second(self) -> float:
        """The first token comes from prefill."""
        return (len(self.tokens) - 1) / self.decode_seconds


class GrowingAnswer:
    """Grows by a token for each row of logits. `on_text` gets it in pieces, each made of whole characters."""

    def __init__(
        self, tokenizer: Tokenizer, sampling: Sampling, room: int, on_text: Callable[[str], None] = lambda text: None
    ) -> None:
        import torch

        self._tokenizer, self._sampling, self._room, self._on_text = tokenizer, sampling, room, on_text
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
        self.tokens: list[int] = []
        self.text = ""
        self.stop_reason: StopReason | None = None

    def extend(self, logits: "Tensor") -> None:
        logits, sampling = logits[: self._tokenizer.size], self._sampling  # rows past the tokenizer's are padding
        if sampling.temperature > 0:
            weights = ((logits.double() - logits.max()) / sampling.temperature).exp()
            self.tokens.append(int(weights.multinomial(1, generator=self._random)))
        else:
            self.tokens.append(int(logits.numpy().argmax()))
        reason = _stop_reason(self.tokens, self._tokenizer, sampling, self._room)
        text = self._tokenizer.decode(self.tokens[:-1] if reason == "stop_token" else self.tokens)
        self.stop_reason = reason or ("stop_text" if any(stop in text for stop in sampling.stop_texts) else None)
        if self.stop_reason or not text.endswith("\ufffd"):
            self._on_text(text[len(self.text) :])
            self.text = text

    def output(self, prompt: list[int], prefill_seconds: float, decode_seconds: float, shared: int = 0) -> Output:
        return Output(
            text=self.text,
            tokens=self.tokens,
            prompt_tokens=len(prompt),
            media_tokens=sum(token < 0 for token in prompt),
            shared_tokens=shared,
            stop_reason=self.stop_reason,
            prefill_seconds=prefill_seconds,
            decode_seconds=decode_seconds,
        )


def generate(
    session: "Session",
    tokenizer: Tokenizer,
    prompt: list[int],
    sampling: Sampling,
    on_text: Callable[[str], None] = lambda text: None,
    continues: bool = False,
) -> Output:
    """Start a conversation, or continue one. The answer's last token is not fed."""
    if not continues:
        session.reset()
    check_fits([Prompt(prompt)], session.context, None, session.position)
    started = time.perf_counter()
    logits = session.feed(prompt)
    prefilled, answer = (
        time.perf_counter(),
        GrowingAnswer(tokenizer, sampling, session.context - session.position, on_text),
    )
    answer.extend(logits)
    accepted = session.accepted
    while not answer.stop_reason:
        answer.extend(session.feed(answer.tokens[-1:]))
    output = answer.output(prompt, prefilled - started, time.perf_counter() - prefilled)
    return output.model_copy(update={"accepted_tokens": session.accepted - accepted})


def _stop_reason(tokens: list[int], tokenizer: Tokenizer, sampling: Sampling, room: int) -> StopReason | None:
    if tokens[-1] in tokenizer.settings.stop_ids:
        return "stop_token"
    if len(tokens) >= sampling.max_new_tokens:
        return "max_new_tokens"
    return "context_full" if len(tokens) >= room else None
