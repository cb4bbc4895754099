"""Building one artifact in a child process, on whichever machine this is."""

import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pteline.build import build
from pteline.cache.fingerprint import slow_imports
from pteline.process.child import Call, run_in_child
from pteline.process.progress import Listener
from pteline.process.warm import WarmStarter
from pteline.records import Record
from pteline.store.artifacts import FILES_FOLDER, Artifact
from pteline.store.workspace import Workspace


class Work(Record):
    label: str
    functions: list[str]  # the job's, and any among its settings
    key: str
    deadline_seconds: float
    uses_all_cores: bool
    memory_bytes: int
    resumes: bool


@dataclass(frozen=True)
class Outcome:
    artifact: Artifact
    cached: bool
    seconds: float = 0.0
    peak_rss_bytes: int = 0


def build_in_child(
    work: Work,
    arguments: dict[str, Any],
    workspace: Workspace,
    logs: Path,
    starter: WarmStarter,
    listener: Listener | None = None,
    cancelled: threading.Event | None = None,
) -> Outcome:
    scratch = workspace.scratch / uuid.uuid4().hex  # the child makes it, and its guard removes it
    call = Call(
        label=work.label,
        function=build,
        arguments={
            "function": work.functions[0],
            "arguments": arguments,
            "store": workspace.artifacts.root,
            "key": work.key,
            "scratch": scratch,
            "unfinished": workspace.unfinished / work.key if work.resumes else None,
        },
        log=logs / f"{work.label.replace(' ', '-')}.log",
        deadline_seconds=work.deadline_seconds,
        scratch=(scratch,),
        environment={"TMPDIR": str(scratch), **({} if work.uses_all_cores else {"OMP_NUM_THREADS": "1"})},
        starter=starter,
        imports=slow_imports(work.functions),
    )
    started = time.monotonic()
    finished = run_in_child(call, listener, cancelled)
    artifact = Artifact(work.key, workspace.artifacts.root / work.key / FILES_FOLDER, finished.result)
    return Outcome(artifact, False, time.monotonic() - started, finished.peak_rss_bytes)
