"""The steps that a model with an encoder adds. The encoder's are keyed apart from the decoder's."""

from pteline.pipeline.request import Request, Target
from pteline.pipeline.step import JOBS, Step


def sample_steps(request: Request) -> dict[str, Step]:
    """By purpose."""
    return {
        source.purpose: Step(
            stage="calibrate",
            piece=f"{source.purpose}-media",
            target=None,
            function=f"{JOBS}.media:gather_media",
            settings={"checkpoint": request.checkpoint, "media": source},
            stays_here=True,
            uses_all_cores=True,
        )
        for source in ((request.media.calibration, request.media.validation) if request.media else ())
    }


def encoder_steps(request: Request, target: Target, samples: dict[str, Step]) -> list[Step]:
    """Quantizing it and lowering it."""
    if not (plan := target.encoder):
        return []
    jobs = target.backend.encoder_jobs(target.options, request.checkpoint.preprocessing)
    quantized = Step(
        stage="quantize",
        piece="encoder",
        target=target.name,
        function=jobs.quantize.function,
        settings={"encodings": plan.encodings, **_basis(request, target), **jobs.quantize.settings},
        needs={"media": samples["calibration"]} if plan.is_calibrated else {},
        uses_all_cores=True,
        disk_bytes=2 * plan.stored_bytes,
    )
    lowered = Step(
        stage="lower",
        piece="encoder",
        target=target.name,
        function=jobs.lower.function,
        settings={"spec": request.checkpoint.spec, **jobs.lower.settings, **target.tool_versions},
        needs={"quantized": quantized},
        is_output=False,
        disk_bytes=plan.stored_bytes,
    )
    return [quantized, lowered]


def media_ladder_step(request: Request, target: Target, needs: dict[str, Step]) -> Step:
    job = target.backend.encoder_jobs(target.options, request.checkpoint.preprocessing).measure
    return Step(
        stage="validate",
        piece="media",
        target=target.name,
        function=job.function,
        settings={**_basis(request, target), **job.settings},
        needs=needs,
        uses_all_cores=True,
        is_output=False,
    )


def media_gates(request: Request, target: Target) -> dict[str, object]:
    """What the gates step needs to know."""
    if not (target.encoder and request.media):
        return {}
    plan = target.encoder
    return {"encoder": plan.encodings, "encoder_max_kl": plan.max_kl, "shared_media": request.media.shared_files}


def _basis(request: Request, target: Target) -> dict[str, object]:
    """The encoder writes into the decoder's residual, and so has to follow its rotation."""
    seed = request.config.calibration.seed if target.encodings.rotated else None
    return {"checkpoint": request.checkpoint, "rotation_seed": seed}
