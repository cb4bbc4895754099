"""The ladder for a file that the host runs at full speed, and so is scored on the whole validation text."""

from functools import partial
from math import ceil
from pathlib import Path

import torch

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.checkpoint.weights import weights_in
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import agrees_in_kl, in_stock_runner, no_problems
from pteline.evaluation.ladder import (
    LogitsOf,
    compare,
    float32_error,
    graph_logits,
    long_prompt,
    reference_logits,
    streamed,
)
from pteline.evaluation.measurements import Answer, Check, Measurements
from pteline.evaluation.metrics import Scorer, Window, session_logits
from pteline.evaluation.paged_checks import batched_against_alone
from pteline.evaluation.reference import read_reference
from pteline.evaluation.text_check import tokenizer_check
from pteline.model.decoder import Parts
from pteline.model.graph import GRAPH_FILE, Graph
from pteline.process.progress import report_progress
from pteline.quant.simulation import QuantizedParts, SimulatedParts
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.paged import PagedModel
from pteline.runtime.program import ProgramSummary, summarize
from pteline.runtime.session import Session, open_session
from pteline.runtime.stock import stock_runner_problem


@torch.no_grad()
def measure_on_host(
    checkpoint: Checkpoint,
    prefill_ar_len: int,
    reference: Path,
    quantized: Path,
    path: Path,
    traced: Path | None,
    exact: Session | None = None,
) -> Measurements:
    """`traced` has the float graph of a model that has no decoder of ours.

    Where the runtime rounds in ways of its own, `exact` runs the same file without them, and is held to the simulation.
    """
    (tokens, states), spec = read_reference(reference), checkpoint.spec
    session, program = open_session(path), summarize(path)
    # Attention is causal, so a window that is cut to the context still has its reference.
    windows = [Window.second_half(window[: session.context]) for window in tokens]
    everything = [*windows, long := long_prompt(tokens, prefill_ar_len, session.context)]
    expected = reference_logits(checkpoint, states, windows)
    float_score = compare(
        expected,
        logits_of(Parts(spec, weights_in(traced) if traced else checkpoint.weights()), traced, windows),
        windows,
    )
    own_error = float32_error(checkpoint, windows, expected, float_score)
    agrees = partial(agrees_in_kl, float32_error=own_error)
    parts = SimulatedParts(spec, quantized)
    simulation = logits_of(parts, quantized, everything)
    unrounded = (
        logits_of(QuantizedParts(spec, quantized), quantized, everything) if parts.encodings.activations else None
    )

    simulated, host, parity, rounding, long_parity, long_rounding = (Scorer() for _ in range(6))
    for index, window in enumerate(everything):
        report_progress(index + 1, len(everything) + 1)
        ours, actual = simulation(index), session_logits(session, window)
        if window is not long:
            simulated.add(theirs := expected(index), ours, window.targets)
            host.add(theirs, actual, window.targets)
        (long_parity if window is long else parity).add(
            ours, session_logits(exact, window) if exact else actual, window.targets
        )
        if unrounded:
            (long_rounding if window is long else rounding).add(ours, unrounded(index), window.targets)
    noise = rounding.score().kl if unrounded else None
    # Few tokens are scored after the long prompt, so their own rounding noise can be low by chance.
    long_noise = noise and max(noise, long_rounding.score().kl)
    prompt = f"a prompt of {long.first + 1} tokens in {ceil((long.first + 1) / prefill_ar_len)} prefill calls"

    checks = []
    if isinstance(session, PagedModel):
        checks = [
            agrees(
                "batch_parity",
                "each conversation alone, in a batch with shared blocks,",
                batched_against_alone(session, tokens),
                long_noise,
            )
        ]
    elif not spec.encoder:
        checks = [
            in_stock_runner(stock_runner_problem(path, reference / TOKENIZER_FILE, session, checkpoint.tokens.stop_ids))
        ]
    return Measurements(
        float_graph=float_score,
        float32_error=own_error,
        simulation=simulated.score(),
        host=host.score(),
        build_checks=[
            agrees("simulation_parity", "the simulation", parity.score(), noise),
            agrees("chunked_prefill", f"the simulation after {prompt}", long_parity.score(), long_noise),
            _delegation(program),
            tokenizer_check(checkpoint.frontend.probes, reference),
            *checks,
        ],
        program=program,
        answers=_answers(session, checkpoint.tokenizer(), FloatAnswers.read(reference / ANSWERS_FILE)),
    )


def logits_of(parts: Parts, folder: Path | None, windows: list[Window]) -> LogitsOf:
    return (
        graph_logits(Graph.read(folder / GRAPH_FILE), parts, windows)
        if folder and parts.spec.traced
        else streamed(parts, windows)
    )


def _delegation(program: ProgramSummary) -> Check:
    outside = sorted({name for method in program.methods.values() for name in method.undelegated_products})
    problems = [f"{name} runs outside the delegate" for name in outside]
    return no_problems("delegation", problems, "every linear is delegated")


def _answers(session: Session, tokenizer: Tokenizer, floats: FloatAnswers) -> list[Answer]:
    answers = []
    for prompt, theirs in floats.answers.items():
        if (room := session.context - len(theirs.prompt_tokens)) > 0:
            output = generate(session, tokenizer, theirs.prompt_tokens, Sampling(max_new_tokens=floats.most_tokens))
            answers.append(Answer(prompt=prompt, text=output.text, float_text=tokenizer.decode(theirs.tokens[:room])))
    return answers
