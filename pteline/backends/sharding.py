"""Cutting a model's layers into runs of about equal bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.errors import InputError
from pteline.files import link_or_copy
from pteline.ir.graph import GRAPH_FILE, Block, Graph
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.records import Stored

SHARD_FILE = "shard.json"


class Shard(Stored):
    start: int
    stop: int
    weight_bytes: int = 0  # for planning; a shard's file leaves it out

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)


def blocks_in(shard: Path, graph: Graph) -> list[Block]:
    """Return those that a shard's folder is to lower. A folder of the quantize stage has all."""
    return graph.blocks_around(Shard.read(shard / SHARD_FILE).layers) if (shard / SHARD_FILE).exists() else graph.blocks


def plan_shards(graph: Graph, encodings: Encodings, backend: Backend[Any], options: TargetOptions) -> list[Shard]:
    """`num_sharding` shards, or as few as fit the backend's budget. The end shards hold the head and the embedding."""
    copies, count = backend.weight_copies(options), options.num_sharding
    blocks = encodings.applied_to(graph).parts_by_block.values()
    first, *costs, last = (copies * sum(map(encodings.stored_bytes, parts)) for parts in blocks)
    costs[0] += first if graph.blocks[0].name in backend.shard_blocks(graph, range(1)) else 0
    costs[-1] += last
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


def cut_shard(out: Path, layers: tuple[int, int], blocks: list[str], quantized: Path) -> None:
    for name in [ENCODINGS_FILE, GRAPH_FILE, *(f"{block}.safetensors" for block in blocks)]:
        link_or_copy(quantized / name, out / name)
    Shard(start=layers[0], stop=layers[1]).write(out / SHARD_FILE)
