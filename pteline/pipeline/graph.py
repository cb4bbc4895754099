"""The six stages as steps: what each one reads, and so what makes it run again."""

from collections.abc import Iterator
from dataclasses import replace

from pteline.backends.protocol import TargetOptions
from pteline.errors import PtelineError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.pipeline.jobs.publish import RECEIPT_FILE
from pteline.pipeline.request import Request, Target
from pteline.pipeline.step import Step
from pteline.quant.methods import SENSITIVITY_TOKENS, TOKENS
from pteline.store.artifacts import Artifact
from pteline.store.bundle import Inputs
from pteline.store.margins import Margins, baseline_of
from pteline.store.publishing import Receipt, still_stands

_JOBS = "pteline.pipeline.jobs"


def steps_of(request: Request) -> list[Step]:
    """Every step, each after those that it needs."""
    checkpoint, calibration = request.checkpoint, request.config.calibration
    tokens = calibration.tokens or TOKENS["best"]
    statistics = Step(
        stage="calibrate",
        piece="statistics",
        target=None,
        function=f"{_JOBS}.calibrate:gather_statistics",
        settings={
            "checkpoint": checkpoint,
            "calibration_text": request.calibration,
            "tokens": tokens,
            "seed": calibration.seed,
        },
        uses_all_cores=True,
        # The backward pass keeps each layer's input on disk.
        disk_bytes=4
        * min(tokens, SENSITIVITY_TOKENS)
        * checkpoint.spec.hidden_size
        * checkpoint.spec.num_hidden_layers,
    )
    reference = Step(
        stage="calibrate",
        piece="reference",
        target=None,
        function=f"{_JOBS}.reference:score_reference",
        settings={"checkpoint": checkpoint, "validation_text": request.validation},
        uses_all_cores=True,
    )
    buildable = [target for target in request.targets if not target.unavailable]
    per_target = [step for target in buildable for step in _target_steps(request, target, statistics, reference)]
    building = [step for step in per_target if step.stage != "publish"]
    verdicts = tuple(step for step in building if step.piece == "gates" and request.config.publish.all_or_nothing)
    publishing = [replace(step, after=verdicts) for step in per_target if step.stage == "publish"]
    return [statistics, reference, *building, *publishing] if buildable else []


def _target_steps(request: Request, target: Target, statistics: Step, reference: Step) -> Iterator[Step]:
    quantized = Step(
        stage="quantize",
        piece="",
        target=target.name,
        function=target.backend.quantize_function,
        settings={
            "checkpoint": request.checkpoint,
            "encodings": target.encodings,
            "methods": request.methods(target),
            "choices": target.choices,
            "size_limit": target.budget if target.budget.max_bytes else None,
        },
        needs={"statistics": statistics},
        uses_all_cores=True,
        disk_bytes=2 * target.file_bytes if target.encodings.weights else target.file_bytes,
    )
    yield quantized
    backend, spec = target.backend, request.checkpoint.spec
    cuts = [
        Step(
            stage="shard",
            piece=f"part-{number}",
            target=target.name,
            function=f"{_JOBS}.shard:cut_shard",
            settings={"layers": (shard.start, shard.stop), "blocks": backend.shard_blocks(spec, shard.layers)},
            needs={"quantized": quantized},
        )
        for number, shard in enumerate(target.shards, start=1)
    ]
    yield from cuts
    lowering = _lowering_steps(request, target, target.options, quantized, cuts)
    yield from lowering
    models = {"model": lowering[-1]}
    if twin_options := backend.host_twin(target.options):
        twin = _lowering_steps(request, target, twin_options, quantized, cuts, is_twin=True)
        yield from twin
        models["twin"] = twin[-1]
    measure = backend.measure_job(target.options)
    measured = Step(
        stage="validate",
        piece="ladder",
        target=target.name,
        function=measure.function,
        settings={"checkpoint": request.checkpoint, **measure.settings},
        needs={"reference": reference, "quantized": quantized, **models},
        uses_all_cores=True,
        is_output=False,
    )
    yield measured
    judged = _gates_step(
        request,
        target,
        {"measured": measured, "quantized": quantized, "statistics": statistics, "reference": reference},
    )
    yield judged
    stand_ins = {"quantized": quantized} if backend.simulate_function else {}
    yield _publish_step(request, target, {**models, **stand_ins, "judged": judged, "reference": reference})


def _lowering_steps(
    request: Request, target: Target, options: TargetOptions, quantized: Step, cuts: list[Step], is_twin: bool = False
) -> list[Step]:
    """A step for each shard, and then their assembly. A twin is built only to be validated."""
    spec, backend = request.checkpoint.spec, target.backend
    lower, assemble = backend.lower_job(options), backend.assemble_job(options)
    stage, prefix = ("validate", "twin-") if is_twin else ("lower", "")
    growth = backend.weight_copies(options) // backend.weight_copies(target.options)
    lowered = [
        Step(
            stage=stage,
            piece=prefix + cut.piece,
            target=target.name,
            function=lower.function,
            settings={"spec": spec, **lower.settings, **target.tool_versions},
            needs={"shard": cut},
            is_output=False,
            disk_bytes=growth * shard.weight_bytes,
        )
        for cut, shard in zip(cuts, target.shards, strict=True)
    ]
    assembly = Step(
        stage=stage,
        piece=f"{prefix}assembly",
        target=target.name,
        function=assemble.function,
        settings={"spec": spec, "tokens": request.checkpoint.tokens, **assemble.settings},
        needs={"quantized": quantized, "lowered": lowered},
        is_output=not is_twin,
        disk_bytes=growth * target.file_bytes,
    )
    return [*lowered, assembly]


def _gates_step(request: Request, target: Target, needs: dict[str, Step]) -> Step:
    """Apart from the ladder, so that changing a gate measures nothing again."""

    def rejection(artifact: Artifact) -> str | None:
        verdict = Verdict.read(artifact.folder / VERDICT_FILE)
        return None if verdict.passed else verdict.message

    margins = Margins.within(request.config.publish.model_dump())
    runner = target.backend.runner(target.options, request.checkpoint)
    facts = {
        "Context": f"{target.options.context} tokens, prefilled {target.options.chunk} at a time",
        "Stock runner": f"{runner.name}, ExecuTorch {runner.release}: {runner.command}",
        **target.tool_versions,
        "Checkpoint digest": request.checkpoint.digest,
    }
    return Step(
        stage="validate",
        piece="gates",
        target=target.name,
        function=f"{_JOBS}.judge:apply_gates",
        settings={
            "gates": target.gates,
            "stable": target.stable and baseline_of(target.stable, margins, request.validation.digest),
            "title": f"{request.config.name}: {target.name}",
            "budget": target.budget,
            "spec": request.checkpoint.spec,
            "facts": facts,
        },
        needs=needs,
        # For the comparison with the latest release. In the key, publishing would outdate its own report.
        unkeyed={"releases": target.releases.location, "inputs": _inputs(request), "options": _resolved(target)},
        rejection=rejection,
    )


def _publish_step(request: Request, target: Target, needs: dict[str, Step]) -> Step:
    def is_published(artifact: Artifact) -> bool:
        try:
            return still_stands(target.releases, Receipt.read(artifact.folder / RECEIPT_FILE))
        except PtelineError:
            return False  # the job will say what is wrong with the store

    config, checkpoint = request.config, request.checkpoint
    return Step(
        stage="publish",
        piece="",
        target=target.name,
        function=f"{_JOBS}.publish:publish",
        settings={
            "name": config.name,
            "target": target.name,
            "checkpoint": checkpoint,
            "tool_versions": target.tool_versions,
            "runner": target.backend.runner(target.options, request.checkpoint),
        },
        needs=needs,
        unkeyed={
            "releases": target.releases.location,
            "kept": request.workspace.kept / config.name / target.name,
            "project": config.folder,
            "config": config.model_copy(update={"targets": {target.name: _resolved(target)}}),
            "inputs": _inputs(request),
        },
        disk_bytes=0 if config.publish.remote and target.releases.folder else target.file_bytes,
        still_holds=is_published,
    )


def _resolved(target: Target) -> TargetOptions:
    return target.options.model_copy(update=target.gates.model_dump())


def _inputs(request: Request) -> Inputs:
    checkpoint = request.checkpoint
    return Inputs(
        source=request.config.model.source,
        repo=request.config.model.repo,
        revision=request.commit,
        checkpoint=checkpoint.digest,
        checkpoint_files=checkpoint.files,
        calibration_text=request.calibration.digest,
        validation_text=request.validation.digest,
    )
