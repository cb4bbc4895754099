"""Sampling a continuation."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from pydantic import computed_field

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.media.prompts import Prompt, check_fits
from pteline.records import Record

if TYPE_CHECKING:
    from pteline.runtime.session import Session

StopReason = Literal["stop_token", "max_new_tokens", "context_full", "stop_text"]


class Sampling(Record):
    max_new_tokens: int
    temperature: float = 0.0
    seed: int | None = None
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

    @computed_field  # type: ignore[prop-decorator]
    @property
    def prefill_tokens_per_second(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @computed_field  # type: ignore[prop-decorator]
    @property
    def decode_tokens_per_second(self) -> float:
        """The first token comes from prefill."""
        return (len(self.tokens) - 1) / self.decode_seconds


def generate(
    session: "Session",
    tokenizer: Tokenizer,
    prompt: list[int],
    sampling: Sampling,
    on_text: Callable[[str], None] = lambda text: None,
    continues: bool = False,
) -> Output:
    """Start a conversation, or continue one. `on_text` gets the answer in pieces, each made of whole characters.

    The answer's last token is not fed.
    """
    import torch

    if not continues:
        session.reset()
    check_fits([Prompt(prompt)], session.context, None, session.position)
    random = torch.Generator()
    random.manual_seed(random.seed() if sampling.seed is None else sampling.seed)
    started = time.perf_counter()
    logits = session.feed(prompt)
    prefilled, room = time.perf_counter(), session.context - session.position
    tokens: list[int] = []
    shown = ""
    while True:
        logits = logits[: tokenizer.size].double()  # rows past the tokenizer's are padding
        if sampling.temperature > 0:
            weights = ((logits - logits.max()) / sampling.temperature).exp()
            tokens.append(int(torch.multinomial(weights, 1, generator=random)))
        else:
            tokens.append(int(logits.argmax()))
        reason = _stop_reason(tokens, tokenizer, sampling, room)
        text = tokenizer.decode(tokens[:-1] if reason == "stop_token" else tokens)
        if not reason and any(stop in text for stop in sampling.stop_texts):
            reason = "stop_text"
        if reason or not text.endswith("\ufffd"):
            on_text(text[len(shown) :])
            shown = text
        if reason:
            return Output(
                text=text,
                tokens=tokens,
                prompt_tokens=len(prompt),
                media_tokens=sum(token < 0 for token in prompt),
                stop_reason=reason,
                prefill_seconds=prefilled - started,
                decode_seconds=time.perf_counter() - prefilled,
            )
        logits = session.feed(tokens[-1:])


def _stop_reason(tokens: list[int], tokenizer: Tokenizer, sampling: Sampling, room: int) -> StopReason | None:
    if tokens[-1] in tokenizer.settings.stop_ids:
        return "stop_token"
    if len(tokens) >= sampling.max_new_tokens:
        return "max_new_tokens"
    return "context_full" if len(tokens) >= room else None
