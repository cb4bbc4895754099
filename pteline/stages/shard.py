"""shard: for each run of layers, a folder with all that lowering it reads, and nothing else."""

from dataclasses import dataclass

from pteline.backends.sharding import cut_shard
from pteline.cache.step import Result, Step
from pteline.deferred import Job
from pteline.model.graphs import graph_of
from pteline.request.resolving import Target
from pteline.stages.quantize import Quantized
from pteline.stages.run import Run


@dataclass(frozen=True)
class Sharded:
    quantized: Quantized
    shards: list[Result]


def shard(run: Run, target: Target, quantized: Quantized) -> Sharded:
    """The shards of a file that is only timed count as part of `lower`."""
    graph, shards = graph_of(run.request.checkpoint.spec), []
    stage, piece = ("lower", f"{target.prefix}shard") if target.prefix else ("shard", "part")
    for number, each in enumerate(target.shards, start=1):
        job = Job(
            cut_shard, {"layers": (each.start, each.stop), "blocks": target.backend.shard_blocks(graph, each.layers)}
        )
        needs = {"quantized": quantized.decoder}
        step = Step(stage, f"{piece}-{number}", target.name, job, needs, is_output=not target.prefix, stays_here=True)
        shards.append(run.build(step))
    return Sharded(quantized, shards)
