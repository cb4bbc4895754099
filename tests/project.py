"""A user's folder, and pteline run in it as a user would."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from pteline.config import load_config
from pteline.pipeline.execution import Execution
from pteline.pipeline.request import prepare
from pteline.store.workspace import Workspace

STAGES = ["calibrate", "quantize", "shard", "lower", "validate", "publish"]
CONFIG = """\
name: tiny
model:
  source: ./checkpoint
calibration:
  tokens: 1024
validation:
  max_kl: 0.5
  max_ppl_ratio: 1.5
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    max_seq_len: 64
    prefill_ar_len: 16
    num_sharding: 2
"""


@dataclass
class Project:
    folder: Path

    @property
    def workspace(self):
        return self.folder / ".pteline"

    @property
    def releases(self):
        return self.workspace / "releases" / "tiny" / "cpu"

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

    def call(self, *arguments, expect=0, **options):
        return finish(self.start(*arguments, **options), expect)

    def json(self, *arguments, **options):
        return json.loads(self.call(*arguments, "--json", **options).stdout)

    def run(self, *arguments, **options):
        return self.json("run", "pteline.yaml", *arguments, **options)["targets"]["cpu"]

    def stage(self, name, *arguments, **options):
        return self.json("stage", name, "pteline.yaml", *arguments, **options)["targets"]["cpu"]

    def plan(self, *arguments):
        return self.json("plan", "pteline.yaml", *arguments)["targets"]["cpu"]

    def request(self, *overrides):
        return prepare(load_config(self.folder / "pteline.yaml", overrides), Workspace(self.workspace))

    def artifact(self, label):
        """What the step with this label stored."""
        execution = Execution(self.request(), self.workspace / "logs", 1, lambda event: None)
        for step in execution.steps:
            execution.succeed(step, execution.build(step))
            if step.label == label:
                return execution.outcomes[step].artifact
        raise KeyError(label)

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TEST_PROJECT") == str(self.folder)]


def finish(process, expect=0):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == expect, f"exit {process.returncode}\n{stdout}\n{stderr}"
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def reused(target):
    return [name for name, stage in target["stages"].items() if stage["cached"]]


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result
