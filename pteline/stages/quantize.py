"""quantize: round the weights, and write the table of encodings. An encoder is keyed apart from the decoder."""

from dataclasses import dataclass

from pteline.cache.step import Result, Step
from pteline.request.resolving import Target
from pteline.stages import memory
from pteline.stages.calibrate import Calibration
from pteline.stages.run import Run


@dataclass(frozen=True)
class Quantized:
    calibration: Calibration
    decoder: Result
    media: Result | None


def quantize(run: Run, target: Target, calibration: Calibration) -> Quantized:
    request, media, calibration = run.request, None, calibration.used_by(target)
    job = target.backend.quantizing.with_settings(
        checkpoint=request.checkpoint,
        encodings=target.encodings,
        methods=request.methods(target),
        choices=target.choices,
        size_limit=target.budget if target.budget.max_bytes else None,
    )
    needed = memory.of_quantizing(request, target)
    decoder = run.build(
        Step(
            "quantize",
            "",
            target.name,
            job,
            {
                "statistics": calibration.statistics,
                "fisher": calibration.fisher.get(target.fisher_tokens),
                "described": calibration.described,
            },
            memory_bytes=needed,
            disk_bytes=2 * target.file_bytes if target.encodings.weights else target.file_bytes,
            uses_all_cores=True,
            resumes=True,
        )
    )
    if plan := target.media:
        job = target.backend.quantizing_media.with_settings(
            checkpoint=request.checkpoint, encodings=plan.encodings, rotation_seed=request.rotation_seed(target)
        )
        needs, sizes = {"media": calibration.media if plan.is_calibrated else None}, (needed, 2 * plan.stored_bytes)
        step = Step(
            "quantize",
            "encoder",
            target.name,
            job,
            needs,
            memory_bytes=sizes[0],
            disk_bytes=sizes[1],
            uses_all_cores=True,
        )
        media = run.build(step)
    return Quantized(calibration, decoder, media)
