"""The steps that run files on a device: the ladder's last rung, and tuning."""

from collections.abc import Callable
from functools import partial

from pteline.device.options import Benchmark, DeviceChoice
from pteline.device.orders import Need
from pteline.device.results import RESULTS_FILE, DeviceResults
from pteline.device.tuning import TUNING_FILE, Tuning
from pteline.lab.host import host_offer
from pteline.pipeline.lowering_steps import lowering_steps
from pteline.pipeline.request import Request, Target
from pteline.pipeline.step import JOBS, Step
from pteline.store.artifacts import Artifact

_EMULATED_TOKENS = 4
_LAB_SECONDS = 12 * 3600  # a lab has its own deadlines, and its lease shows that it is alive


def need_of(target: Target) -> Need:
    """Tuning with no `device` uses this machine, unless that could only emulate the file."""
    choice = target.options.device or DeviceChoice(local=not target.runner.soc)
    return Need(choice=choice, runner=target.runner.without_example(), tools=target.tool_versions)


def device_steps(
    request: Request,
    target: Target,
    quantized: Step,
    reference: Step,
    models: dict[str, Step],
    measured: Step,
    new: Callable[..., Step],
) -> list[Step]:
    if not target.options.device:
        return []
    model = models.get("twin", models["model"]) if need_of(target).is_emulated else models["model"]
    new = partial(new, stage="validate")
    return _running_steps(request, target, quantized, reference, {"model": model}, new, {"measured": measured})


def tuning_steps(request: Request, target: Target, quantized: Step, reference: Step) -> list[Step]:
    builds = {
        candidate.setting.label: lowering_steps(request, candidate, quantized, prefix=f"{candidate.setting.label}-")
        for candidate in target.candidates
    }
    models = {label: steps[-1] for label, steps in builds.items()}
    running = _running_steps(request, target, quantized, reference, models, partial(Step, stage="lower"), {})
    choice = Step(
        stage="lower",
        piece="choice",
        target=target.name,
        function=f"{JOBS}.choose:choose_candidate",
        settings={"title": f"{request.config.name}: {target.name}", "settings": [c.setting for c in target.candidates]},
        needs={"measured": running[-1]},
        is_output=False,
    )
    return [*(step for steps in builds.values() for step in steps), *running, choice]


def is_chosen(target: Target, candidate: Target, choice: Artifact) -> bool:
    """If nothing was timed, the candidate nearest to the default is."""
    if best := Tuning.read(choice.folder / TUNING_FILE).best:
        return candidate.setting.label == best.label
    return candidate is min(target.candidates, key=lambda other: abs(other.options.chunk - target.options.chunk))


def _running_steps(
    request: Request,
    target: Target,
    quantized: Step,
    reference: Step,
    models: dict[str, Step],
    new: Callable[..., Step],
    ladder: dict[str, Step],
) -> list[Step]:
    need, simulate = need_of(target), target.backend.simulate_function
    benchmark = Benchmark(new_tokens=_EMULATED_TOKENS) if need.is_emulated else target.options.benchmark
    script = new(
        piece="prompts",
        target=target.name,
        function=f"{JOBS}.prompts:write_script",
        settings={
            "checkpoint": request.checkpoint,
            "prompt_tokens": benchmark.prompt_tokens,
            "context": target.options.context,
        },
        needs={"reference": reference},
        is_output=False,
    )
    on_device = new(
        piece="device",
        target=target.name,
        function="pteline.flows.device_job:run_on_device",
        settings={
            "checkpoint": request.checkpoint,
            "simulate": simulate,
            "context": target.options.context,
            "need": need,
            "benchmark": benchmark,
            "labels": list(models),
            "machine": str(host_offer("")) if need.choice.local else "",
        },
        needs={
            "models": list(models.values()),
            "script": script,
            "reference": reference,
            "quantized": quantized,
            **ladder,
        },
        unkeyed={
            "title": f"{request.config.name} {target.name}",
            "remote": request.config.publish.remote or str(request.workspace.releases),
            "has_server": request.has_server,
            "gates": target.gates,
        },
        uses_all_cores=need.choice.local,
        waiting_seconds=0 if need.choice.local else need.choice.timeout + _LAB_SECONDS,
        is_output=False,
        still_holds=lambda artifact: DeviceResults.read(artifact.folder / RESULTS_FILE).are_worth_keeping,
    )
    return [script, on_device]
