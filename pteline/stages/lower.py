"""lower: compile each shard, and assemble `model.pte` from the results."""

from dataclasses import dataclass

from pteline.cache.step import Result, Step
from pteline.request.resolving import Target
from pteline.stages import memory
from pteline.stages.quantize import Quantized
from pteline.stages.run import Run
from pteline.stages.shard import Sharded


@dataclass(frozen=True)
class Lowered:
    quantized: Quantized
    model: Result


def lower_shard(run: Run, target: Target, sharded: Sharded, number: int) -> Result:
    """Shards are numbered from 1."""
    backend, shard = target.backend, target.shards[number - 1]
    step = Step(
        _stage_of(target),
        f"{target.prefix}part-{number}",
        target.name,
        backend.lower_job(target.options),
        {"shard": sharded.shards[number - 1]},
        versions=target.tool_versions,
        memory_bytes=backend.lowering_bytes(
            run.request.checkpoint.spec, target.options, shard.layers, shard.weight_bytes
        ),
        disk_bytes=target.growth * shard.weight_bytes,
        is_output=False,
    )
    return run.build(step)


def assemble(run: Run, target: Target, sharded: Sharded, parts: list[Result]) -> Lowered:
    checkpoint, quantized, encoder = run.request.checkpoint, sharded.quantized, None
    if target.media:
        job, needs = target.backend.lower_media_job(target.options), {"shard": quantized.media}
        size, versions = target.media.stored_bytes, target.tool_versions
        encoder = run.build(
            Step("lower", "encoder", target.name, job, needs, versions=versions, disk_bytes=size, is_output=False)
        )
    step = Step(
        _stage_of(target),
        f"{target.prefix}assembly",
        target.name,
        target.backend.assemble_job(target.options, checkpoint).with_settings(tokens=checkpoint.tokens),
        {"quantized": quantized.decoder, "lowered": parts, "encoder": quantized.media, "lowered_encoder": encoder},
        memory_bytes=memory.of_assembling(checkpoint.spec, target),
        disk_bytes=target.growth * target.file_bytes,
        is_output=not target.prefix,
    )
    return Lowered(quantized, run.build(step))


def _stage_of(target: Target) -> str:
    return "validate" if target.is_twin else "lower"
