"""Measuring each rung: transformers, our float graph, the quantized simulation, and the .pte on this machine."""

from collections.abc import Callable
from itertools import cycle, islice
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import TOKENIZER_FILE, Tokenizer
from pteline.evaluation.measurements import Agreement, Answer, Measurements
from pteline.evaluation.metrics import Scorer, Window, session_logits
from pteline.evaluation.reference import reference_head
from pteline.model.decoder import Head, Parts, final_residuals
from pteline.process.progress import report_progress
from pteline.quant.simulation import QuantizedParts, SimulatedParts
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.program import summarize
from pteline.runtime.session import Session, open_session
from pteline.runtime.stock import stock_runner_problem

_LONG_PROMPT_SCORED = 32
_CHAT_PROMPTS = ("What is the capital of France?", "Explain in two sentences why the sky is blue.")
_TEXT_PROMPTS = ("Once upon a time", "The three primary colours are")
_ANSWER_TOKENS = 48

LogitsOf = Callable[[int], Tensor]


@torch.no_grad()
def climb(
    checkpoint: Checkpoint,
    tokens: list[list[int]],
    reference: list[Tensor],
    quantized: Path,
    model: Path,
    chunk: int,
) -> Measurements:
    """`reference` holds transformers' final states for the windows in `tokens`."""
    spec, session = checkpoint.spec, open_session(model)
    # Attention is causal, so a window that is cut to the context still has its reference.
    windows = [Window.second_half(window[: session.context]) for window in tokens]
    long = long_prompt(tokens, chunk, session.context)
    steps = 3 + len(windows) + 2

    float_graph = _streamed(Parts(spec, checkpoint.weights()), windows)
    report_progress(1, steps)
    simulated_parts = SimulatedParts(spec, quantized)
    simulation = _streamed(simulated_parts, [*windows, long])
    report_progress(2, steps)
    rounds = bool(simulated_parts.encodings.activations)
    unrounded = _streamed(QuantizedParts(spec, quantized), [*windows, long]) if rounds else None

    head = reference_head(checkpoint)
    float_score, simulation_score, host_score = Scorer(), Scorer(), Scorer()
    on_windows, after_long_prompt = _AgreementScorer(unrounded), _AgreementScorer(unrounded)
    for index, window in enumerate(windows):
        report_progress(3 + index, steps)
        expected, simulated = head(reference[index][window.scored]), simulation(index)
        actual = session_logits(session, window)
        float_score.add(expected, float_graph(index), window.targets)
        simulation_score.add(expected, simulated, window.targets)
        host_score.add(expected, actual, window.targets)
        on_windows.add(index, simulated, actual, window)
    after_long_prompt.add(len(windows), simulation(len(windows)), session_logits(session, long), long)
    report_progress(steps - 1, steps)

    return Measurements(
        float_graph=float_score.score(),
        simulation=simulation_score.score(),
        host=host_score.score(),
        on_windows=on_windows.agreement(),
        after_long_prompt=after_long_prompt.agreement(),
        long_prompt_tokens=long.first + 1,
        prefill_calls=ceil((long.first + 1) / chunk),
        program=summarize(model),
        stock_runner_problem=stock_runner_problem(
            model, checkpoint.folder / TOKENIZER_FILE, session, checkpoint.tokens.stop_ids
        ),
        answers=_answers(session, checkpoint.tokenizer()),
    )


def long_prompt(windows: list[list[int]], chunk: int, context: int) -> Window:
    """A prompt of two chunks and a few tokens, then some decoding; or as much of that as the context holds."""
    prompt = min(2 * chunk + 3, context)
    length = min(prompt + _LONG_PROMPT_SCORED, context + 1)
    return Window(list(islice(cycle(token for window in windows for token in window), length)), first=prompt - 1)


def _streamed(parts: Parts, windows: list[Window]) -> LogitsOf:
    residuals, head = final_residuals(parts, [window.tokens for window in windows]), Head(parts)
    return lambda index: head(residuals[index][windows[index].scored])


class _AgreementScorer:
    def __init__(self, unrounded: LogitsOf | None) -> None:
        self._unrounded = unrounded
        self._host, self._rounding = Scorer(), Scorer()

    def add(self, index: int, simulated: Tensor, actual: Tensor, window: Window) -> None:
        self._host.add(simulated, actual, window.targets)
        if self._unrounded:
            self._rounding.add(simulated, self._unrounded(index), window.targets)

    def agreement(self) -> Agreement:
        return Agreement(score=self._host.score(), rounding_kl=self._rounding.score().kl if self._unrounded else None)


def _answers(session: Session, tokenizer: Tokenizer) -> list[Answer]:
    answers = []
    for prompt in _CHAT_PROMPTS if tokenizer.chat_template else _TEXT_PROMPTS:
        tokens = tokenizer.encode_prompt(prompt, raw=False)
        if len(tokens) < session.context:
            output = generate(session, tokenizer, tokens, Sampling(max_new_tokens=_ANSWER_TOKENS))
            answers.append(Answer(prompt=prompt, text=output.text))
    return answers
