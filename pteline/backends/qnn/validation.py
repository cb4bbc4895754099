"""validate for Qualcomm: quality from the simulation, which a spot check on the emulator ties to the compiled file."""

from collections.abc import Callable
from functools import cache, partial
from math import isnan
from pathlib import Path

import torch
from torch import Tensor

from pteline.backends.qnn.audit import audit_encodings
from pteline.backends.qnn.graph import Cache
from pteline.backends.qnn.options import DELEGATE_ID
from pteline.backends.qnn.sdk import load_sdk
from pteline.backends.qnn.simulation import no_rounding, simulate, simulator_of
from pteline.backends.qnn.spot_check import Emulated, SuppliedCache, emulate, on_one_core, plan_calls
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic
from pteline.backends.qnn.twin import twin_checks
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import no_problems, tensors_match
from pteline.evaluation.context import WholeContext
from pteline.evaluation.ladder import LogitsOf, compare, reference_logits
from pteline.evaluation.measurements import MEASUREMENTS_FILE, TWIN, Answer, Check, FileRun, Measurements
from pteline.evaluation.metrics import Window, difference, excess_of, sqnr_db
from pteline.evaluation.parity import KL_CEILING, Parity
from pteline.evaluation.reference import read_reference
from pteline.evaluation.text_check import tokenizer_check
from pteline.model.spec import ModelSpec, parameter_count
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.runtime.kernels import load_kernels
from pteline.runtime.media_contracts import STATIC_EMBEDDINGS, runner_objections
from pteline.runtime.program import ProgramSummary, summarize
from pteline.runtime.session import load_program, static_model
from pteline.store.bundle import MODEL_FILE, STATIC_MULTIMODAL_RUNNER, STATIC_RUNNER

_EMULATOR = "Qualcomm's emulator on the host"
_EMULATOR_NOTE = (
    "Qualcomm's emulator is too slow to score the whole text, so quality comes from the simulation, and the emulator "
    "is checked against that. The stock runner did not run; the file was checked against its contract."
)
_TWIN_NOTE = (
    "The emulator cannot load shared weights, so it ran a twin: the same graphs, compiled again without sharing. "
    "model.pte itself was checked for its program, its encodings, and for holding the twin's weights."
)
_OPENING = 128  # the positions at which rounding is measured
_CACHE_MARGIN_DB = 3.0  # a few entries of the worst layer scatter more than a whole tensor does

Rows = Callable[[list[int]], Tensor]  # logits at these positions of the whole context


@torch.no_grad()
def measure(
    out: Path,
    checkpoint: Checkpoint,
    reference: Path,
    context: Path,
    quantized: Path,
    model: Path,
    twin: Path | None = None,
) -> None:
    (tokens, states), whole, spec = read_reference(reference), WholeContext.read(context), checkpoint.spec
    text, fed = [Window.second_half(window) for window in tokens], whole.tokens[:-1]
    story = FloatAnswers.read(reference / ANSWERS_FILE).answers[STORY_PROMPT]
    load_kernels()  # before Qualcomm's libraries; see load_sdk
    program = summarize(model / MODEL_FILE)
    checks = _file_checks(model / MODEL_FILE, program, twin and twin / MODEL_FILE)
    checks.append(tokenizer_check(checkpoint.frontend.probes, reference))

    encodings = Encodings.read(quantized / ENCODINGS_FILE)
    supplied, opening = SuppliedCache(encodings), list(range(len(fed))[:_OPENING])
    simulation = simulate(
        simulator_of(spec, quantized),
        [*tokens, fed],
        report_progress,
        lambda window, layer, cache: supplied.keep(layer, cache) if window == len(tokens) else None,
    )
    simulated: Rows = partial(simulation, len(tokens))
    rounding_kl, rounding_db = _rounding(spec, quantized, fed[:_OPENING], simulated(opening), supplied)

    load_sdk()
    with on_one_core():
        graphs = static_model(load_program((twin or model) / MODEL_FILE))
        chunk, first = graphs.prefill and graphs.prefill_length, min(len(story.prompt_tokens), len(fed) // 4)
        seen = emulate(graphs, plan_calls(len(fed), chunk, parameter_count(spec), first), fed, supplied)
    del graphs
    unrounded = cache(lambda: simulate(simulator_of(spec, quantized, no_rounding), [fed]))
    checks += _parity_checks(seen, Parity(encodings, rounding_kl), simulated, lambda at: unrounded()(0, at))
    checks += [_cache_check(is_prefill, each, rounding_db) for is_prefill, each in seen.items()]

    # Where both methods ran, decode counts: it gives all but one of an answer's tokens.
    ran = Emulated(
        {position: row for kind in (True, False) if kind in seen for position, row in seen[kind].logits.items()}
    )
    spots, last = whole.window(ran.logits), len(fed) - 1
    expected = reference_logits(checkpoint, [*states, whole.states], [*text, spots])
    theirs, ours, actual = expected(len(text)), simulated(spots.scored), ran.rows(spots.scored)
    context_excess = None
    if far := whole.places_of(text[0]):
        at_end = difference(reference_logits(checkpoint, [whole.states], [whole.window(far)])(0), simulated(far), last)
        context_excess = excess_of(at_end, difference(expected(0), simulation(0, text[0].scored)))
    Measurements(
        float_graph=whole.float_parity.score,
        float32_error=whole.float_parity.float32_error,
        simulation=compare(expected, lambda index: simulation(index, text[index].scored), text),
        host=None,
        context_excess=context_excess,
        excess=excess_of(difference(theirs, actual, last), difference(theirs, ours)),
        parity_kl=difference(ours, actual).kl,
        runs=[
            FileRun.of(model / MODEL_FILE, [] if twin else [_EMULATOR]),
            *([FileRun.of(twin / MODEL_FILE, [_EMULATOR], TWIN)] if twin else []),
        ],
        build_checks=checks,
        program=program,
        answers=greedy_start(STORY_PROMPT, checkpoint.tokenizer(), ran, fed, story.prompt_tokens, story.tokens),
        notes=[_EMULATOR_NOTE, *([_TWIN_NOTE] if twin else []), *FileTraffic.read(model / TRAFFIC_FILE).notes()],
    ).write(out / MEASUREMENTS_FILE)


def simulated_logits(spec: ModelSpec, quantized: Path, windows: list[Window], rows: Tensor | None = None) -> LogitsOf:
    logits_of = simulate(simulator_of(spec, quantized, rows=rows), [window.tokens for window in windows])
    return lambda index: logits_of(index, windows[index].scored)


def greedy_start(
    label: str, tokenizer: Tokenizer, ran: Emulated, fed: list[int], prompt: list[int], float_answer: list[int]
) -> list[Answer]:
    """Return the file's greedy answer, which is known for as long as the text that it was fed is that answer."""
    tokens = list(prompt)
    while tokens == fed[: len(tokens)] and len(tokens) - 1 in ran.logits and len(tokens) <= len(prompt + float_answer):
        tokens.append(int(ran.logits[len(tokens) - 1][: tokenizer.size].argmax()))
    text, theirs = (
        tokenizer.decode(each[: len(tokens) - len(prompt)]) for each in (tokens[len(prompt) :], float_answer)
    )
    return [Answer(prompt=label, text=text, float_text=theirs)] if tokens != prompt else []


def _file_checks(model: Path, program: ProgramSummary, twin: Path | None) -> list[Check]:
    audit = audit_encodings(model)
    methods = {name: method for name, method in program.methods.items() if name not in STATIC_EMBEDDINGS.values()}
    runner = STATIC_RUNNER if methods == program.methods else STATIC_MULTIMODAL_RUNNER
    lookup = "" if runner == STATIC_RUNNER else " but the lookup of tokens"
    on_cpu = [f"{name} runs {kernel} on the CPU" for name, method in methods.items() for kernel in method.kernel_calls]
    calls = ", ".join(f"{method.delegate_calls[DELEGATE_ID]} in {name}" for name, method in methods.items())
    equal = f"each of the {len(audit.tensors)} caches, edges and other shared tensors has one encoding in every graph"
    return [
        no_problems("shared_encodings", audit.mismatches, equal),
        no_problems("delegation", on_cpu, f"nothing{lookup} runs on the CPU; the delegate calls are {calls}"),
        no_problems("runner_contract", runner_objections(program)[runner], f"the signatures fit {runner}"),
        *(twin_checks(model, twin, audit) if twin else []),
    ]


def _rounding(
    spec: ModelSpec, quantized: Path, tokens: list[int], simulated: Tensor, supplied: SuppliedCache
) -> tuple[float, float]:
    """Return how far rounding moves the simulation's logits in KL, and the SQNR of the cache that it moves most."""
    sqnr: list[float] = []

    def compare_cache(window: int, layer: int, cache: Cache[Tensor]) -> None:
        (exact := SuppliedCache(Encodings())).keep(layer, cache)
        positions = list(range(len(tokens)))
        sqnr.extend(sqnr_db(exact.read(name, positions), supplied.read(name, positions)) for name in exact.names)

    unrounded = simulate(simulator_of(spec, quantized, no_rounding), [tokens], on_cache=compare_cache)
    return difference(unrounded(0, slice(None)), simulated).kl, min(sqnr)


def _parity_checks(seen: dict[bool, Emulated], parity: Parity, simulated: Rows, unrounded: Rows) -> list[Check]:
    def check(
        name: str, what: str, actual: Rows, at: list[int], other: Rows = simulated, rule: Parity = parity
    ) -> Check:
        return rule.check(name, what, other(at), actual(at), at[-1], partial(unrounded, at))

    decode, prefill = seen[False], seen.get(True)
    decoded = sorted(decode.logits)
    checks = [check("simulation_parity", "the simulation in decode", decode.rows, decoded)]
    if not prefill:
        return checks
    early = [position for position in sorted(prefill.logits) if position <= decoded[-1] // 2]
    late = sorted(prefill.logits.keys() - early)
    both = sorted(prefill.logits.keys() & decoded)
    # Each is held to the simulation already, and they share few positions.
    apart = Parity(parity.encodings, KL_CEILING)
    return [
        *checks,
        check("prefill_parity", "the simulation in prefill", prefill.rows, early),
        check("chunked_prefill", "the simulation in prefill at the end of the context", prefill.rows, late),
        check("hybrid_parity", "prefill's logits in decode", decode.rows, both, prefill.rows, apart),
    ]


def _cache_check(is_prefill: bool, seen: Emulated, rounding_db: float) -> Check:
    """The simulation supplied most of the cache, so the logits say little about what the file would put there."""
    method = "prefill" if is_prefill else "decode"
    worst = min(seen.cache_sqnr, key=lambda name: (not isnan(seen.cache_sqnr[name]), seen.cache_sqnr[name]))
    what = f"the keys and values that {method} returns, at worst in {worst},"
    sqnr, last = seen.cache_sqnr[worst], max(seen.logits)
    return tensors_match(f"{method}_cache", what, sqnr, rounding_db - _CACHE_MARGIN_DB, last)
