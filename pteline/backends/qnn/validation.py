"""validate for Qualcomm: quality from the simulation, which a spot check on the emulator ties to the compiled file."""

from pathlib import Path

import torch
from torch import Tensor

from pteline.backends.qnn.audit import audit_encodings
from pteline.backends.qnn.options import DELEGATE_ID
from pteline.backends.qnn.sdk import load_sdk
from pteline.backends.qnn.simulation import Simulator, no_rounding, simulate, simulator_of
from pteline.backends.qnn.spot_check import SpotCheck, answer_length, on_one_core, shared_length, spot_check
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import agrees_in_snr, no_problems
from pteline.evaluation.ladder import LogitsOf, compare, float32_error, reference_logits, streamed
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Answer, Check, Measurements
from pteline.evaluation.metrics import Window, difference
from pteline.evaluation.reference import read_reference
from pteline.evaluation.text_check import tokenizer_check
from pteline.model.decoder import Parts
from pteline.model.spec import ModelSpec, parameter_count
from pteline.process.progress import report_progress
from pteline.runtime.kernels import load_kernels
from pteline.runtime.kv_updaters import UPDATERS
from pteline.runtime.media_contracts import STATIC_EMBEDDINGS, runner_objections
from pteline.runtime.program import ProgramSummary, summarize
from pteline.runtime.session import load_program, static_model
from pteline.store.bundle import MODEL_FILE, STATIC_MULTIMODAL_RUNNER, STATIC_RUNNER

_EMULATOR_NOTE = (
    "Qualcomm's emulator is too slow to score the whole text, so quality comes from the simulation, and the emulator "
    "is checked against that. The stock runner did not run; the file was checked against its contract."
)
_TWIN_NOTE = (
    "The emulator cannot load shared weights, so it ran a twin: the same graphs, compiled again without sharing. "
    "model.pte itself was checked for its methods, signatures and encodings."
)


@torch.no_grad()
def measure(
    out: Path,
    checkpoint: Checkpoint,
    kv_updater: str,
    reference: Path,
    quantized: Path,
    model: Path,
    twin: Path | None = None,
) -> None:
    (tokens, states), spec, tokenizer = read_reference(reference), checkpoint.spec, checkpoint.tokenizer()
    windows = [Window.second_half(window) for window in tokens]
    expected = reference_logits(checkpoint, states, windows)
    float_score = compare(expected, streamed(Parts(spec, checkpoint.weights()), windows), windows)
    simulation = compare(expected, simulated_logits(spec, quantized, windows), windows)
    own_error = float32_error(checkpoint, windows, expected, float_score)
    del expected
    report_progress(1, 4)

    load_kernels()  # before Qualcomm's libraries; see load_sdk
    program = summarize(model / MODEL_FILE)
    checks = _file_checks(model / MODEL_FILE, program, twin and twin / MODEL_FILE)
    checks.append(tokenizer_check(checkpoint.frontend.probes, reference))
    load_sdk()
    with on_one_core():
        graphs = static_model(load_program((twin or model) / MODEL_FILE))
        seen = spot_check(graphs, UPDATERS[kv_updater], tokenizer, tokens, answer_length(parameter_count(spec)))
    report_progress(3, 4)
    notes = [_EMULATOR_NOTE, *([_TWIN_NOTE] if twin else []), *FileTraffic.read(model / TRAFFIC_FILE).notes()]
    if seen.modes_compared:
        shared, count = shared_length(*seen.answers.values()), len(seen.answers["kv"])
        notes.append(f"On the emulator, hybrid and kv mode share the first {shared} of {count} greedy tokens.")
    story = FloatAnswers.read(reference / ANSWERS_FILE).answers[STORY_PROMPT].tokens
    Measurements(
        float_graph=float_score,
        float32_error=own_error,
        simulation=simulation,
        host=None,
        build_checks=checks + _emulator_checks(seen, spec, quantized),
        program=program,
        answers=[
            Answer(
                prompt=f"{STORY_PROMPT} ({mode} mode)",
                text=tokenizer.decode(answer),
                float_text=tokenizer.decode(story[: len(answer)]),
            )
            for mode, answer in seen.answers.items()
        ],
        notes=notes,
    ).write(out / MEASUREMENTS_FILE)
    checkpoint.check_unchanged()


def simulated_logits(spec: ModelSpec, quantized: Path, windows: list[Window], rows: Tensor | None = None) -> LogitsOf:
    logits_of = simulate(simulator_of(spec, quantized, rows=rows), [window.tokens for window in windows])
    return lambda index: logits_of(index, windows[index].scored)


def _file_checks(model: Path, program: ProgramSummary, twin: Path | None) -> list[Check]:
    audit = audit_encodings(model)
    methods = {name: method for name, method in program.methods.items() if name not in STATIC_EMBEDDINGS.values()}
    runner = STATIC_RUNNER if methods == program.methods else STATIC_MULTIMODAL_RUNNER
    lookup = "" if runner == STATIC_RUNNER else " but the lookup of tokens"
    on_cpu = [f"{name} runs {kernel} on the CPU" for name, method in methods.items() for kernel in method.kernel_calls]
    calls = ", ".join(f"{method.delegate_calls[DELEGATE_ID]} in {name}" for name, method in methods.items())
    equal = f"each of the {len(audit.tensors)} caches, edges and other shared tensors has one encoding in every graph"
    checks = [
        no_problems("shared_encodings", audit.mismatches, equal),
        no_problems("delegation", on_cpu, f"nothing{lookup} runs on the CPU; the delegate calls are {calls}"),
        no_problems("runner_contract", runner_objections(program)[runner], f"the signatures fit {runner}"),
    ]
    if twin:
        other = summarize(twin)
        same = (other.methods, other.metadata, audit_encodings(twin)) == (program.methods, program.metadata, audit)
        problems = [] if same else ["the twin's signatures or encodings differ from those of model.pte"]
        checks.append(no_problems("twin", problems, "the twin has the signatures and encodings of model.pte"))
    return checks


def _emulator_checks(seen: SpotCheck, spec: ModelSpec, quantized: Path) -> list[Check]:
    def logits_in(simulator: Simulator) -> Tensor:
        logits_of = simulate(simulator, [trace.tokens for trace in seen.traces])
        return torch.cat([logits_of(index, slice(None)) for index in range(len(seen.traces))])

    simulated = logits_in(simulator_of(spec, quantized))
    unrounded = logits_in(simulator_of(spec, quantized, no_rounding))

    def check(name: str, what: str, expected: Tensor, actual: Tensor) -> Check:
        # Rounding is many decibels louder at some positions than at others, so it is measured at the same ones.
        rounding = difference(simulated[: len(actual)], unrounded[: len(actual)]).snr_db
        return agrees_in_snr(name, what, difference(expected, actual), rounding)

    emulated = torch.cat([trace.logits for trace in seen.traces])
    checks = [check("simulation_parity", "the emulator and the simulation", simulated, emulated)]
    if seen.modes_compared:
        hybrid, kv = seen.modes_compared
        checks.append(check("hybrid_parity", "hybrid and kv mode", hybrid.logits, kv.logits))
    return checks
