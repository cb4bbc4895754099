"""Spending a file's bytes where they remove the most KL. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from pteline.ir.graph import Graph
from pteline.model.spec import HEAD
from pteline.quant.encodings import Encodings, WeightEncoding, weight_bytes
from pteline.quant.forms import HEAD_COMMON
from pteline.quant.recipe import Recipe
from pteline.records import Record, Stored

LOSSES_FILE = "losses.json"

Choices = dict[str, list[WeightEncoding]]
# For each part, the KL that it adds in each of its choices.
Losses = Mapping[str, Mapping[WeightEncoding, float]]


class StoredLosses(Stored):
    parts: dict[str, list[tuple[WeightEncoding, float]]]

    @classmethod
    def of(cls, losses: Losses) -> "StoredLosses":
        return cls(parts={name: list(loss.items()) for name, loss in losses.items()})

    @property
    def losses(self) -> Losses:
        return {name: dict(pairs) for name, pairs in self.parts.items()}


class Budget(Record):
    """What a target's weights may be stored as, and how their bytes become the file's."""

    recipe: Recipe
    choices: Choices
    copies: int
    overhead_bytes: int
    max_bytes: int | None  # None keeps the recipe as it is
    widens_weights: bool = False  # see `Backend`

    def as_stored(self, scheme: WeightEncoding) -> WeightEncoding:
        return scheme.model_copy(update={"scale_dtype": "float32"}) if self.widens_weights else scheme

    def file_bytes(self, graph: Graph, encodings: Encodings) -> int:
        stored = encodings.model_copy(update={"weights": {n: self.as_stored(g) for n, g in encodings.weights.items()}})
        twice = (HEAD, HEAD_COMMON) if self.widens_weights and stored.shared_table and HEAD in stored.weights else ()
        parts = stored.applied_to(graph).parts.values()
        return self.overhead_bytes + self.copies * sum(stored.stored_bytes(p) * (1 + (p.name in twice)) for p in parts)


class Point(Record):
    size_bytes: int
    kl: float


class Frontier(Record):
    """The least KL that rounded weights are estimated to cost at each size, and the estimate for the chosen ones."""

    points: list[Point] = []
    chosen: Point | None = None


@dataclass(frozen=True)
class _Upgrade:
    part: str
    scheme: WeightEncoding
    added_bytes: int
    removed_kl: float


def allocate(graph: Graph, encodings: Encodings, budget: Budget, losses: Losses) -> tuple[Encodings, Frontier]:
    """From the smallest file up, take each upgrade that fits, in the order of KL removed per byte."""
    ladders = _ladders(graph, encodings, budget, losses)
    schemes = {part: ladder[0].scheme for part, ladder in ladders.items()}

    def point_of(encodings: Encodings) -> Point:
        kl = sum(losses[part][encodings.weights[part]] for part in ladders)
        return Point(size_bytes=budget.file_bytes(graph, encodings), kl=kl)

    points = [point_of(encodings.with_weights(schemes))]
    room, stopped = (budget.max_bytes or 0) - points[0].size_bytes, set()
    upgrades = [upgrade for ladder in ladders.values() for upgrade in ladder[1:]]
    for step in sorted(upgrades, key=lambda upgrade: -upgrade.removed_kl / upgrade.added_bytes):
        points.append(Point(size_bytes=points[-1].size_bytes + step.added_bytes, kl=points[-1].kl - step.removed_kl))
        if step.part in stopped or step.added_bytes > room:
            stopped.add(step.part)
        else:
            schemes[step.part], room = step.scheme, room - step.added_bytes
    chosen = encodings.with_weights(schemes) if budget.max_bytes else encodings
    return chosen, Frontier(points=points, chosen=point_of(chosen))


def frontier_of(graph: Graph, chosen: Encodings, budget: Budget, losses: Losses) -> Frontier:
    return allocate(graph, chosen, budget.model_copy(update={"max_bytes": None}), losses)[1] if losses else Frontier()


def spread_evenly(graph: Graph, encodings: Encodings, budget: Budget) -> Encodings:
    """A stand-in for planning, before anything is measured. It is the smallest file if none fits."""
    parts = graph.parts
    losses = {
        name: {
            scheme: parts[name].size / 4 ** (8 * weight_bytes(parts[name], scheme) / parts[name].size)
            for scheme in schemes
        }
        for name, schemes in budget.choices.items()
    }
    return allocate(graph, encodings, budget, losses)[0]


def _ladders(graph: Graph, encodings: Encodings, budget: Budget, losses: Losses) -> dict[str, list[_Upgrade]]:
    parts = graph.parts
    ladders = {}
    for name, schemes in budget.choices.items():
        sizes = {scheme: budget.copies * weight_bytes(parts[name], budget.as_stored(scheme)) for scheme in schemes}
        if name == HEAD:  # other parts follow it
            sizes = {scheme: budget.file_bytes(graph, encodings.with_weights({HEAD: scheme})) for scheme in schemes}
        ladders[name] = _ladder(name, {scheme: losses[name][scheme] for scheme in schemes}, sizes)
    return ladders


def _ladder(part: str, loss: Mapping[WeightEncoding, float], size: Mapping[WeightEncoding, int]) -> list[_Upgrade]:
    """The smallest choice, and then those on the lower convex hull, where each step pays less than the one before."""
    rungs = [min(loss, key=lambda scheme: (size[scheme], loss[scheme]))]
    while better := [scheme for scheme in loss if size[scheme] > size[rungs[-1]] and loss[scheme] < loss[rungs[-1]]]:
        rungs.append(
            max(better, key=lambda scheme: (loss[rungs[-1]] - loss[scheme]) / (size[scheme] - size[rungs[-1]]))
        )
    steps = [_Upgrade(part, new, size[new] - size[old], loss[old] - loss[new]) for old, new in pairwise(rungs)]
    return [_Upgrade(part, rungs[0], 0, 0.0), *steps]
