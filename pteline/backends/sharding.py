"""Cutting a model's layers into runs of about equal bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pteline.backends.protocol import Backend, TargetOptions
from pteline.errors import InputError
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec
from pteline.quant.encodings import Encodings
from pteline.records import Stored

SHARD_FILE = "shard.json"


class Shard(Stored):
    start: int
    stop: int
    weight_bytes: int = 0  # for planning; a shard's file leaves it out

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)


def plan_shards(spec: ModelSpec, encodings: Encodings, backend: Backend[Any], options: TargetOptions) -> list[Shard]:
    """`num_sharding` shards, or as few as fit the backend's budget. The end shards hold the head and the embedding."""
    copies, count = backend.weight_copies(options), options.num_sharding
    sizes = {name: copies * sum(map(encodings.stored_bytes, parts)) for name, parts in encodings.blocks(spec).items()}
    costs = [size for name, size in sizes.items() if name not in (EMBEDDING, HEAD)]
    costs[0] += sizes[EMBEDDING] if EMBEDDING in backend.shard_blocks(spec, range(1)) else 0
    costs[-1] += sizes[HEAD]
    fewest = len(_fill(costs, backend.shard_budget(options)))
    runs = balanced_runs(costs, count or fewest)
    shards = [Shard(start=run.start, stop=run.stop, weight_bytes=sum(costs[run.start : run.stop])) for run in runs]
    largest = max(shard.weight_bytes for shard in shards)
    if limit := backend.check_shard(largest, options):
        can_fit = not backend.check_shard(max(costs), options)
        offer = f"Use {fewest} shards, or auto." if can_fit else "No split fits; use fewer bits or raise the budget."
        raise InputError(f"num_sharding: a shard would hold {largest / 1e6:.0f} MB, above {limit}. {offer}")
    return shards


def balanced_runs(costs: Sequence[int], count: int) -> list[range]:
    """Exactly `count` consecutive runs, with the largest as small as it can be."""
    limits = range(max(costs), sum(costs) + 1)
    limit = limits[bisect_left(limits, True, key=lambda limit: len(_fill(costs, limit)) <= count)]
    starts = _fill(costs, limit)
    while len(starts) < count:
        longest = max(_runs(starts, len(costs)), key=len)
        starts = sorted([*starts, longest[len(longest) // 2]])
    return _runs(starts, len(costs))


def _fill(costs: Sequence[int], limit: int) -> list[int]:
    """Where each run starts, if each takes all that fits."""
    starts, used = [0], 0
    for index, cost in enumerate(costs):
        if used and used + cost > limit:
            starts.append(index)
            used = 0
        used += cost
    return starts


def _runs(starts: list[int], end: int) -> list[range]:
    return [range(start, stop) for start, stop in pairwise([*starts, end])]
