"""A user's folder, and pteline run in it as a user would."""

import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
from pydantic_core import to_jsonable_python

from pteline.build import build
from pteline.config import load_config
from pteline.evaluation.text_check import checked_frontend
from pteline.pipeline.execution import Execution
from pteline.pipeline.graph import steps_of
from pteline.pipeline.request import prepare
from pteline.runtime.kernels import load_kernels
from pteline.store.workspace import Workspace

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

    def start(self, *arguments, program="pteline", **environment):
        """Everything that this starts carries a mark, by which `processes` finds it."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.Popen(
            [program, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PATH": path, "TEST_PROJECT": str(self.folder)} | environment,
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
        execution = Execution(self.request(), self.workspace / "logs", 1, lambda event: None)
        for step in execution.steps:
            execution.succeed(step, execution.build(step))
            if step.label == label:
                return execution.outcomes[step].artifact
        raise KeyError(label)

    def reseal(self, artifact):
        """Store an edited artifact as if its stage had made it so."""
        staged = shutil.copytree(artifact.folder, self.folder / "staged" / "files").parent
        Workspace(self.workspace).artifacts.commit(artifact.key, staged)

    def build_here(self, last, *overrides):
        """Run the steps up to the one labelled `last` in this process, which saves each child's imports."""
        load_kernels()
        for name in NATIVE_MODULES:
            import_module(name)
        store, artifacts = Workspace(self.workspace).artifacts, {}
        for step in steps_of(self.request(*overrides)):
            key = step.key(artifacts)
            if not store.find(key):
                arguments = to_jsonable_python(step.arguments(artifacts))
                with (
                    mock.patch("pteline.backends.xnnpack.lowering.Stamper", _shared_stamper),
                    mock.patch("pteline.backends.xnnpack.encoder_lowering.Stamper", _shared_stamper),
                ):
                    build(step.function, arguments, store.root, key, self.folder / f"scratch-{key}")
            artifacts[step] = store.find(key)
            if step.label == last:
                return {step.label: artifact.folder for step, artifact in artifacts.items()}
        raise KeyError(last)

    def worker(self):
        """Of a running step, if there is one. It is a fork of its guard, which is a fork of the warm process."""
        with contextlib.suppress(psutil.Error):
            forks = {p.pid: p.ppid() for p in self.processes() if "pteline.process.warm" in p.cmdline()}
            return next((psutil.Process(pid) for pid, parent in forks.items() if forks.get(parent) in forks), None)

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_PROJECT") == str(self.folder)]


@cache
def _shared_stamper():
    """Most tiny models have pieces of the same form, which then compile once for all tests."""
    return import_module("pteline.backends.xnnpack.delegates").Stamper()


def finish(process, expect=0, timeout=1500):
    stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == expect, f"exit {process.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextlib.contextmanager
def serving(project):
    process = project.start("serve", "pteline.yaml", "--port", "0", "--json")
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
