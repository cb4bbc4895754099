"""The stages one after another, with no Prefect: for `pteline stage`, and to list a run's steps."""

import contextlib
from collections.abc import Callable

from pteline.cache.step import STAGES, Result, Step
from pteline.errors import PtelineError
from pteline.request.resolving import Request, Target
from pteline.stages.calibrate import Calibration, FloatScores, calibrate, take_reference
from pteline.stages.devices import choose, chosen
from pteline.stages.lower import Lowered, assemble, lower_shard
from pteline.stages.publish import publish
from pteline.stages.quantize import quantize
from pteline.stages.run import Run
from pteline.stages.shard import Sharded, shard
from pteline.stages.validate import Validated, validate
from pteline.store.artifacts import Artifact


def run_in_order(run: Run, last: str = STAGES[-1]) -> None:
    """The run keeps each error. One that a single target meets stops only that target."""
    stages, targets, passed = STAGES[: STAGES.index(last) + 1], run.request.buildable, list[tuple[Target, Validated]]()
    with contextlib.suppress(PtelineError):
        shared = (calibrate(run), take_reference(run)) if targets else None
        for target in targets:
            with contextlib.suppress(PtelineError):
                passed += _up_to_validate(run, target, stages, *shared) if shared and "quantize" in stages else []
    if "publish" in stages and (len(passed) == len(targets) or not run.request.config.publish.all_or_nothing):
        for target, validated in passed:
            with contextlib.suppress(PtelineError):
                publish(run, target, validated)


def _up_to_validate(
    run: Run, target: Target, stages: tuple[str, ...], calibration: Calibration, reference: FloatScores
) -> list[tuple[Target, Validated]]:
    quantized, choice = quantize(run, target, calibration), None
    if "shard" not in stages:
        return []
    if target.candidates:
        files = [_lower(run, candidate, shard(run, candidate, quantized)) for candidate in target.candidates]
        target = chosen(target, choice := choose(run, target, reference, files))
    sharded = shard(run, target, quantized)
    if "lower" not in stages:
        return []
    file = _lower(run, target, sharded)
    if "validate" not in stages:
        return []
    twin = _lower(run, target.twin, sharded) if target.twin else None
    return [(target, validate(run, target, reference, file, twin, choice))]


def _lower(run: Run, target: Target, sharded: Sharded) -> Lowered:
    parts, errors = [], []
    for number, _ in enumerate(target.shards, start=1):
        try:
            parts.append(lower_shard(run, target, sharded, number))
        except PtelineError as error:  # the other shards are still worth having
            errors.append(error)
    if errors:
        raise errors[0]
    return assemble(run, target, sharded, parts)


class _Listing:
    def __init__(self, request: Request, find: Callable[[Step], Artifact | None]) -> None:
        self.request, self._find, self.results = request, find, dict[str, Result]()
        self.dispatch: Callable[..., object] | None = None

    def build(self, step: Step) -> Result:
        if step.label not in self.results:
            self.results[step.label] = Result(step, self._find(step) if step.has_inputs else None)
        return self.results[step.label]


def list_steps(request: Request, find: Callable[[Step], Artifact | None] = lambda step: None) -> list[Result]:
    """Return every step, after those that it needs. `find` is asked for the artifact of one that has its inputs."""
    run_in_order(listing := _Listing(request, find))
    return list(listing.results.values())
