"""Running steps against the content store. The Prefect tasks and `pteline stage` both come through here."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from pteline.cache.building import Outcome, Work, build_in_child
from pteline.cache.slots import Slots
from pteline.cache.step import Result, Step
from pteline.errors import GateError, PtelineError, as_named_error, disk_full
from pteline.model.graphs import parameter_count
from pteline.pipeline.peak_memory import JOB_BYTES, RESIDENT_BYTES
from pteline.pipeline.remote_jobs import Done, RemoteJob, fetched, remote_job_for
from pteline.process.warm import WarmStarter
from pteline.request.resolving import Request
from pteline.stages.in_order import list_steps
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
    """How each step of one run has ended so far, by its label."""

    # Without a __dict__, Prefect records this parameter by name and does not walk through it.
    __slots__ = (
        *("request", "logs", "on_event", "dispatch", "send", "starter", "cancelled", "_slots"),
        *("outcomes", "failures", "recorded", "cache_warning", "ended_tasks"),
    )

    def __init__(
        self,
        request: Request,
        logs: Path,
        jobs: int,
        on_event: Callable[[Event], None],
        dispatch: Callable[..., Any] | None = None,
    ) -> None:
        self.request, self.logs, self.on_event = request, logs, on_event
        self.dispatch = dispatch if request.has_server else None
        self.send: Send | None = None  # to a cluster, while the flow has one
        self.starter, self.cancelled, limit = WarmStarter(), threading.Event(), request.config.max_memory
        self._slots = Slots(jobs, limit and limit - RESIDENT_BYTES)
        self.outcomes: dict[str, Outcome] = {}
        self.failures: dict[str, PtelineError] = {}
        self.recorded: list[Path] | PtelineError = []  # DVC's files for git, or why there are none
        self.cache_warning: str | None = None
        self.ended_tasks: int | None = None  # once a flow has seen all of them end

    def steps(self) -> list[Step]:
        """Return every step of the run, whether or not it has run."""
        found = {label: outcome.artifact for label, outcome in self.outcomes.copy().items()}
        return [result.step for result in list_steps(self.request, lambda step: found.get(step.label))]

    def build(self, step: Step) -> Result:
        """Reuse the step's artifact or make it. An error, a rejection among them, is kept and raised."""
        self.failures.pop(step.label, None)  # of an earlier try
        try:
            if step.label not in self.outcomes:
                self._succeed(step, self._reused_or_built(step))
            if reason := step.rejection(artifact := self.outcomes[step.label].artifact):
                raise GateError(reason)
        except Exception as error:
            self.failures[step.label] = self.explain(error)
            self.on_event(Event(step, "failed"))
            raise self.failures[step.label] from None
        return Result(step, artifact)

    def fail_unfinished(self, error: BaseException) -> None:
        """Put an error that no step raised on those that could have run next."""
        for step in self.steps():
            if step.has_inputs and step.label not in self.outcomes:
                self.failures.setdefault(step.label, self.explain(error))

    def _share(self, step: Step, artifact: Artifact, is_new: bool) -> None:
        """Upload a result to the shared cache. That is optional, so a failure is a warning and ends the uploads."""
        if not (step.is_shared and (shared := self.request.shared)) or self.cache_warning:
            return
        try:
            if is_new or not shared.record(artifact.key):
                shared.push(artifact)
        except (PtelineError, OSError) as error:
            self.cache_warning = f"cache.remote lacks {step.label} and later steps, until the next run. {error}"

    def _reused_or_built(self, step: Step) -> Outcome:
        """If another run is making the artifact, wait for that one."""
        key, shared = step.key, self.request.shared if step.is_shared else None
        with self._sole_builder(step, key):
            if (artifact := self.request.workspace.artifacts.find(key)) and step.still_holds(artifact):
                return Outcome(artifact, cached=True)
            record = shared and not self.cache_warning and shared.record(key)
            if shared and record and (artifact := shared.pull(record)):
                return Outcome(artifact, cached=True)
            if shared and self.send and not step.stays_here:
                return self._build_elsewhere(step, self._work(step, key), shared, self.send)
            return self._build_here(step, self._work(step, key))

    def _succeed(self, step: Step, outcome: Outcome) -> None:
        if outcome.cached:
            self._share(step, outcome.artifact, is_new=False)
        reference = Reference(key=outcome.artifact.key, ingredients=step.ingredients)
        self.request.workspace.set_reference(reference_name(self.request, step), reference)
        self.outcomes[step.label] = outcome
        if not step.rejection(outcome.artifact):
            self.on_event(Event(step, "reused" if outcome.cached else "built", seconds=outcome.seconds))

    def explain(self, error: BaseException) -> PtelineError:
        named = as_named_error(error)
        has_no_reason = named is None or named.kind in ("error", "crash")
        if has_no_reason and self.request.workspace.free_bytes() < _FULL_DISK_BYTES:
            return disk_full(f"no room in {self.request.workspace.root}")
        return named or PtelineError(f"{type(error).__name__}: {error} (see {self.logs})")

    def forget_other_steps(self) -> None:
        """Drop the references of shards that these targets no longer have, so that `gc` can free them."""
        paths = {self.request.workspace.references / f"{reference_name(self.request, s)}.json" for s in self.steps()}
        for folder in {path.parent for path in paths}:
            for stale in set(folder.glob("*.json")) - paths:
                stale.unlink(missing_ok=True)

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
            functions=step.functions,
            key=key,
            deadline_seconds=60 * self._deadline_minutes() + step.waiting_seconds,
            uses_all_cores=step.uses_all_cores,
            memory_bytes=JOB_BYTES + step.memory_bytes,
            resumes=step.resumes,
        )

    def _build_here(self, step: Step, work: Work) -> Outcome:
        def relay(message: dict[str, int]) -> None:
            if "done" in message:
                self.on_event(Event(step, "running", message["done"] / message["total"]))

        arguments, workspace = step.arguments, self.request.workspace
        slot = self._slots.take(work.uses_all_cores, work.memory_bytes)
        with contextlib.nullcontext() if step.waiting_seconds else slot:
            self.on_event(Event(step, "running"))
            outcome = build_in_child(work, arguments, workspace, self.logs, self.starter, relay, self.cancelled)
        self._share(step, outcome.artifact, is_new=True)
        return outcome

    def _build_elsewhere(self, step: Step, work: Work, shared: SharedStore, send: Send) -> Outcome:
        self.on_event(Event(step, "running"))
        done = send(remote_job_for(self.request, step, work, shared))
        artifact = fetched(shared, ArtifactRecord(key=work.key, files=done.files))
        return Outcome(artifact, False, done.seconds, done.peak_rss_bytes)

    def _deadline_minutes(self) -> float:
        billions = parameter_count(self.request.checkpoint.spec) / 1e9
        return self.request.config.step_timeout_minutes or 30 + 120 * billions


@contextlib.contextmanager
def executing(
    request: Request, jobs: int, on_event: Callable[[Event], None], dispatch: Callable[..., Any]
) -> Iterator[Execution]:
    with request.workspace.in_use():
        execution = Execution(request, request.workspace.new_log_folder(), jobs, on_event, dispatch)
        with contextlib.closing(execution.starter):
            yield execution
        # Which shards a tuned target has is known only once it has chosen.
        if all(step.label in execution.outcomes for step in execution.steps() if step.piece == "choice"):
            execution.forget_other_steps()


def reference_name(request: Request, step: Step) -> str:
    return f"{request.config.name}/{step.target or '_shared'}/{step.stage}-{step.piece or 'all'}"
