"""The ladder for a file that the host runs at full speed, and so is scored on the whole validation text."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import no_problems
from pteline.evaluation.context import WholeContext
from pteline.evaluation.context_probe import ContextProbe
from pteline.evaluation.ladder import logits_of, reference_logits
from pteline.evaluation.measurements import Answer, Check, FileRun, Measurements
from pteline.evaluation.metrics import Scorer, Window, difference, session_logits
from pteline.evaluation.paged_checks import alone_and_batched
from pteline.evaluation.parity import Parity
from pteline.evaluation.reference import read_reference
from pteline.evaluation.stock_check import text_runner_check
from pteline.evaluation.text_check import tokenizer_check
from pteline.process.progress import report_progress
from pteline.quant.simulation import QuantizedParts, SimulatedParts
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.paged import PagedModel
from pteline.runtime.program import ProgramSummary, summarize
from pteline.runtime.session import Session, open_session
from pteline.store.bundle import MULTIMODAL_RUNNER, TEXT_RUNNER

_PARITY_WINDOWS = 4  # their logits are held at once


@torch.no_grad()
def measure_on_host(
    checkpoint: Checkpoint,
    prefill_ar_len: int,
    reference: Path,
    context: Path,
    quantized: Path,
    path: Path,
    exact: Session | None = None,
) -> Measurements:
    """Where the runtime has roundings of its own, `exact` runs the file without them, for the parity checks."""
    (tokens, states), whole, spec = read_reference(reference), WholeContext.read(context), checkpoint.spec
    session, program = open_session(path), summarize(path)
    # Attention is causal, so a window that is cut to the context still has its reference.
    text = [Window.second_half(window[: session.context]) for window in tokens]
    probe, parts = ContextProbe(whole), SimulatedParts(spec, quantized)
    windows = [*text, probe.window]
    simulation = logits_of(parts, quantized, windows, lambda done, total: report_progress(done, 2 * total))
    expected = reference_logits(checkpoint, [*states, whole.states], windows)

    @cache
    def unrounded(index: int) -> Tensor:
        return logits_of(QuantizedParts(spec, quantized), quantized, [windows[index]])(0)

    simulated, host, held = Scorer(), Scorer(), []
    for index, window in enumerate(text):
        report_progress(len(windows) + index, 2 * len(windows))
        theirs, ours, actual = expected(index), simulation(index), session_logits(session, window)
        simulated.add_window(theirs, ours, window)
        host.add_window(theirs, actual, window)
        if index == 0:
            at_end = probe.run_to_the_end(session)
            context_excess = probe.excess(expected(len(text)), at_end, window, (theirs, actual))
        if index < _PARITY_WINDOWS:
            held.append((ours, session_logits(exact, window) if exact else actual))

    rounding_kl = difference(unrounded(0), held[0][0]).kl if parts.encodings.activations else 0.0
    parity = Parity(parts.encodings, rounding_kl, whole.float_parity.float32_error)
    ours, actual = map(torch.cat, zip(*held, strict=True))
    parity_kl, last = difference(ours, actual).kl, max(window.scored[-1] for window in text[: len(held)])
    at_end = probe.run_to_the_end(exact) if exact else at_end
    checks = [
        parity.check(
            "simulation_parity",
            "the simulation in decode",
            ours,
            actual,
            last,
            lambda: torch.cat([unrounded(index) for index in range(len(held))]),
        ),
        *probe.parity_checks(parity, exact or session, at_end, simulation(len(text)), lambda: unrounded(len(text))),
        _delegation(program),
        tokenizer_check(checkpoint.frontend.probes, reference),
    ]
    ran_on = ["ExecuTorch's runtime on the host"]
    if isinstance(session, PagedModel):
        checks.append(_batch_parity(parity, session, tokens, quantized, checkpoint))
    else:
        ran_on.append(f"the stock {MULTIMODAL_RUNNER if spec.encoder else TEXT_RUNNER} on the host")
        if not spec.encoder:
            prompt = whole.tokens[: min(prefill_ar_len + 3, session.context // 2)]
            tie = parity.near_tie(parity_kl, is_exact=not exact)
            checks.append(text_runner_check(checkpoint, path, reference / TOKENIZER_FILE, session, prompt, tie))
    return Measurements(
        float_graph=whole.float_parity.score,
        float32_error=whole.float_parity.float32_error,
        simulation=simulated.score(),
        host=host.score(),
        context_excess=context_excess,
        parity_kl=parity_kl,
        runs=[FileRun.of(path, ran_on)],
        build_checks=checks,
        program=program,
        answers=_answers(session, checkpoint.tokenizer(), FloatAnswers.read(reference / ANSWERS_FILE)),
    )


def _batch_parity(
    parity: Parity, model: PagedModel, text: list[list[int]], quantized: Path, checkpoint: Checkpoint
) -> Check:
    windows, alone, batched = alone_and_batched(model, text)

    def unrounded() -> Tensor:
        rows = logits_of(QuantizedParts(checkpoint.spec, quantized), quantized, windows)
        return torch.cat([rows(index) for index in range(len(windows))])

    what = "each conversation alone, in a batch with shared blocks"
    return parity.check("batch_parity", what, alone, batched, windows[0].scored[-1], unrounded)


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
