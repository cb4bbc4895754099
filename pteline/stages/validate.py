"""validate: climb the ladder, try the file on any device, and apply the gates."""

from dataclasses import dataclass

from pteline.cache.step import Result, Step
from pteline.deferred import Job, deferred_imports
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.evaluation.task_sets import TaskGate
from pteline.request.resolving import Request, Target
from pteline.stages import memory
from pteline.stages.calibrate import FloatScores
from pteline.stages.devices import need_of, try_on_device
from pteline.stages.lower import Lowered
from pteline.stages.run import Run
from pteline.store.artifacts import Artifact
from pteline.store.bundle import EXAMPLES, OWN_RUNNER
from pteline.store.margins import Baseline, Margins

with deferred_imports():
    from pteline.evaluation.context import score_float_graph
    from pteline.evaluation.harness import score_tasks
    from pteline.evaluation.judging import apply_gates
    from pteline.evaluation.ladder import climb
    from pteline.evaluation.replying import reply_as_built


@dataclass(frozen=True)
class Validated:
    reference: FloatScores
    file: Lowered
    twin: Lowered | None
    verdict: Result


def validate(
    run: Run, target: Target, reference: FloatScores, file: Lowered, twin: Lowered | None, choice: Result | None
) -> Validated:
    """`twin` runs in place of a file that the host cannot load. A rejection is a GateError."""
    measured, on_device, quantized = _climb(run, target, reference, file, twin), None, file.quantized
    on_tasks = _try_tasks(run, target, file) | {"float_replies": reference.replies}
    if target.options.device:
        runnable = twin if twin and need_of(target).is_emulated else file
        on_device = try_on_device(run, target, "validate", reference, {"model": runnable}, measured)
    needs = {
        "quantized": quantized.decoder,
        "statistics": quantized.calibration.statistics,
        "reference": reference.text,
    }
    # Apart from the ladder, so that changing a gate measures nothing again.
    step = Step(
        "validate",
        "gates",
        target.name,
        _gates_job(run.request, target),
        needs | {"measured": measured, "on_device": on_device, "tuned": choice, **on_tasks},
        # For the comparison with the latest release. In the key, publishing would outdate its own report.
        unkeyed={
            "releases": target.releases.location,
            "inputs": run.request.inputs,
            "options": target.whole_options,
            "origins": run.request.origins,
        },
        rejection=_rejection,
    )
    return Validated(reference, file, twin, run.build(step))


def _climb(run: Run, target: Target, reference: FloatScores, file: Lowered, twin: Lowered | None) -> Result:
    request, quantized, bench = run.request, file.quantized, target.backend.bench(target.options)

    def build(piece: str, job: Job, needed: int, **needs: Result | None) -> Result:
        job, needs["reference"] = job.with_settings(checkpoint=request.checkpoint), reference.text
        return run.build(
            Step("validate", piece, target.name, job, needs, memory_bytes=needed, uses_all_cores=True, is_output=False)
        )

    # No recipe changes this one, and targets with one context share its result.
    job, needed = Job(score_float_graph, {"context": target.options.context}), memory.of_context(request, target)
    context = build("context", job, needed, described=quantized.calibration.described)
    settings = {"rotation_seed": request.rotation_seed(target)} if target.media else {}
    return build(
        "ladder",
        Job(climb, {"bench": bench.function, **bench.settings, **settings}),
        memory.of_validating(request, target),
        context=context,
        quantized=quantized.decoder,
        model=file.model,
        twin=twin.model if twin else None,
        encoder=quantized.media,
        media=reference.media,
    )


def _try_tasks(run: Run, target: Target, file: Lowered) -> dict[str, Result]:
    """The file answers the examples and takes the tasks. Where the host only emulates it, its simulation does."""
    request, simulation = run.request, target.backend.simulation

    def build(piece: str, job: Job) -> Result:
        job = job.with_settings(
            checkpoint=request.checkpoint, context=target.options.context, simulation=simulation and simulation.function
        )
        needs = {"model": file.model, "quantized": file.quantized.decoder}
        needed = max(memory.of_validating(request, target), memory.of_float_replies(request))
        return run.build(
            Step(
                "validate",
                piece,
                target.name,
                job,
                needs,
                memory_bytes=needed,
                uses_all_cores=True,
                is_output=False,
                stays_here=piece == "tasks",
            )
        )

    results = {}
    if request.examples:
        results["replies"] = build("examples", Job(reply_as_built, {"prompts": request.examples.prompts}))
    if request.tasks:
        results["task_scores"] = build("tasks", Job(score_tasks, {"tasks": request.tasks}))
    return results


def _gates_job(request: Request, target: Target) -> Job:
    runner, margins = target.runner, Margins.within(request.config.publish.model_dump())
    kind = "Runner" if runner.name == OWN_RUNNER else "Stock runner"
    facts = {
        "Context": f"{target.options.context} tokens, prefilled {target.options.chunk} at a time",
        kind: f"{runner.name}, ExecuTorch {runner.release}, with the command in manifest.json",
        **target.tool_versions,
        "Checkpoint digest": request.checkpoint.digest,
    }
    job = Job(apply_gates).with_settings(
        gates=target.gates,
        device_gates=target.device_gates,
        stable=target.stable and Baseline.of(target.stable, margins),
        task_gates={**request.config.validation.tasks, EXAMPLES: TaskGate(min=target.min_pass_rate)},
        examples=request.examples,
        validation_text=request.validation_digest,
        title=f"{request.config.name}: {target.name}",
        budget=target.budget,
        checkpoint=request.checkpoint,
        facts=facts,
        warnings=request.warnings(target),
    )
    if not ((plan := target.media) and request.media):
        return job
    return job.with_settings(
        encoder=plan.encodings, encoder_max_kl=plan.max_kl, shared_media=request.media.shared_files
    )


def _rejection(artifact: Artifact) -> str | None:
    verdict = Verdict.read(artifact.folder / VERDICT_FILE)
    return None if verdict.passed else verdict.message
