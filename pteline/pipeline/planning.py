"""What a run would do, and what it would need."""

from collections.abc import Iterable
from math import ceil

from pteline.cache.slots import available_cores, machine_memory
from pteline.cache.step import STAGES, Step
from pteline.data.rendering import Survey
from pteline.device.tuning import Setting
from pteline.errors import DiskFullError
from pteline.ir.lookahead import Lookahead
from pteline.model.graphs import parameter_count
from pteline.pipeline.execution import reference_name
from pteline.pipeline.peak_memory import check_memory, peak_bytes
from pteline.quant.effort import EFFORTS, Effort, estimated_core_seconds
from pteline.quant.encodings import Precision, precisions_of
from pteline.quant.recipe import Gates
from pteline.records import Record
from pteline.request.resolving import Request, Target
from pteline.stages import memory
from pteline.stages.in_order import list_steps
from pteline.store.artifacts import Artifact
from pteline.store.bundle import AdapterOrigin

_CORE_SCALING = 0.7
_DISK_MARGIN = 20_000_000


class StagePlan(Record):
    cached: bool
    reasons: list[str]


class ShardPlan(Record):
    first_layer: int
    last_layer: int
    weight_bytes: int


class TargetPlan(Record):
    backend: str
    quantization: str
    max_seq_len: int
    prefill_ar_len: int
    lookahead: Lookahead | None
    candidates: list[Setting]  # under `prefill_ar_len: auto`, what a device will choose from
    device: str | None
    gates: Gates
    min_pass_rate: float | None
    effort: str
    quantize_seconds: dict[str, int]  # a rough guess for each effort
    precision: list[Precision]  # empty under max_size_mb, where quantize chooses
    shards: list[ShardPlan]
    file_bytes: int
    kv_cache_bytes: int
    peak_memory_bytes: int
    stages: dict[str, StagePlan]
    unavailable: str | None  # why this machine cannot build the target
    warnings: list[str]


class Plan(Record):
    name: str
    parameters: int
    layers: int
    disk_bytes: int
    origins: dict[str, str]  # in words
    adapter: AdapterOrigin | None
    channel: str
    data: dict[str, Survey]
    targets: dict[str, TargetPlan]


def make_plan(request: Request, jobs: int | None = None) -> Plan:
    reasons = reasons_to_run(request)
    spec, jobs = request.checkpoint.spec, jobs or available_cores()
    return Plan(
        name=request.config.name,
        parameters=parameter_count(spec),
        layers=spec.num_hidden_layers,
        disk_bytes=_disk_bytes(reasons),
        origins=request.origins,
        adapter=request.inputs.adapter,
        channel=request.channel,
        data=request.surveys,
        targets={target.name: _target_plan(request, target, reasons, jobs) for target in request.targets},
    )


def check_room(request: Request, stages: tuple[str, ...] = STAGES) -> None:
    """In memory and on disk."""
    steps = [result.step for result in list_steps(request)]
    if peak_bytes(request, steps, 1) > (request.config.max_memory or machine_memory()):
        sent = bool(request.config.dask)
        here = [step for step in reasons_to_run(request) if step.stays_here or not (sent and step.is_shared)]
        check_memory(request, [step for step in here if step.stage in stages])
    free = request.workspace.free_bytes()
    if free > _DISK_MARGIN + _disk_bytes(steps):
        return
    needed = _DISK_MARGIN + _disk_bytes(step for step in reasons_to_run(request) if step.stage in stages)
    if free < needed:
        raise DiskFullError(
            f"The disk is too full: this run needs about {needed / 1e6:.0f} MB in {request.workspace.root}, and "
            f"{free / 1e6:.0f} MB are free. Free some space, for example with `pteline gc`, or pass --workspace."
        )


def _disk_bytes(steps: Iterable[Step]) -> int:
    return sum(step.disk_bytes for step in steps)


def reasons_to_run(request: Request) -> dict[Step, str]:
    """Return the steps that a run would not reuse, each with its reason."""
    outdated = set()

    def find(step: Step) -> Artifact | None:
        if (artifact := _reusable(request, step, step.key)) and not step.still_holds(artifact):
            outdated.add(step)
        return None if step in outdated else artifact

    def reason(step: Step) -> str:
        if step not in outdated:
            return _why(request, step)
        return (
            "the release is missing, damaged or not the latest" if step.stage == "publish" else "no device has run it"
        )

    return {result.step: reason(result.step) for result in list_steps(request, find) if not result.artifact}


def _reusable(request: Request, step: Step, key: str) -> Artifact | None:
    """One in the shared store is taken at its record's word, and not fetched."""
    if artifact := request.workspace.artifacts.find(key):
        return artifact
    record = request.shared.record(key) if request.shared and step.is_shared else None
    return Artifact(key, request.workspace.artifacts.root / key, record.files) if record else None


def _why(request: Request, step: Step) -> str:
    previous = request.workspace.reference(reference_name(request, step))
    if previous is None:
        return "never built"
    changed = [name for name, digest in step.ingredients.items() if previous.ingredients.get(name) != digest]
    if changed:
        return f"{', '.join(changed)} changed"
    waiting = [result.step.stage for result in step.inputs if not result.artifact]
    if not waiting:
        return "its artifact is missing or damaged"
    latest = max(waiting, key=STAGES.index)
    return "" if latest == step.stage else f"follows {latest}"


def _quantize_seconds(request: Request, target: Target, effort: Effort) -> int:
    methods = request.methods(target, effort)
    methods = methods.model_copy(update={"tokens": request.tokens_there("calibration", methods.tokens)})
    work = estimated_core_seconds(methods, parameter_count(request.checkpoint.spec))
    return ceil(work / available_cores() ** _CORE_SCALING) if target.encodings.weights else 0


def _target_plan(request: Request, target: Target, reasons: dict[Step, str], jobs: int) -> TargetPlan:
    spec, options = request.checkpoint.spec, target.options
    stages = {}
    for stage in STAGES:
        found = [why for step, why in reasons.items() if step.stage == stage and step.target in (None, target.name)]
        stages[stage] = StagePlan(
            cached=not found and not target.unavailable, reasons=[why for why in dict.fromkeys(found) if why]
        )
    steps = [result.step for result in list_steps(request) if result.step.target in (None, target.name)]
    return TargetPlan(
        backend=options.backend,
        quantization=options.quantization,
        max_seq_len=options.context,
        prefill_ar_len=options.chunk,
        lookahead=options.lookahead,
        candidates=[candidate.setting for candidate in target.candidates],
        device=options.device and str(options.device),
        gates=target.gates,
        min_pass_rate=target.min_pass_rate,
        effort=options.effort,
        quantize_seconds={effort: _quantize_seconds(request, target, effort) for effort in EFFORTS},
        precision=[]
        if target.budget.max_bytes
        else precisions_of(spec, target.encodings, target.media.encodings if target.media else None),
        shards=[
            ShardPlan(first_layer=s.start, last_layer=s.stop - 1, weight_bytes=s.weight_bytes) for s in target.shards
        ],
        file_bytes=target.file_bytes,
        kv_cache_bytes=memory.of_cache(spec, target),
        peak_memory_bytes=peak_bytes(request, steps, jobs),
        stages=stages,
        unavailable=target.unavailable and str(target.unavailable),
        warnings=request.warnings(target) + request.margin_warnings(target),
    )
