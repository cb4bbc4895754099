"""Running steps against the content store. The Prefect tasks and `pteline stage` both come through here."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from pteline.errors import GateError, PtelineError, as_named_error, disk_full
from pteline.model.spec import parameter_count
from pteline.pipeline.building import Outcome, Work, build_in_child
from pteline.pipeline.graph import steps_of
from pteline.pipeline.memory import RESIDENT_BYTES, memory_of
from pteline.pipeline.remote_jobs import Done, RemoteJob, fetched, remote_job_for
from pteline.pipeline.request import Request
from pteline.pipeline.slots import Slots
from pteline.pipeline.step import Step
from pteline.process.warm import WarmStarter
from pteline.store.artifacts import Artifact, ArtifactRecord
from pteline.store.shared import SharedStore
from pteline.store.workspace import Reference

# Below this, a failure that gives no reason of its own is put down to the disk.
_FULL_DISK_BYTES = 2_000_000

Send = Callable[[RemoteJob], Done]


@dataclass(frozen=True)
class Event:
    step: Step
    state: str  # waiting, running, built, reused or failed
    fraction: float | None = None
    seconds: float = 0.0


class Execution:
    """One run's steps, and how each has ended so far."""

    # Without a __dict__, Prefect records this parameter by name and does not walk through it.
    __slots__ = (
        "_slots",
        "cache_warning",
        "cancelled",
        "failures",
        "logs",
        "on_event",
        "outcomes",
        "recorded",
        "request",
        "send",
        "starter",
        "steps",
    )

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
        self.cache_warning: str | None = None
        self.cancelled = threading.Event()
        self.starter = WarmStarter()
        self.send: Send | None = None  # to a cluster, while the flow has one
        limit = request.config.max_memory
        self._slots = Slots(jobs, limit and limit - RESIDENT_BYTES)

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

    def _share(self, step: Step, artifact: Artifact, is_new: bool) -> None:
        """Upload a result to the shared cache. That is optional, so a failure is a warning and ends the uploads."""
        if not (step.is_shared and (shared := self.request.shared)) or self.cache_warning:
            return
        try:
            if is_new or not shared.record(artifact.key):
                shared.push(artifact)
        except (PtelineError, OSError) as error:
            self.cache_warning = f"cache.remote lacks {step.label} and later steps, until the next run. {error}"

    def build(self, step: Step) -> Outcome:
        """Reuse the step's artifact or make it. If another run is making it, wait for that one."""
        key = step.key(self.artifacts)
        with self._sole_builder(step, key):
            if artifact := self.stored(step):
                return Outcome(artifact, cached=True)
            shared = self.request.shared if step.is_shared else None
            if (
                shared
                and not self.cache_warning
                and (record := shared.record(key))
                and (artifact := shared.pull(record))
            ):
                return Outcome(artifact, cached=True)
            if shared and self.send and not step.stays_here:
                return self._build_elsewhere(step, self._work(step, key), shared, self.send)
            return self._build_here(step, self._work(step, key))

    def succeed(self, step: Step, outcome: Outcome) -> None:
        if outcome.cached:
            self._share(step, outcome.artifact, is_new=False)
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

    def _work(self, step: Step, key: str) -> Work:
        return Work(
            label=step.label,
            function=step.function,
            key=key,
            deadline_seconds=60 * self._deadline_minutes() + step.waiting_seconds,
            uses_all_cores=step.uses_all_cores,
            memory_bytes=memory_of(self.request, step),
            resumes=step.resumes,
        )

    def _build_here(self, step: Step, work: Work) -> Outcome:
        def relay(message: dict[str, int]) -> None:
            if "done" in message:
                self.on_event(Event(step, "running", message["done"] / message["total"]))

        arguments, workspace = step.arguments(self.artifacts), self.request.workspace
        slot = self._slots.take(work.uses_all_cores, work.memory_bytes)
        with contextlib.nullcontext() if step.waiting_seconds else slot:
            self.on_event(Event(step, "running"))
            outcome = build_in_child(work, arguments, workspace, self.logs, self.starter, relay, self.cancelled)
        self._share(step, outcome.artifact, is_new=True)
        return outcome

    def _build_elsewhere(self, step: Step, work: Work, shared: SharedStore, send: Send) -> Outcome:
        self.on_event(Event(step, "running"))
        done = send(remote_job_for(self.request, step, work, self.artifacts, shared))
        artifact = fetched(shared, ArtifactRecord(key=work.key, files=done.files))
        return Outcome(artifact, False, done.seconds, done.peak_rss_bytes)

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
        with contextlib.closing(execution.starter):
            yield execution


def reference_name(request: Request, step: Step) -> str:
    return f"{request.config.name}/{step.target or '_shared'}/{step.stage}-{step.piece or 'all'}"
