"""A bounded run on Qualcomm's emulator, which takes seconds for each token, through every shard and both methods."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import psutil
import torch
from torch import Tensor

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.evaluation.ladder import repeated
from pteline.runtime.hybrid import HybridSession, StaticModel
from pteline.runtime.kv_updaters import KvUpdater

_POSITIONS = 64


@dataclass(frozen=True)
class Trace:
    """Tokens that were fed from an empty cache, and the logits after each."""

    tokens: list[int]
    logits: Tensor


@dataclass(frozen=True)
class SpotCheck:
    traces: list[Trace]  # in the target's own mode
    answers: dict[str, list[int]]  # greedy, by mode
    modes_compared: tuple[Trace, Trace] | None  # hybrid and kv, for as long as they were fed the same


def answer_length(parameters: int) -> int:
    return 16 if parameters < 10_000_000 else 4 if parameters < 500_000_000 else 2


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """The emulator's threads take turns and spin while they wait, so a second core only doubles its CPU time."""
    process: Any = psutil.Process()  # these calls exist on Linux, as the emulator does
    cores = process.cpu_affinity()
    process.cpu_affinity([process.cpu_num()])
    try:
        yield
    finally:
        process.cpu_affinity(cores)


def spot_check(
    model: StaticModel, updater: type[KvUpdater], tokenizer: Tokenizer, text: list[list[int]], new_tokens: int
) -> SpotCheck:
    """Continue a prompt greedily, then feed text on top of that cache. A hybrid file does the first in kv mode too."""
    prompt = tokenizer.encode_prompt(STORY_PROMPT, raw=True)[: model.context // 4]
    new_tokens = min(new_tokens, model.context // 4)
    session = HybridSession(model, updater)
    opening, answer = greedy_trace(session, prompt, new_tokens, tokenizer.size)
    is_continued = session.position <= model.context - model.prefill_length
    if not is_continued:
        session.reset()  # the prefill graph has no room for this past
    wanted = min(max(model.prefill_length, _POSITIONS), 4 * new_tokens * model.prefill_length)
    tokens = repeated(text, min(wanted, model.context - session.position))
    rest = Trace(tokens, session.feed_all(tokens))
    joined = Trace(opening.tokens + rest.tokens, torch.cat([opening.logits, rest.logits]))
    traces = [joined] if is_continued else [opening, rest]
    if model.prefill is None:
        return SpotCheck(traces, {"kv": answer}, None)
    other, other_answer = greedy_trace(
        HybridSession(model, updater, use_prefill=False), prompt, new_tokens, tokenizer.size
    )
    same = shared_length(opening.tokens, other.tokens)
    compared = Trace(other.tokens[:same], opening.logits[:same]), Trace(other.tokens[:same], other.logits[:same])
    return SpotCheck(traces, {"hybrid": answer, "kv": other_answer}, compared)


def shared_length(first: list[int], second: list[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def greedy_trace(session: HybridSession, prompt: list[int], count: int, vocabulary: int) -> tuple[Trace, list[int]]:
    rows, answer = [session.feed_all(prompt)], []
    while True:
        answer.append(int(rows[-1][-1, :vocabulary].argmax()))
        if len(answer) == count:
            return Trace(prompt + answer[:-1], torch.cat(rows)), answer
        rows.append(session.feed_all(answer[-1:]))
