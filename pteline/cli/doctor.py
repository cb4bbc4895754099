"""`pteline doctor`."""

import os
import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from pteline import __version__
from pteline.backends import BACKENDS
from pteline.backends.base import Backend
from pteline.cache.slots import available_cores
from pteline.cli.terminal import Terminal, size
from pteline.deferred import deferred_imports
from pteline.errors import PtelineError, UnavailableError
from pteline.process.isolated import run_isolated
from pteline.records import Record
from pteline.store.workspace import Workspace

with deferred_imports():
    from pteline.runtime.kernels import registered_delegates

_LIBRARIES = ("torch", "executorch", "torchao", "transformers", "prefect", "dvc")
_REINSTALL = "Install pteline again in a new virtual environment."


class Finding(Record):
    name: str
    ok: bool
    detail: str
    usable: bool = True

    @property
    def mark(self) -> str:
        return "PROBLEM" if not self.ok else "ok" if self.usable else "absent"


def examine(terminal: Terminal, workspace: Path) -> int:
    machine = (
        f"{platform.system()} {platform.machine()}, {available_cores()} cores, {size(psutil.virtual_memory().total)}"
    )
    with terminal.progress() as bars:
        bars.show("loading the runtime")
        findings = [
            Finding(name="pteline", ok=True, detail=f"{__version__} on Python {platform.python_version()}, {machine}"),
            *map(_library, _LIBRARIES),
            *_backends(),
            _workspace(Workspace(workspace)),
            Finding(name="git", ok=True, detail=shutil.which("git") or "not found; only DVC's history needs it"),
        ]
    healthy = all(finding.ok for finding in findings)
    terminal.document({"ok": healthy, "checks": [finding.model_dump() for finding in findings]})
    terminal.table(["", "", ""], [(f.mark, f.name, f.detail) for f in findings])
    return 0 if healthy else 1


def _library(name: str) -> Finding:
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return Finding(name=name, ok=False, detail=f"not installed. {_REINSTALL}")
    pins = [line.partition("==")[2] for line in metadata.requires("pteline") or [] if line.startswith(f"{name}==")]
    if pins and version.partition("+")[0] != pins[0]:
        return Finding(name=name, ok=False, detail=f"{version}, but pteline needs {pins[0]}. {_REINSTALL}")
    return Finding(name=name, ok=True, detail=version)


def _backends() -> list[Finding]:
    try:
        registered = run_isolated("ExecuTorch's runtime", registered_delegates, {})
    except PtelineError as error:
        return [Finding(name="runtime", ok=False, detail=f"{error} {_REINSTALL}")]
    return [_backend(backend, registered) for backend in BACKENDS.values()]


def _backend(backend: Backend[Any], registered: list[str]) -> Finding:
    """A backend whose tools are absent is no fault: the other targets still run."""
    try:
        tools = "".join(f"{name} {version}, " for name, version in backend.tool_versions().items())
    except UnavailableError as error:
        return Finding(name=backend.name, ok=True, usable=False, detail=str(error))
    try:
        if backend.delegate_id not in registered:
            raise PtelineError(f"this build of ExecuTorch lacks {backend.delegate_id}. {_REINSTALL}")
        if tools:
            run_isolated(backend.name, load_tools, {"backend": backend.name})
    except PtelineError as error:
        return Finding(name=backend.name, ok=False, usable=False, detail=str(error))
    return Finding(name=backend.name, ok=True, detail=f"usable, with {tools}the recipes {', '.join(backend.recipes)}")


def load_tools(backend: str) -> None:
    """Runs in the child."""
    BACKENDS[backend].load_tools()


def _workspace(workspace: Workspace) -> Finding:
    existing = next(path for path in (workspace.root, *workspace.root.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(name="workspace", ok=False, detail=f"cannot write to {existing}. Pass another --workspace.")
    return Finding(name="workspace", ok=True, detail=f"{workspace.root}, {size(workspace.free_bytes())} free")
