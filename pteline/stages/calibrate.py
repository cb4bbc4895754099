"""calibrate: measure the float model, and take transformers' scores. Every target shares both."""

from dataclasses import dataclass, replace

from pteline.cache.step import Result, Step
from pteline.deferred import Job, deferred_imports
from pteline.media.samples import MediaSource
from pteline.model.describing import describing
from pteline.model.graphs import parameter_count
from pteline.quant.effort import FISHER_TOKENS, TOKENS
from pteline.request.resolving import Target
from pteline.stages import memory
from pteline.stages.run import Run

with deferred_imports():
    from pteline.evaluation.media_reference import gather_media
    from pteline.evaluation.reference import score_reference
    from pteline.evaluation.replying import reply_in_float
    from pteline.quant.calibration import gather_fisher, gather_statistics


@dataclass(frozen=True)
class Calibration:
    statistics: Result | None  # only if a target needs them
    fisher: dict[int, Result]  # by the tokens of the pass
    described: Result | None  # the graph, of a model that needs a job for it
    media: Result | None

    def used_by(self, target: Target) -> "Calibration":
        """What another target needs must not change this one's key."""
        return self if target.needs_statistics else replace(self, statistics=None)


@dataclass(frozen=True)
class FloatScores:
    text: Result
    media: Result | None
    replies: Result | None  # to the examples


def calibrate(run: Run) -> Calibration:
    request, spec = run.request, run.request.checkpoint.spec
    context, described = min(max(each.context for each in request.config.targets.values()), spec.longest_context), None
    if job := describing(request.checkpoint, context):
        needed, size = memory.of_reference(request), 4 * parameter_count(spec)
        step = Step("calibrate", "graph", None, job, memory_bytes=needed, disk_bytes=size, uses_all_cores=True)
        described = run.build(step)
    media = _media(run, request.media.calibration) if request.media else None
    tokens, statistics, fisher = request.config.calibration.tokens or TOKENS["best"], None, {}
    seed = request.config.calibration.seed

    def build(piece: str, job: Job, size: int = 0, **needs: Result | None) -> Result:
        job, needed = job.with_settings(checkpoint=request.checkpoint), memory.of_calibrating(request)
        needs["described"] = described
        return run.build(
            Step("calibrate", piece, None, job, needs, memory_bytes=needed, disk_bytes=size, uses_all_cores=True)
        )

    if any(target.needs_statistics for target in request.buildable):
        job = Job(gather_statistics, {"calibration_text": request.calibration, "tokens": tokens, "seed": seed})
        statistics = build("statistics", job, media=media)
    for length in sorted({target.fisher_tokens for target in request.buildable} - {0}):
        # The backward pass keeps each layer's input on disk.
        size = 4 * min(tokens, length) * spec.hidden_size * spec.num_hidden_layers
        piece, job = "long-" * (length > FISHER_TOKENS) + "fisher", Job(gather_fisher, {"seed": seed, "tokens": length})
        fisher[length] = build(piece, job, size, statistics=statistics)
    return Calibration(statistics, fisher, described, media)


def take_reference(run: Run) -> FloatScores:
    request = run.request
    settings = {
        "checkpoint": request.checkpoint,
        "validation_text": request.validation,
        "tokens": request.validation_tokens,
    }
    job, needed = Job(score_reference, settings), memory.of_reference(request)
    text = run.build(Step("calibrate", "reference", None, job, memory_bytes=needed, uses_all_cores=True))
    media, replies = _media(run, request.media.validation) if request.media else None, None
    if examples := request.examples:
        job = Job(reply_in_float, {"checkpoint": request.checkpoint, "prompts": examples.prompts})
        needed = memory.of_float_replies(request)
        replies = run.build(Step("calibrate", "examples", None, job, memory_bytes=needed, uses_all_cores=True))
    return FloatScores(text, media, replies)


def _media(run: Run, source: MediaSource) -> Result:
    job, needed = (
        Job(gather_media, {"checkpoint": run.request.checkpoint, "media": source}),
        memory.of_reference(run.request),
    )
    piece = f"{source.purpose}-media"
    return run.build(Step("calibrate", piece, None, job, memory_bytes=needed, uses_all_cores=True, stays_here=True))
