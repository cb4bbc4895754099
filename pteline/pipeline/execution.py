"""Running steps against the content store. The Prefect tasks and `pteline stage` both come through here."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from pteline.errors import GateError, PtelineError, as_named_error, disk_full
from pteline.model.spec import parameter_count
from pteline.pipeline.cores import Slots
from pteline.pipeline.graph import steps_of
from pteline.pipeline.request import Request
from pteline.pipeline.step import Step
from pteline.process.child import Call, run_in_child
from pteline.store.artifacts import FILES_FOLDER, Artifact
from pteline.store.workspace import Reference

# Below this, a failure that gives no reason of its own is put down to the disk.
_FULL_DISK_BYTES = 2_000_000


@dataclass(frozen=True)
class Outcome:
    artifact: Artifact
    cached: bool
    seconds: float = 0.0
    peak_rss_bytes: int = 0


@dataclass(frozen=True)
class Event:
    step: Step
    state: str  # waiting, running, built, reused or failed
    fraction: float | None = None
    seconds: float = 0.0


class Execution:
    """One run's steps, and how each has ended so far."""

    # Without a __dict__, Prefect records this parameter by name and does not walk through it.
    __slots__ = ("_slots", "cancelled", "failures", "logs", "on_event", "outcomes", "recorded", "request", "steps")

    def __init__(
        self,
        request: Request,
        logs: Path,
        jobs: int,
        on_event: Callable[[Event], None],
        steps: list[Step] | None = None,
    ) -> None:
        self.request = request
        self.steps = steps or steps_of(request)
        self.logs = logs
        self.on_event = on_event
        self.outcomes: dict[Step, Outcome] = {}
        self.failures: dict[Step, PtelineError] = {}
        self.recorded: list[Path] | PtelineError = []  # DVC's files for git, or why there are none
        self.cancelled = threading.Event()
        self._slots = Slots(jobs)

    @property
    def artifacts(self) -> dict[Step, Artifact]:
        return {step: outcome.artifact for step, outcome in self.outcomes.copy().items()}

    def ready(self) -> list[Step]:
        """Steps that have not ended, and whose inputs are all there and accepted."""
        ended = self.outcomes.keys() | self.failures.keys()
        usable = self.outcomes.keys() - self.failures.keys()
        return [step for step in self.steps if step not in ended and usable.issuperset(self.parents_of(step))]

    def parents_of(self, step: Step) -> list[Step]:
        """Without those that were dropped."""
        return [parent for parent in step.parents if parent in self.steps]

    def stored(self, step: Step) -> Artifact | None:
        artifact = self.request.workspace.artifacts.find(step.key(self.artifacts))
        return artifact if artifact and step.still_holds(artifact) else None

    def build(self, step: Step) -> Outcome:
        """Reuse the step's artifact or make it. If another run is making it, wait for that one."""
        key = step.key(self.artifacts)
        with self._sole_builder(step, key):
            if artifact := self.stored(step):
                return Outcome(artifact, cached=True)
            with contextlib.nullcontext() if step.waiting_seconds else self._slots.take(everything=step.uses_all_cores):
                return self._build_in_child(step, key)

    def succeed(self, step: Step, outcome: Outcome) -> None:
        reference = Reference(key=outcome.artifact.key, ingredients=step.ingredients(self.artifacts))
        self.request.workspace.set_reference(reference_name(self.request, step), reference)
        self.outcomes[step] = outcome
        self.steps = [other for other in self.steps if not other.is_dropped({step: outcome.artifact})]
        if reason := step.rejection(outcome.artifact):
            self.failures[step] = GateError(reason)
        state = "failed" if reason else "reused" if outcome.cached else "built"
        self.on_event(Event(step, state, seconds=outcome.seconds))

    def fail(self, step: Step, error: BaseException) -> None:
        self.failures[step] = self.explain(error)
        self.on_event(Event(step, "failed"))

    def explain(self, error: BaseException) -> PtelineError:
        named = as_named_error(error)
        has_no_reason = named is None or named.kind in ("error", "crash")
        if has_no_reason and self.request.workspace.free_bytes() < _FULL_DISK_BYTES:
            return disk_full(f"no room in {self.request.workspace.root}")
        return named or PtelineError(f"{type(error).__name__}: {error} (see {self.logs})")

    def forget_other_steps(self) -> None:
        """Drop the references of shards that these targets no longer have, so that `gc` can free them."""
        paths = {self.request.workspace.references / f"{reference_name(self.request, s)}.json" for s in self.steps}
        for folder in {path.parent for path in paths}:
            for stale in set(folder.glob("*.json")) - paths:
                stale.unlink(missing_ok=True)

    def run_in_order(self, wanted: list[Step]) -> None:
        """Run steps one after another, with no Prefect."""
        while step := next((step for step in self.ready() if step in wanted), None):
            try:
                self.succeed(step, self.build(step))
            except (PtelineError, OSError) as error:
                self.fail(step, error)

    @contextlib.contextmanager
    def _sole_builder(self, step: Step, key: str) -> Iterator[None]:
        lock = self.request.workspace.lock(key)
        while not lock.is_locked:
            if self.cancelled.is_set():
                raise PtelineError(f"{step.label} was cancelled.")
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                self.on_event(Event(step, "waiting"))
        try:
            yield
        finally:
            lock.release()

    def _build_in_child(self, step: Step, key: str) -> Outcome:
        workspace = self.request.workspace
        scratch = workspace.scratch / uuid.uuid4().hex  # the child makes it, and its guard removes it
        call = Call(
            label=step.label,
            function="pteline.build:build",
            arguments={
                "function": step.function,
                "arguments": step.arguments(self.artifacts),
                "store": workspace.artifacts.root,
                "key": key,
                "scratch": scratch,
            },
            log=self.logs / f"{step.label.replace(' ', '-')}.log",
            deadline_seconds=60 * self._deadline_minutes() + step.waiting_seconds,
            scratch=(scratch,),
            environment={"TMPDIR": str(scratch), **({} if step.uses_all_cores else {"OMP_NUM_THREADS": "1"})},
        )

        def relay(message: dict[str, int]) -> None:
            if "done" in message:
                self.on_event(Event(step, "running", message["done"] / message["total"]))

        self.on_event(Event(step, "running"))
        started = time.monotonic()
        finished = run_in_child(call, relay, self.cancelled)
        artifact = Artifact(key, workspace.artifacts.root / key / FILES_FOLDER, finished.result)
        return Outcome(artifact, False, time.monotonic() - started, finished.peak_rss_bytes)

    def _deadline_minutes(self) -> float:
        billions = parameter_count(self.request.checkpoint.spec) / 1e9
        return self.request.config.step_timeout_minutes or 30 + 120 * billions


@contextlib.contextmanager
def executing(
    request: Request, jobs: int, on_event: Callable[[Event], None], steps: list[Step] | None = None
) -> Iterator[Execution]:
    """Of an export, unless other `steps` are given."""
    with request.workspace.in_use():
        execution = Execution(request, request.workspace.new_log_folder(), jobs, on_event, steps)
        if not steps:
            execution.forget_other_steps()
        yield execution


def reference_name(request: Request, step: Step) -> str:
    return f"{request.config.name}/{step.target or '_shared'}/{step.stage}-{step.piece or 'all'}"
