"""Lookahead decoding on the emulator, in the host runtime and in the stock runner."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from bench import QNN_RUNNERS, Bench, order_of, working
from project import NPU_CONFIG, Project, needs_npu, serving
from pteline.device.orders import DevicePrompt
from pteline.device.readings import LabReport
from pteline.device.results import result_of
from pteline.evaluation.device_answers import judge_trials
from pteline.evaluation.measurements import Simulation, Subject
from pteline.lab.android import run_on_phone
from tiny import load_model, save_tiny, teach

pytestmark = needs_npu()

SHAPE = "    model_mode: lookahead\n    ngram: 3\n    window: 2\n    gcap: 2\n    weight_sharing: false\n"
PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def chanting(made_once):
    """It says the same four letters over and over, which lookahead can learn."""

    def build(folder):
        theirs = AutoTokenizer.from_pretrained(checkpoint := save_tiny(folder / "checkpoint"))
        letters = theirs.convert_tokens_to_ids(list("qxzj"))
        teach(checkpoint, [theirs.encode(PROMPT)[-1], letters[-1]], letters)
        (folder / "pteline.yaml").write_text(NPU_CONFIG + SHAPE)
        Project(folder).call("stage", "publish", "pteline.yaml")

    return Project(made_once("chanting", build), "npu")


def test_its_greedy_tokens_are_those_of_kv_mode_and_of_transformers(chanting, tmp_path):
    asking = ("generate", chanting.releases, "--raw", "--prompt", PROMPT)
    (ours,) = Project(tmp_path).json(*asking)["outputs"]
    (plain,) = Project(tmp_path).json(*asking, "--model-mode", "kv", "--max-new-tokens", 20)["outputs"]
    prompt = AutoTokenizer.from_pretrained(chanting.folder / "checkpoint").encode(PROMPT)
    theirs = load_model(chanting.folder / "checkpoint").generate(torch.tensor([prompt]), max_length=96 - 8 + 1)
    assert prompt + ours["tokens"] == theirs[0].tolist() and ours["tokens"][:20] == plain["tokens"]
    assert ours["stop_reason"] == "context_full" and ours["accepted_tokens"] > 30 and not plain["accepted_tokens"]


def test_the_bundle_gives_the_runners_flags_and_the_tokens_a_call(chanting):
    (bundle,) = chanting.releases.glob("0*")
    runner = json.loads((bundle / "manifest.json").read_text())["runner"]
    assert "--eval_mode 2 --ngram 3 --window 2 --gcap 2" in runner["command"]
    assert 2 < float(re.search(r"took ([\d.]+) tokens a call", (bundle / "report.html").read_text())[1]) <= 3


@pytest.mark.parametrize("kind", QNN_RUNNERS)
def test_a_lab_counts_what_the_stock_runner_accepts(kind, chanting, tmp_path):
    (bench := Bench(tmp_path / "bench", qnn_runner=kind)).plug("A1")
    project = Project(shutil.copytree(chanting.folder, tmp_path / "copy"), "npu")
    (target,), (bundle,) = (request := project.request()).targets, project.releases.glob("0*")
    prompts = [DevicePrompt(text="", tokens=request.checkpoint.tokenizer().encode(PROMPT), is_timed=True)]
    files = (bundle / "model.pte", bundle / "tokenizer.json")
    order, by_digest = order_of(*files, runner=target.runner, prompts=prompts, new_tokens=41)
    trials = run_on_phone(order, by_digest, bench.config(), "A1")
    quantized = project.artifact("quantize npu").folder
    simulation = Simulation(function=target.backend.simulation.function, quantized=quantized, context=96)
    subject = Subject(model=files[0], simulation=simulation)
    agreement = judge_trials(trials, order, request.checkpoint, subject, files[1], 1.0)["model"]
    assert (agreement.problem, agreement.same) == (None, agreement.tokens) and agreement.tokens >= 41
    (speed,) = result_of(LabReport(outcome="ran", trials=trials), "model", prompts, agreement, False, "").speeds
    assert 1.5 < speed.tokens_per_call.median <= 3


def test_a_sweep_builds_each_shape_with_flags_of_its_own(project):
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG + SHAPE)
    keys = ("ngram=auto", "tune.ngram=[3, 4]", "gcap=auto", "tune.gcap=[1, 2]")
    (target,) = project.request(*(f"targets.npu.{key}" for key in keys)).targets
    found = [
        (c.runner.flags["ngram"], c.runner.flags["gcap"], *c.options.ar_lengths.values()) for c in target.candidates
    ]
    assert found == [("3", "1", 6, 16), ("3", "2", 8, 16), ("4", "1", 9, 16), ("4", "2", 12, 16)]


@pytest.mark.exhaustive
def test_tune_times_each_shape_on_a_labs_phone(chanting, bucket, tmp_path, monkeypatch):
    (bench := Bench(tmp_path / "bench")).plug("A1")
    project = Project(shutil.copytree(chanting.folder, tmp_path / "copy"), "npu")
    keys = (f"publish.remote={bucket.address}", "targets.npu.benchmark={repeats: 1, new_tokens: 30, prompt_tokens: 8}")
    with serving(project) as server:
        monkeypatch.setenv("PREFECT_API_URL", f"{server.base_url}/api")
        monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
        with working(bench, "north"):
            tuned = project.json("tune", "pteline.yaml", "--ngram", "2,4", *(f"--set={key}" for key in keys))
    per_call = {c["lookahead"]["ngram"]: c["speeds"][0]["tokens_per_call"]["median"] for c in tuned["candidates"]}
    assert 1 < per_call[2] <= 2 and per_call[2] < per_call[4] <= 4
    assert tuned["best"] == max(tuned["candidates"], key=lambda candidate: candidate["decode_tps"])
