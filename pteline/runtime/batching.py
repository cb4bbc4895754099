"""Continuous batching: conversations join as soon as there is room, and each call decodes a token for all of them."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.records import Record
from pteline.runtime.blocks import BlockAllocator, Held
from pteline.runtime.generation import GrowingAnswer, Output, Sampling

if TYPE_CHECKING:
    from pteline.runtime.paged import PagedModel


class PoolUse(Record):
    blocks: int
    block_size: int
    peak_blocks: int
    peak_sequences: int
    waited: int  # conversations that the full pool held back
    restarted: int  # times that it made one give up its blocks, and be prefilled again


@dataclass(eq=False)
class _Conversation:
    prompt: list[int]
    answer: GrowingAnswer
    held: Held = field(default_factory=Held)
    shared: int = 0
    prefill_seconds: float = 0.0
    first_token_at: float = 0.0
    output: Output | None = None


class Batcher:
    """When the pool is full, the newest conversation makes way. The oldest always goes on, since one context fits."""

    def __init__(self, model: "PagedModel", on_step: Callable[[BlockAllocator], None] = lambda allocator: None) -> None:
        self._model, self._allocator, self._on_step = model, model.allocator, on_step
        self._waiting, self._running = deque[_Conversation](), list[_Conversation]()
        self._held_back, self._restarts, self._peaks = set[_Conversation](), 0, (0, 0)

    def answer(self, tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling) -> list[Output]:
        every = [_Conversation(p, GrowingAnswer(tokenizer, sampling, self._model.context - len(p))) for p in prompts]
        self._waiting.extend(every)
        while self._waiting or self._running:
            if not self._admit():
                self._decode()
            self._peaks = (max(self._peaks[0], self._allocator.in_use), max(self._peaks[1], len(self._running)))
            self._on_step(self._allocator)
            for ended in [each for each in self._running if each.answer.stop_reason]:
                seconds = time.perf_counter() - ended.first_token_at
                ended.output = ended.answer.output(ended.prompt, ended.prefill_seconds, seconds, ended.shared)
                self._stop(ended)
        return [each.output for each in every if each.output]

    @property
    def use(self) -> PoolUse:
        return PoolUse(
            blocks=self._allocator.blocks,
            block_size=self._allocator.block_size,
            peak_blocks=self._peaks[0],
            peak_sequences=self._peaks[1],
            waited=len(self._held_back),
            restarted=self._restarts,
        )

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._model.sequences:
            return False
        first = self._waiting[0]
        held = self._allocator.start(tokens := first.prompt + first.answer.tokens)
        rest, started = tokens[len(held.tokens) :], time.perf_counter()
        # A block is left for each that runs, or the next token could throw this one out again.
        if self._running and self._allocator.needed(held, len(rest)) + len(self._running) >= self._free:
            self._allocator.release(held)
            self._held_back.add(first)
            return False
        first.held, logits = held, self._model.feed_one(held, rest)
        if not first.answer.tokens:
            first.first_token_at, first.shared = time.perf_counter(), len(tokens) - len(rest)
            first.prefill_seconds = first.first_token_at - started
        first.answer.extend(logits)
        self._running.append(self._waiting.popleft())
        return True

    def _decode(self) -> None:
        while len(self._running) > 1 and sum(self._allocator.needed(c.held, 1) for c in self._running) > self._free:
            self._waiting.appendleft(newest := self._running[-1])
            self._stop(newest)
            self._held_back.add(newest)
            self._restarts += 1
        rows = self._model.feed_each([(each.held, each.answer.tokens[-1:]) for each in self._running])
        for each, logits in zip(self._running, rows, strict=True):
            each.answer.extend(logits)

    def _stop(self, conversation: _Conversation) -> None:
        self._running.remove(conversation)
        self._allocator.release(conversation.held)

    @property
    def _free(self) -> int:
        return self._allocator.blocks - self._allocator.in_use
