"""Cutting a model's layers into runs of about equal bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from pteline.model.spec import EMBEDDING, HEAD, ModelSpec, blocks
from pteline.quant.encodings import Encodings
from pteline.records import Stored

SHARD_FILE = "shard.json"


class Shard(Stored):
    start: int
    stop: int
    weight_bytes: int

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)


def plan_shards(spec: ModelSpec, encodings: Encodings, count: int | None, budget: int) -> list[Shard]:
    """`count` shards, or as few as fit `budget`. The last also holds the head; the embedding is never lowered."""
    sizes = {name: sum(map(encodings.stored_bytes, parts)) for name, parts in blocks(spec).items()}
    costs = [size for name, size in sizes.items() if name not in (EMBEDDING, HEAD)]
    costs[-1] += sizes[HEAD]
    runs = balanced_runs(costs, count or len(_fill(costs, budget)))
    return [Shard(start=run.start, stop=run.stop, weight_bytes=sum(costs[run.start : run.stop])) for run in runs]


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
