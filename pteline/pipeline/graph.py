"""The six stages as steps: what each one reads, and so what makes it run again."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pteline.backends.protocol import TargetOptions
from pteline.errors import PtelineError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.model.spec import all_parts
from pteline.pipeline.device_steps import device_steps, is_chosen, tuning_steps
from pteline.pipeline.jobs.publish import RECEIPT_FILE
from pteline.pipeline.lowering_steps import lowering_steps, twin_steps
from pteline.pipeline.media_steps import encoder_steps, media_gates, media_ladder_step, sample_steps
from pteline.pipeline.request import Request, Target
from pteline.pipeline.step import JOBS, Step
from pteline.quant.methods import FISHER_TOKENS, TOKENS
from pteline.store.artifacts import Artifact
from pteline.store.bundle import OWN_RUNNER, Inputs
from pteline.store.margins import Margins, baseline_of
from pteline.store.publishing import Receipt, still_stands


def steps_of(request: Request) -> list[Step]:
    """Every step, each after those that it needs."""
    samples = sample_steps(request)
    statistics, reference = _shared_steps(request, samples)
    buildable = [target for target in request.targets if not target.unavailable]
    per_target = [
        step for target in buildable for step in _target_steps(request, target, statistics, reference, samples)
    ]
    building = [step for step in per_target if step.stage != "publish"]
    verdicts = tuple(step for step in building if step.piece == "gates" and request.config.publish.all_or_nothing)
    publishing = [replace(step, after=verdicts) for step in per_target if step.stage == "publish"]
    return [*samples.values(), statistics, reference, *building, *publishing] if buildable else []


def steps_of_tuning(request: Request, target: Target) -> list[Step]:
    """The last one chooses."""
    statistics, reference = _shared_steps(request, {})
    quantized = _quantize_step(request, target, statistics)
    return [statistics, reference, quantized, *tuning_steps(request, target, quantized, reference)]


def _shared_steps(request: Request, samples: dict[str, Step]) -> tuple[Step, Step]:
    checkpoint, calibration = request.checkpoint, request.config.calibration
    tokens = calibration.tokens or TOKENS["best"]
    statistics = Step(
        stage="calibrate",
        piece="statistics",
        target=None,
        function=f"{JOBS}.calibrate:gather_statistics",
        settings={
            "checkpoint": checkpoint,
            "calibration_text": request.calibration,
            "tokens": tokens,
            "seed": calibration.seed,
        },
        needs={"media": samples["calibration"]} if samples else {},
        uses_all_cores=True,
        # The backward pass keeps each layer's input on disk.
        disk_bytes=4 * min(tokens, FISHER_TOKENS) * checkpoint.spec.hidden_size * checkpoint.spec.num_hidden_layers,
    )
    if checkpoint.spec.traced:
        context = min(max(each.context for each in request.config.targets.values()), checkpoint.spec.longest_context)
        settings = {
            "checkpoint": checkpoint,
            "calibration_text": request.calibration,
            "tokens": tokens,
            "context": context,
        }
        size = 4 * sum(part.size for part in all_parts(checkpoint.spec))
        statistics = replace(
            statistics, piece="graph", function=f"{JOBS}.trace:trace_model", settings=settings, disk_bytes=size
        )
    reference = Step(
        stage="calibrate",
        piece="reference",
        target=None,
        function=f"{JOBS}.reference:score_reference",
        settings={"checkpoint": checkpoint, "validation_text": request.validation, "tokens": request.validation_tokens},
        uses_all_cores=True,
    )
    return statistics, reference


def _quantize_step(request: Request, target: Target, statistics: Step) -> Step:
    is_traced = bool(request.checkpoint.spec.traced)
    sizing = {"choices": target.choices, "size_limit": target.budget if target.budget.max_bytes else None}
    return Step(
        stage="quantize",
        piece="",
        target=target.name,
        function="pteline.quant.graph_quantizer:quantize_graph" if is_traced else target.backend.quantize_function,
        settings={
            "checkpoint": request.checkpoint,
            "encodings": target.encodings,
            "methods": request.methods(target),
            **({} if is_traced else sizing),
        },
        needs={"statistics": statistics},
        resumes=not is_traced,
        uses_all_cores=True,
        disk_bytes=2 * target.file_bytes if target.encodings.weights else target.file_bytes,
    )


def _target_steps(
    request: Request, target: Target, statistics: Step, reference: Step, samples: dict[str, Step]
) -> Iterator[Step]:
    yield (quantized := _quantize_step(request, target, statistics))
    earlier = {"quantized": quantized, "statistics": statistics, "reference": reference}
    if not target.candidates:
        yield from _release_steps(request, target, earlier, Step, samples)
        return
    yield from (tuning := tuning_steps(request, target, quantized, reference))
    for candidate in target.candidates:
        new = partial(Step, only_if=(tuning[-1], partial(is_chosen, target, candidate)))
        yield from _release_steps(request, candidate, earlier | {"tuned": tuning[-1]}, new, samples)


def _release_steps(
    request: Request, target: Target, earlier: dict[str, Step], new: Callable[..., Step], samples: dict[str, Step]
) -> Iterator[Step]:
    quantized, reference = earlier["quantized"], earlier["reference"]
    yield from (encoder := encoder_steps(request, target, samples))
    lowered_encoder = encoder[-1] if encoder else None
    yield from (lowering := lowering_steps(request, target, quantized, new, encoder=lowered_encoder))
    yield from (twin := twin_steps(request, target, quantized, lowering, new, lowered_encoder))
    models = {"model": lowering[-1]} | ({"twin": twin[-1]} if twin else {})
    measure = target.backend.measure_job(target.options)
    traced = {"traced": earlier["statistics"]} if request.checkpoint.spec.traced else {}
    # No recipe changes this one, and targets with one context share its result.
    context = new(
        stage="validate",
        piece="context",
        target=target.name,
        function="pteline.evaluation.context:score_float_graph",
        settings={"checkpoint": request.checkpoint, "context": target.options.context},
        needs={"reference": reference, **traced},
        uses_all_cores=True,
        is_output=False,
    )
    yield context
    measured = new(
        stage="validate",
        piece="ladder",
        target=target.name,
        function=measure.function,
        settings={"checkpoint": request.checkpoint, **measure.settings},
        needs={"reference": reference, "context": context, "quantized": quantized, **models},
        uses_all_cores=True,
        is_output=False,
    )
    yield measured
    yield from (on_device := device_steps(request, target, quantized, reference, models, measured, new))
    needs = earlier | {"measured": measured} | ({"on_device": on_device[-1]} if on_device else {})
    if encoder:
        reads = {"reference": reference, "media": samples["validation"], "quantized": quantized, "encoder": encoder[0]}
        needs["media_measured"] = media_ladder_step(request, target, reads | models)
        yield needs["media_measured"]
    yield (judged := _gates_step(request, target, needs, new))
    stand_ins = {"quantized": quantized} if target.backend.simulate_function else {}
    yield _publish_step(request, target, {**models, **stand_ins, "judged": judged, "reference": reference}, new)


def _gates_step(request: Request, target: Target, needs: dict[str, Step], new: Callable[..., Step]) -> Step:
    """Apart from the ladder, so that changing a gate measures nothing again."""

    def rejection(artifact: Artifact) -> str | None:
        verdict = Verdict.read(artifact.folder / VERDICT_FILE)
        return None if verdict.passed else verdict.message

    margins = Margins.within(request.config.publish.model_dump())
    runner = target.runner
    facts = {
        "Context": f"{target.options.context} tokens, prefilled {target.options.chunk} at a time",
        "Runner"
        if runner.name == OWN_RUNNER
        else "Stock runner": f"{runner.name}, ExecuTorch {runner.release}, with the command in manifest.json",
        **target.tool_versions,
        "Checkpoint digest": request.checkpoint.digest,
    }
    return new(
        stage="validate",
        piece="gates",
        target=target.name,
        function=f"{JOBS}.judge:apply_gates",
        settings={
            "gates": target.gates,
            "device_gates": target.device_gates,
            "stable": target.stable and baseline_of(target.stable, margins, request.validation_digest),
            "title": f"{request.config.name}: {target.name}",
            "budget": target.budget,
            "spec": request.checkpoint.spec,
            "facts": facts,
            "warnings": request.warnings(target),
            **media_gates(request, target),
        },
        needs=needs,
        # For the comparison with the latest release. In the key, publishing would outdate its own report.
        unkeyed={"releases": target.releases.location, "inputs": _inputs(request), "options": _resolved(target)},
        rejection=rejection,
    )


def _publish_step(request: Request, target: Target, needs: dict[str, Step], new: Callable[..., Step]) -> Step:
    def is_published(artifact: Artifact) -> bool:
        try:
            return still_stands(target.releases, Receipt.read(artifact.folder / RECEIPT_FILE))
        except PtelineError:
            return False  # the job will say what is wrong with the store

    config, checkpoint = request.config, request.checkpoint
    return new(
        stage="publish",
        piece="",
        target=target.name,
        function=f"{JOBS}.publish:publish",
        settings={
            "name": config.name,
            "target": target.name,
            "checkpoint": checkpoint,
            "tool_versions": target.tool_versions,
            "runner": target.runner,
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
    return target.options.model_copy(update=target.gates.model_dump() | target.device_gates.model_dump())


def _inputs(request: Request) -> Inputs:
    checkpoint = request.checkpoint
    return Inputs(
        source=request.config.model.source,
        repo=request.config.model.repo,
        revision=request.commit,
        checkpoint=checkpoint.digest,
        checkpoint_files=checkpoint.files,
        calibration_text=request.calibration_digest,
        validation_text=request.validation_digest,
    )
