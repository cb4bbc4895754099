"""The steps from quantized weights to a file."""

from collections.abc import Callable
from functools import partial

from pteline.backends.protocol import TargetOptions
from pteline.pipeline.request import Request, Target
from pteline.pipeline.step import JOBS, Step


def lowering_steps(
    request: Request,
    target: Target,
    quantized: Step,
    new: Callable[..., Step] = Step,
    prefix: str = "",
    encoder: Step | None = None,
) -> list[Step]:
    """Cutting and lowering each shard, and last their assembly. A prefix marks a file that is only timed."""
    cuts = [
        new(
            stage="lower" if prefix else "shard",
            piece=f"{prefix}{'shard' if prefix else 'part'}-{number}",
            target=target.name,
            function=f"{JOBS}.shard:cut_shard",
            settings={
                "layers": (shard.start, shard.stop),
                "blocks": target.backend.shard_blocks(request.checkpoint.spec, shard.layers),
            },
            needs={"quantized": quantized},
            stays_here=True,
            is_output=not prefix,
        )
        for number, shard in enumerate(target.shards, start=1)
    ]
    return [
        *cuts,
        *_compiling_steps(
            request, target, target.options, quantized, cuts, partial(new, stage="lower"), prefix, encoder
        ),
    ]


def twin_steps(
    request: Request,
    target: Target,
    quantized: Step,
    lowering: list[Step],
    new: Callable[..., Step],
    encoder: Step | None = None,
) -> list[Step]:
    """Of the file that is validated in place of one which the host cannot run."""
    options, cuts = target.backend.host_twin(target.options), lowering[: len(target.shards)]
    return (
        _compiling_steps(request, target, options, quantized, cuts, partial(new, stage="validate"), "twin-", encoder)
        if options
        else []
    )


def _compiling_steps(
    request: Request,
    target: Target,
    options: TargetOptions,
    quantized: Step,
    cuts: list[Step],
    new: Callable[..., Step],
    prefix: str,
    encoder: Step | None,
) -> list[Step]:
    spec, backend = request.checkpoint.spec, target.backend
    lower, assemble = backend.lower_job(options, spec), backend.assemble_job(options)
    growth = backend.weight_copies(options) // backend.weight_copies(target.options)
    lowered = [
        new(
            piece=f"{prefix}part-{number}",
            target=target.name,
            function=lower.function,
            settings={"spec": spec, **lower.settings, **target.tool_versions},
            needs={"shard": cut},
            is_output=False,
            disk_bytes=growth * shard.weight_bytes,
        )
        for number, (cut, shard) in enumerate(zip(cuts, target.shards, strict=True), start=1)
    ]
    media = backend.encoder_jobs(options, request.checkpoint.preprocessing).for_assembly if encoder else {}
    checkpoint = {"checkpoint": request.checkpoint} if assemble.takes_checkpoint else {}
    assembly = new(
        piece=f"{prefix}assembly",
        target=target.name,
        function=assemble.function,
        settings={"spec": spec, "tokens": request.checkpoint.tokens, **assemble.settings, **media, **checkpoint},
        needs={"quantized": quantized, "lowered": lowered} | ({"encoder": encoder} if encoder else {}),
        is_output=not prefix,
        disk_bytes=growth * target.file_bytes,
    )
    return [*lowered, assembly]
