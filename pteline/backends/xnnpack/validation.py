"""validate for XNNPACK. The host runs the file at full speed, so it is scored on the whole validation text."""

from math import ceil
from pathlib import Path

import torch

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import agrees_in_kl, in_stock_runner, no_problems
from pteline.evaluation.ladder import compare, long_prompt, reference_logits, streamed
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Answer, Check, Measurements
from pteline.evaluation.metrics import Scorer, Window, session_logits
from pteline.evaluation.reference import read_reference
from pteline.evaluation.token_probes import tokenizer_check
from pteline.model.decoder import Parts
from pteline.process.progress import report_progress
from pteline.quant.simulation import QuantizedParts, SimulatedParts
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.program import ProgramSummary, summarize
from pteline.runtime.session import Session, open_session
from pteline.runtime.stock import stock_runner_problem
from pteline.store.bundle import MODEL_FILE


@torch.no_grad()
def measure(
    out: Path, checkpoint: Checkpoint, prefill_ar_len: int, reference: Path, quantized: Path, model: Path
) -> None:
    (tokens, states), spec, path = read_reference(reference), checkpoint.spec, model / MODEL_FILE
    session, program = open_session(path), summarize(path)
    # Attention is causal, so a window that is cut to the context still has its reference.
    windows = [Window.second_half(window[: session.context]) for window in tokens]
    everything = [*windows, long := long_prompt(tokens, prefill_ar_len, session.context)]
    expected = reference_logits(checkpoint, states, windows)
    float_score = compare(expected, streamed(Parts(spec, checkpoint.weights()), windows), windows)
    parts = SimulatedParts(spec, quantized)
    simulation = streamed(parts, everything)
    unrounded = streamed(QuantizedParts(spec, quantized), everything) if parts.encodings.activations else None

    simulated, host, parity, rounding, long_parity, long_rounding = (Scorer() for _ in range(6))
    for index, window in enumerate(everything):
        report_progress(index + 1, len(everything) + 1)
        ours, actual = simulation(index), session_logits(session, window)
        if window is not long:
            simulated.add(theirs := expected(index), ours, window.targets)
            host.add(theirs, actual, window.targets)
        (long_parity if window is long else parity).add(ours, actual, window.targets)
        if unrounded:
            (long_rounding if window is long else rounding).add(ours, unrounded(index), window.targets)
    noise = rounding.score().kl if unrounded else None
    # Few tokens are scored after the long prompt, so their own rounding noise can be low by chance.
    long_noise = noise and max(noise, long_rounding.score().kl)
    prompt = f"a prompt of {long.first + 1} tokens in {ceil((long.first + 1) / prefill_ar_len)} prefill calls"

    Measurements(
        float_graph=float_score,
        simulation=simulated.score(),
        host=host.score(),
        build_checks=[
            agrees_in_kl("simulation_parity", "the simulation", parity.score(), noise),
            agrees_in_kl("chunked_prefill", f"the simulation after {prompt}", long_parity.score(), long_noise),
            _delegation(program),
            tokenizer_check(reference),
            *([] if spec.encoder else [_stock_runner(path, reference / TOKENIZER_FILE, checkpoint, session)]),
        ],
        program=program,
        answers=_answers(session, checkpoint.tokenizer(), FloatAnswers.read(reference / ANSWERS_FILE)),
    ).write(out / MEASUREMENTS_FILE)
    checkpoint.check_unchanged()


def _delegation(program: ProgramSummary) -> Check:
    outside = sorted({name for method in program.methods.values() for name in method.undelegated_products})
    problems = [f"{name} runs outside the delegate" for name in outside]
    return no_problems("delegation", problems, "every linear is delegated")


def _stock_runner(path: Path, tokenizer: Path, checkpoint: Checkpoint, session: Session) -> Check:
    return in_stock_runner(stock_runner_problem(path, tokenizer, session, checkpoint.tokens.stop_ids))


def _answers(session: Session, tokenizer: Tokenizer, floats: FloatAnswers) -> list[Answer]:
    answers = []
    for prompt, theirs in floats.answers.items():
        if (room := session.context - len(theirs.prompt_tokens)) > 0:
            output = generate(session, tokenizer, theirs.prompt_tokens, Sampling(max_new_tokens=floats.most_tokens))
            answers.append(Answer(prompt=prompt, text=output.text, float_text=tokenizer.decode(theirs.tokens[:room])))
    return answers
