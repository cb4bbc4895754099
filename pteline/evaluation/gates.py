"""From measurements to a verdict that names the first rung that fails, and the stage at fault."""

from collections.abc import Mapping, Sequence
from functools import partial

from pydantic import computed_field

from pteline.checkpoint.medium import NOUNS
from pteline.device.options import DeviceGates
from pteline.device.results import DeviceResult
from pteline.device.tuning import Tuning
from pteline.evaluation.checks import MAX_LOGIT_ERROR, at_least, at_most, logit_limit, logits_match
from pteline.evaluation.device_rung import device_rung, device_warnings
from pteline.evaluation.examples import Graded
from pteline.evaluation.measurements import (
    TWIN,
    Check,
    Excess,
    FileRun,
    Measurements,
    MediaMeasurements,
    Rung,
    Score,
)
from pteline.evaluation.task_rung import task_rung, ungated
from pteline.evaluation.task_sets import TaskGate
from pteline.quant.recipe import Gates
from pteline.records import Stored
from pteline.store.bundle import MODEL_FILE, TaskScore
from pteline.store.margins import Baseline, Standing

VERDICT_FILE = "validation.json"

_HARMLESS_OVERLAP = 0.1  # a chat template repeats itself
_CONTEXT_END_MARGIN = 2  # times max_kl: it is measured on about 100 positions

_ADVICE = {
    "checkpoint": "pteline computes something else than transformers does for this model; please report it.",
    "quantize": "Use a recipe with more bits, calibrate on your own text, or raise the limit if you accept the loss.",
    "encoder": "Give encoder_quantization a recipe with more bits, or raise max_kl if you accept the loss.",
    "lower": "The file does not compute what was quantized. Run `pteline doctor`, and please report it.",
    "size": "The compiler added more than was allowed for. Lower max_size_mb, or give the chosen recipe.yaml instead.",
    "stable": "It is held back. Look at what changed, or raise that margin if you accept the loss.",
    "examples": "The report shows each example that failed.",
    "tasks": "Look at that, or move the limit if you accept this score.",
    "device": "The host runs the file, so look first at what this device lacks.",
    "speed": "Try `pteline tune` or fewer bits, or move the limit if you accept this speed.",
    "lab": "The model is not at fault. Repair the lab, and run again.",
    "no_device": "Run again once a device is there, or remove require_device.",
    "tokenizer": "A device would feed the model other tokens. Name a file that its runtime reads in model.tokenizer.",
}


class Verdict(Stored):
    passed: bool
    cause: str | None
    message: str
    gates: Gates
    rungs: list[Rung]
    measurements: Measurements
    warnings: list[str] = []
    device: DeviceResult | None = None
    tuning: Tuning | None = None
    runs: list[FileRun] = []
    tasks: list[TaskScore] = []
    examples: list[Graded] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def what_ran(self) -> str:
        return " ".join(map(str, self.runs))


def judge(
    measured: Measurements,
    gates: Gates,
    overlap: float = 0.0,
    max_bytes: int | None = None,
    stable: Baseline | None = None,
    device: DeviceResult | None = None,
    device_gates: DeviceGates | None = None,
    tuning: Tuning | None = None,
    encoder_max_kl: float | None = None,
    shared_media: int = 0,
    validation_text: str = "",
    tasks: Sequence[TaskScore] = (),
    task_gates: Mapping[str, TaskGate] = {},
) -> Verdict:
    device_gates = device_gates or DeviceGates()
    standing = Standing(**measured.quality.model_dump(), validation_text=validation_text, tasks=tasks)
    margins = [
        (at_least if each.is_floor else at_most)(each.key, each.what, each.value, each.bound, each.unit, "stable")
        for each in (stable.limits(standing) if stable else [])
    ]
    beside_stable, on_tasks = ([each for each in margins if (each.unit == "score") == kind] for kind in (False, True))
    checks = measured.build_checks
    if max_bytes:
        size = measured.program.size_bytes / 1e6
        checks = [*checks, at_most("max_size_mb", "the size in MB (max_size_mb)", size, max_bytes / 1e6, "MB", "size")]
    parity = [logits_match("float_parity", "transformers", measured.float_graph, "checkpoint", measured.float32_error)]
    if media := measured.media:
        other = f"transformers on answers about {NOUNS[media.medium]}s"
        parity.append(logits_match("media_float_parity", other, media.float_graph, "checkpoint"))
    on_text = [] if media else beside_stable
    rungs = [
        Rung(name="transformers", title="transformers in float", status="reference"),
        _rung("float", "our float graph", measured.float_graph, parity),
        *_text_rungs(measured, gates, checks, on_text),
        *(_media_rungs(media, gates, encoder_max_kl, bool(measured.host), beside_stable) if media else []),
        *([task_rung(standing.tasks, task_gates, on_tasks, bool(measured.host))] if tasks else []),
        device_rung(device, device_gates),
    ]
    failures = ((rung, check) for rung in rungs for check in rung.checks if not check.passed)
    cause, message = None, "Every gate passed."
    if failure := next(failures, None):
        rung, check = failure
        cause = check.cause
        message = (
            f"Cause: {cause}. The first rung to fail is {rung.title}: {check.detail.rstrip('.')}. {_ADVICE[cause]}"
        )
    flattered = (
        f"{overlap:.0%} of the validation text is in the calibration text too, so the scores are better than other "
        "text would give. Validate on text that calibration never saw."
    )
    warnings = measured.warnings + [flattered] * (overlap > _HARMLESS_OVERLAP)
    if media and shared_media:
        warnings.append(
            f"{shared_media} of the validation {NOUNS[media.medium]}s are in the calibration data too, so the scores "
            "are better than others would give. Validate on ones that calibration never saw."
        )
    warnings += ungated(standing.tasks, task_gates) + (stable.gaps(standing) if stable else [])
    if logit_limit(measured.float32_error) > MAX_LOGIT_ERROR:
        warnings.append(
            f"In float32, transformers' own logits for this model are up to {measured.float32_error:.2g} from those in "
            f"float64, so logits are held to {logit_limit(measured.float32_error):.2g} and not to {MAX_LOGIT_ERROR}."
        )
    warnings += [] if cause else device_warnings(device, device_gates, tuning)
    return Verdict(
        passed=not cause,
        cause=cause,
        message=message,
        gates=gates,
        rungs=rungs,
        measurements=measured,
        warnings=warnings,
        device=device,
        tuning=tuning,
        tasks=tasks,
        runs=_with_device(measured.runs, device),
    )


def _with_device(runs: list[FileRun], result: DeviceResult | None) -> list[FileRun]:
    """A real device gets model.pte. A lab's emulator gets the twin, if there is one."""
    if not (result and result.agreement):
        return runs
    file = TWIN if result.is_emulated and any(run.file == TWIN for run in runs) else MODEL_FILE
    place = f"the emulator of {result.device}" if result.is_emulated else str(result.device)
    return [run.model_copy(update={"ran_on": [*run.ran_on, place]}) if run.file == file else run for run in runs]


def _text_rungs(measured: Measurements, gates: Gates, checks: list[Check], beside_stable: list[Check]) -> list[Rung]:
    limit, adder = _CONTEXT_END_MARGIN * gates.max_kl, "the end of the context"
    at_end = _with_excess("context_kl", measured.on_text, adder, measured.context_excess, limit, "quantize")
    simulated = partial(_rung, "simulation", "the quantized simulation", measured.simulation)
    if measured.host:
        on_host = checks + _quality(measured.host, gates) + at_end + beside_stable
        is_whole = measured.simulation.tokens == measured.host.tokens  # a part of the text decides nothing
        return [
            simulated(_quality(measured.simulation, gates) * is_whole),
            _rung("host", "the .pte on the host", measured.host, on_host),
        ]
    file = "a twin of the .pte" if any(run.file == TWIN for run in measured.runs) else "the .pte"
    compiled = _with_excess("max_kl", measured.simulation, "the emulator", measured.excess, gates.max_kl, "quantize")
    return [
        simulated(_quality(measured.simulation, gates) + at_end),
        _rung("host", f"{file} on the emulator", None, checks + compiled + beside_stable),
    ]


def _with_excess(name: str, score: Score, adder: str, excess: Excess | None, limit: float, cause: str) -> list[Check]:
    """A few positions give no score of their own, since KL varies with the text. They do show what is added to one."""
    if excess is None:
        return []
    what = f"KL to the float model, with the {excess.kl:+.2g} that {adder} adds over {excess.tokens} positions,"
    return [at_most(name, what, score.kl + excess.kl, limit, "kl", cause, excess.last_position)]


def _rung(name: str, title: str, score: Score | None, checks: list[Check]) -> Rung:
    passed = all(check.passed for check in checks)
    return Rung(name=name, title=title, status="passed" if passed else "failed", score=score, checks=checks)


def _media_rungs(
    media: MediaMeasurements, gates: Gates, encoder_max_kl: float | None, on_host: bool, beside_stable: list[Check]
) -> list[Rung]:
    """An answer is often the float model's own, whose perplexity any change raises. So only KL is gated."""

    def within(score: Score, limit: float, cause: str) -> list[Check]:
        return [_max_kl(score, limit, cause)]

    on, limit = f"on {NOUNS[media.medium]}s", gates.max_kl
    faults = [check for check in media.build_checks if not check.passed]  # a wrong file explains a poor encoder
    culprit = "encoder" if media.encoder.kl > media.decoder.kl else "quantize"
    return [
        _rung(
            "encoder",
            f"the quantized encoder alone, {on}",
            media.encoder,
            faults + within(media.encoder, encoder_max_kl or limit, "encoder"),
        ),
        _rung("decoder", f"the quantized decoder alone, {on}", media.decoder, within(media.decoder, limit, "quantize")),
        _rung(
            "media",
            f"the .pte on the host, {on}" if on_host else f"both in simulation, {on}",
            media.whole,
            [check for check in media.build_checks if check.passed]
            + within(media.whole, limit, culprit)
            + _with_excess("max_kl", media.whole, "the emulator", media.excess, limit, culprit)
            + beside_stable,
        ),
    ]


def _max_kl(score: Score, limit: float, cause: str) -> Check:
    return at_most("max_kl", "KL to the float model (max_kl)", score.kl, limit, "kl", cause, score.last_position)


def _quality(score: Score, gates: Gates) -> list[Check]:
    what, limit = "the perplexity ratio (max_ppl_ratio)", gates.max_ppl_ratio
    ratio = at_most("max_ppl_ratio", what, score.ppl_ratio, limit, "ratio", "quantize", score.last_position)
    return [_max_kl(score, gates.max_kl, "quantize"), ratio]
