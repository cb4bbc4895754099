"""A step as another machine takes it. All that it reads and makes goes through the shared store."""

import socket
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from pteline.backends import BACKENDS
from pteline.cache.building import Outcome, Work, build_in_child
from pteline.cache.fingerprint import code_digest, library_versions
from pteline.cache.slots import Slots, available_cores
from pteline.cache.step import Step
from pteline.deferred import address_of
from pteline.errors import PtelineError, UnavailableError
from pteline.files import value_digest
from pteline.model.reader import Checkpoint
from pteline.process.warm import WarmStarter
from pteline.records import Record
from pteline.request.resolving import Request
from pteline.store.artifacts import Artifact, ArtifactRecord
from pteline.store.shared import SharedStore
from pteline.store.workspace import Workspace, default_root


class RemoteJob(Record):
    work: Work
    store: str
    settings: dict[str, Any]
    needs: dict[str, ArtifactRecord | list[ArtifactRecord]]
    checkpoint: Checkpoint | None
    backend: str | None
    versions: dict[str, str]  # that the key stands for


class Done(Record):
    files: dict[str, str]
    seconds: float
    peak_rss_bytes: int


def remote_job_for(request: Request, step: Step, work: Work, shared: SharedStore) -> RemoteJob:
    """Also puts its inputs into the store."""

    def sent(artifact: Artifact) -> ArtifactRecord:
        shared.push_files({digest: artifact.folder / name for name, digest in artifact.files.items()})
        return ArtifactRecord(key=artifact.key, files=artifact.files)

    settings = dict(step.job.settings)
    if checkpoint := settings.pop("checkpoint", None):
        shared.push_files({digest: checkpoint.paths[name] for name, digest in checkpoint.files.items()})
    target = next((t for t in request.targets if t.name == step.target and step.stage != "quantize"), None)
    return RemoteJob(
        work=work,
        store=shared.location,
        settings=to_jsonable_python(settings, fallback=address_of),
        needs=step.each_need(sent),
        checkpoint=checkpoint,
        backend=target and target.backend.name,
        versions=_versions(work, target.tool_versions if target else {}),
    )


def run_remote_job(job: RemoteJob) -> Done:
    """In this machine's own workspace."""
    workspace, (slots, starter), work = Workspace(default_root()), _machine(), job.work
    shared = SharedStore(job.store, workspace)
    try:
        _check_versions(job)
        with workspace.in_use():
            arguments = job.settings | _inputs(job, shared, workspace)
            with workspace.lock(work.key), slots.take(work.uses_all_cores, work.memory_bytes):
                stored, logs = workspace.artifacts.find(work.key), workspace.new_log_folder()
                built = Outcome(stored, True) if stored else build_in_child(work, arguments, workspace, logs, starter)
            shared.push(built.artifact)
    except PtelineError as error:
        raise type(error)(f"On the Dask worker {socket.gethostname()}: {error}", error.is_passing) from None
    return Done(files=built.artifact.files, seconds=built.seconds, peak_rss_bytes=built.peak_rss_bytes)


def fetched(shared: SharedStore, record: ArtifactRecord) -> Artifact:
    if artifact := shared.pull(record):
        return artifact
    raise PtelineError(f"A file in {shared.location} was removed or damaged during the run. Run again.")


@cache
def _machine() -> tuple[Slots, WarmStarter]:
    return Slots(available_cores()), WarmStarter()


def _inputs(job: RemoteJob, shared: SharedStore, workspace: Workspace) -> dict[str, Any]:
    def folder(record: ArtifactRecord) -> Any:
        with workspace.lock(record.key):
            return fetched(shared, record).folder

    inputs = {name: list(map(folder, n)) if isinstance(n, list) else folder(n) for name, n in job.needs.items()}
    if checkpoint := job.checkpoint:
        copy = folder(ArtifactRecord(key=value_digest(checkpoint.files), files=checkpoint.files))
        paths = {name: copy / name for name in checkpoint.files}
        inputs["checkpoint"] = checkpoint.model_copy(update={"folder": copy, "paths": paths})
    return inputs


def _versions(work: Work, tools: Mapping[str, str]) -> dict[str, str]:
    libraries = {name: version for each in work.functions for name, version in library_versions(each).items()}
    return {"pteline's code": value_digest(list(map(code_digest, work.functions)))[:12], **libraries, **tools}


def _check_versions(job: RemoteJob) -> None:
    here = _versions(job.work, BACKENDS[job.backend].tool_versions() if job.backend else {})
    for name, version in job.versions.items():
        if here.get(name) != version:
            raise UnavailableError(
                f"{name} is {here.get(name)}, and the run's is {version}. Install the same on every machine."
            )
