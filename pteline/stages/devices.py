"""Running files on a device: the ladder's last rung, and choosing among a target's candidates."""

from dataclasses import replace

from pteline.cache.step import Result, Step
from pteline.deferred import Job, deferred_imports
from pteline.device.options import Benchmark, DeviceChoice
from pteline.device.orders import Need
from pteline.device.results import RESULTS_FILE, DeviceResults
from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.lab.host import host_offer
from pteline.request.resolving import Target
from pteline.stages import memory
from pteline.stages.calibrate import FloatScores
from pteline.stages.lower import Lowered
from pteline.stages.run import Run

with deferred_imports():
    from pteline.evaluation.choosing import choose_candidate
    from pteline.evaluation.device_prompts import write_script
    from pteline.stages.device_job import run_on_device

_EMULATED_TOKENS = 4
_LAB_SECONDS = 12 * 3600  # a lab has its own deadlines, and its lease shows that it is alive


def need_of(target: Target) -> Need:
    """Tuning with no `device` uses this machine, unless that could only emulate the file."""
    choice = target.options.device or DeviceChoice(local=not target.runner.soc)
    return Need(choice=choice, runner=target.runner.without_example(), tools=target.tool_versions)


def choose(run: Run, target: Target, reference: FloatScores, files: list[Lowered]) -> Result:
    """Time the file of each candidate, and choose the fastest."""
    settings = [candidate.setting for candidate in target.candidates]
    timed = try_on_device(run, target, "lower", reference, dict(zip((s.label for s in settings), files, strict=True)))
    job = Job(choose_candidate, {"title": f"{run.request.config.name}: {target.name}", "settings": settings})
    return run.build(Step("lower", "choice", target.name, job, {"measured": timed}, is_output=False))


def chosen(target: Target, choice: Result | None) -> Target:
    """Return the candidate to release. If nothing was timed, that is the nearest to the default."""
    best = choice and choice.artifact and Tuning.read(choice.artifact.folder / TUNING_FILE).best
    chunk, lookahead = target.options.chunk, target.options.lookahead
    nearest = min(target.candidates, key=lambda c: (abs(c.options.chunk - chunk), c.options.lookahead != lookahead))
    return replace(next((c for c in target.candidates if best and c.setting.label == best.label), nearest), prefix="")


def try_on_device(
    run: Run,
    target: Target,
    stage: str,
    reference: FloatScores,
    files: dict[str, Lowered],
    ladder: Result | None = None,
) -> Result:
    request, need, simulation = run.request, need_of(target), target.backend.simulation
    benchmark = Benchmark(new_tokens=_EMULATED_TOKENS) if need.is_emulated else target.options.benchmark
    shared = {"checkpoint": request.checkpoint, "context": target.options.context}
    job = Job(write_script, shared | {"prompt_tokens": benchmark.prompt_tokens})
    script = run.build(Step(stage, "prompts", target.name, job, {"reference": reference.text}, is_output=False))
    settings = {
        "simulate": simulation and simulation.function,
        "need": need,
        "benchmark": benchmark,
        "labels": list(files),
        "flags": {candidate.setting.label: candidate.runner.flags for candidate in target.candidates},
    }
    step = Step(
        stage,
        "device",
        target.name,
        Job(run_on_device, shared | settings),
        {
            "models": [file.model for file in files.values()],
            "script": script,
            "reference": reference.text,
            "quantized": next(iter(files.values())).quantized.decoder,
            "measured": ladder,
        },
        unkeyed={
            "title": f"{request.config.name} {target.name}",
            "remote": request.config.publish.remote or str(request.workspace.releases),
            "dispatch": run.dispatch,
            "gates": target.gates,
        },
        versions={"machine": str(host_offer("")) if need.choice.local else ""},  # one host's times serve no other
        memory_bytes=memory.of_validating(request, target) * need.choice.local,
        uses_all_cores=need.choice.local,
        waiting_seconds=0 if need.choice.local else need.choice.timeout + _LAB_SECONDS,
        is_output=False,
        still_holds=lambda artifact: DeviceResults.read(artifact.folder / RESULTS_FILE).are_worth_keeping,
    )
    return run.build(step)
