"""A user's folder, and pteline run in it as a user would."""

import contextlib
import hashlib
import json
import os
import pickle
import platform
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
from pydantic_core import to_jsonable_python

from pteline.build import build
from pteline.config import load_config
from pteline.deferred import address_of
from pteline.errors import PtelineError
from pteline.evaluation.text_check import checked_frontend
from pteline.request.resolving import prepare
from pteline.runtime.kernels import load_kernels
from pteline.stages.in_order import list_steps
from pteline.store.workspace import Workspace

ROOT = Path(__file__).parents[2]
STAGES = ["calibrate", "quantize", "shard", "lower", "validate", "publish"]
# A native module crashes if it is imported after Qualcomm's libraries. Only tests have both in one process.
NATIVE_MODULES = [
    "executorch.extension.llm.runner",
    "matplotlib.figure",
    "pyarrow.parquet",
    "soundfile",
    "soxr",
    "sentencepiece",
    "tiktoken",
]
AUTHOR = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "test"), ("EMAIL", "test@example.org"))
}
CONFIG = """\
name: tiny
model:
  source: ./checkpoint
calibration:
  tokens: 1024
validation:
  max_kl: 0.3
  max_ppl_ratio: 1.35
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    max_seq_len: 64
    prefill_ar_len: 16
    num_sharding: 2
"""
DVC_CONFIG = """\
[core]
    analytics = false
    check_update = false
    remote = storage
['remote "storage"']
    url = {}
"""
NPU_CONFIG = (
    CONFIG.partition("  cpu:")[0]
    + """\
  npu:
    backend: qnn
    soc: SM8650
    quantization: 16a8w
    max_seq_len: 96
    prefill_ar_len: 16
    num_sharding: 2
"""
)


@dataclass
class Project:
    folder: Path
    target: str = "cpu"

    @property
    def workspace(self):
        return self.folder / ".pteline"

    @property
    def releases(self):
        return self.workspace / "releases" / "tiny" / self.target

    def start(self, *arguments, program="pteline", cold=False, **environment):
        """Unless `cold`, or with variables that a library reads at its import, `pteline` is the command server's."""
        cold = cold or any(name.startswith(("HF_", "PYTHON")) for name in environment)
        served = [] if cold else os.environ.get("TEST_COMMAND_FOLDER", "").split()
        path = os.pathsep.join([*served, str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.Popen(
            [program, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PATH": path} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def call(self, *arguments, expect=0, timeout=1500, **options):
        return finish(self.start(*arguments, **options), expect, timeout)

    def shell(self, line):
        return self.call("-c", line, program="sh").stdout

    def start_dvc(self, storage):
        self.shell("git init -q && dvc init -q")
        (self.folder / ".dvc" / "config").write_text(DVC_CONFIG.format(storage))

    def json(self, *arguments, **options):
        return json.loads(self.call(*arguments, "--json", **options).stdout)

    def run(self, *arguments, **options):
        return self.json("run", "pteline.yaml", *arguments, **options)["targets"][self.target]

    def stage(self, name, *arguments, **options):
        return self.json("stage", name, "pteline.yaml", *arguments, **options)["targets"][self.target]

    def plan(self, *arguments):
        return self.json("plan", "pteline.yaml", *arguments)["targets"][self.target]

    def request(self, *overrides):
        with mock.patch("pteline.sources.fetching._checked_frontend", checked_frontend):  # saves a child's imports
            return prepare(load_config(self.folder / "pteline.yaml", overrides), Workspace(self.workspace))

    def artifact(self, label):
        """What the step with this label stored."""
        artifacts = Workspace(self.workspace).artifacts
        (found,) = (r for r in list_steps(self.request(), lambda s: artifacts.find(s.key)) if r.step.label == label)
        return found.stored

    def reseal(self, artifact):
        """Store an edited artifact as if its stage had made it so."""
        staged = shutil.copytree(artifact.folder, self.folder / "staged" / "files").parent
        Workspace(self.workspace).artifacts.commit(artifact.key, staged)

    def build_here(self, last, *overrides):
        """Run the steps up to the one labelled `last` in this process, which saves each child's imports."""
        load_kernels()
        for name in NATIVE_MODULES:
            import_module(name)
        store, folders, errors = Workspace(self.workspace).artifacts, {}, []

        def find(step):
            if last in folders or errors:
                return None
            if not store.find(key := step.key):
                arguments = to_jsonable_python(step.arguments, fallback=address_of)
                try:
                    build(step.functions[0], arguments, store.root, key, self.folder / f"scratch-{key}")
                except PtelineError as error:  # the stages would go on without it
                    return errors.append(error)
            folders[step.label] = (artifact := store.find(key)).folder
            return artifact

        list_steps(self.request(*overrides), find)
        if errors:
            raise errors[0]
        assert last in folders
        return folders

    def worker(self):
        """Of a running step, if there is one. It writes to the step's log, as does its guard, which leads a session."""
        for process in self.processes():
            with contextlib.suppress(OSError):
                log = Path(f"/proc/{process.pid}/fd/2").readlink()
                if log.stem.startswith(tuple(STAGES)) and os.getsid(process.pid) != process.pid:
                    return process
        return None

    def processes(self):
        """Everything that was started in this folder."""
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder) and p.pid != os.getpid()]


def share_stamps(folder):
    """Most tiny models have pieces of the same form, which then compile once for all of the tests' processes."""

    class Templates:
        def path(self, form):
            return folder / hashlib.sha256(form.encode()).hexdigest()

        def __contains__(self, form):
            return self.path(form).exists()

        def __getitem__(self, form):
            return pickle.loads(self.path(form).read_bytes())

        def __setitem__(self, form, template):
            (written := folder / f"new-{os.getpid()}").write_bytes(pickle.dumps(template))
            written.replace(self.path(form))

    def stamper():
        (made := lowering_stamper())._templates = Templates()
        return made

    lowering = import_module("pteline.backends.xnnpack.lowering")
    lowering_stamper, lowering.Stamper = lowering.Stamper, stamper


def finish(process, expect=0, timeout=1500):
    stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == expect, f"exit {process.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextlib.contextmanager
def serving(project):
    process = project.start("serve", "pteline.yaml", "--port", "0", "--json", cold=True)
    try:
        lines = []
        while lines[-1:] != ["}\n"]:
            lines.append(process.stdout.readline())
            assert lines[-1], process.stderr.read()
        with httpx.Client(base_url=json.loads("".join(lines))["ui"], trust_env=False, timeout=120) as server:
            yield server
        process.send_signal(signal.SIGINT)
        finish(process)
    finally:
        process.kill()
    wait_until(lambda: not project.processes(), 30)


def needs_npu():
    """Skips only where Qualcomm has no compiler. Elsewhere a missing one is a failure."""
    is_supported = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return pytest.mark.skipif(not is_supported, reason="Qualcomm's compiler runs only on Linux x86-64")


def reused(target):
    return [name for name, stage in target["stages"].items() if stage["cached"]]


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def sampled(rows, *kept):
    """`make test` runs the kept rows, and `make test-all` every one."""
    assert all(row in rows for row in kept)
    mark = pytest.mark.exhaustive
    return [
        row if row in kept else pytest.param(*(row if isinstance(row, tuple) else [row]), marks=mark) for row in rows
    ]
