"""From measurements to a verdict that names the first rung that fails, and the stage at fault."""

from pteline.device.options import DeviceGates
from pteline.device.results import DeviceResult
from pteline.device.tuning import Tuning
from pteline.evaluation.checks import at_most, logits_match
from pteline.evaluation.device_rung import device_rung, device_warnings
from pteline.evaluation.measurements import Check, Measurements, Rung, Score
from pteline.quant.recipe import Gates
from pteline.records import Stored
from pteline.store.margins import Baseline

VERDICT_FILE = "validation.json"

_HARMLESS_OVERLAP = 0.1  # a chat template repeats itself

_ADVICE = {
    "checkpoint": "pteline computes something else than transformers does for this model; please report it.",
    "quantize": "Use a recipe with more bits, calibrate on your own text, or raise the limit if you accept the loss.",
    "lower": "The file does not compute what was quantized. Run `pteline doctor`, and please report it.",
    "size": "The compiler added more than was allowed for. Lower max_size_mb, or give the chosen recipe.yaml instead.",
    "stable": "It is held back. Look at what changed, or raise that margin if you accept the loss.",
    "device": "The host runs the file, so look first at what this device lacks.",
    "speed": "Try `pteline tune` or fewer bits, or move the limit if you accept this speed.",
    "lab": "The model is not at fault. Repair the lab, and run again.",
    "no_device": "Run again once a device is there, or remove require_device.",
    "tokenizer": "A device would feed the model other tokens. Name a file that ExecuTorch reads in model.tokenizer.",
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


def judge(
    measured: Measurements,
    gates: Gates,
    overlap: float = 0.0,
    max_bytes: int | None = None,
    stable: Baseline | None = None,
    device: DeviceResult | None = None,
    device_gates: DeviceGates | None = None,
    tuning: Tuning | None = None,
) -> Verdict:
    device_gates = device_gates or DeviceGates()
    beside_stable = [
        at_most(limit.key, limit.what, getattr(measured.quality, limit.figure), limit.most, "stable")
        for limit in (stable.limits() if stable else [])
    ]
    checks = measured.build_checks
    if max_bytes:
        size = measured.program.size_bytes / 1e6
        checks = [*checks, at_most("max_size_mb", "the size in MB (max_size_mb)", size, max_bytes / 1e6, "size")]
    rungs = [
        Rung(name="transformers", title="transformers in float", status="reference"),
        _rung(
            "float",
            "our float graph",
            measured.float_graph,
            [logits_match("float_parity", "transformers", measured.float_graph, "checkpoint")],
        ),
        _rung("simulation", "the quantized simulation", measured.simulation, _quality(measured.simulation, gates)),
        _rung("host", "the .pte on the host", measured.host, checks + _quality(measured.host, gates) + beside_stable)
        if measured.host
        else _rung("host", "the .pte on the emulator", None, checks + beside_stable),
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
    warnings = [flattered] if overlap > _HARMLESS_OVERLAP else []
    if stable and not stable.is_comparable:
        warnings.append(f"Stable, version {stable.version}, was validated on other text, so no margin was applied.")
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
    )


def _rung(name: str, title: str, score: Score | None, checks: list[Check]) -> Rung:
    passed = all(check.passed for check in checks)
    return Rung(name=name, title=title, status="passed" if passed else "failed", score=score, checks=checks)


def _quality(score: Score, gates: Gates) -> list[Check]:
    return [
        at_most("max_kl", "KL to the float model (max_kl)", score.kl, gates.max_kl, "quantize"),
        at_most(
            "max_ppl_ratio", "the perplexity ratio (max_ppl_ratio)", score.ppl_ratio, gates.max_ppl_ratio, "quantize"
        ),
    ]
