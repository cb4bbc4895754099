"""A Qualcomm target from the command line."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from bench import QNN_RUNNERS, Bench, order_of
from project import CONFIG, NPU_CONFIG, STAGES, Project, finish, needs_npu, reused, wait_until
from pteline.backends.qnn.simulation import no_rounding
from pteline.device.orders import Script
from pteline.evaluation.device_answers import judge_trials
from pteline.evaluation.measurements import Simulation, Subject
from pteline.files import file_digest
from pteline.lab.android import run_on_phone
from tiny import edit_tensors, kl, npu_logits, save_tiny, transformers_logits
from weekly import write_rows

pytestmark = needs_npu()


@pytest.fixture
def npu(made_once, tmp_path):
    """A copy of a project that has published a hybrid, weight-shared file in two shards."""

    def build(folder):
        shutil.copytree(made_once("checkpoint", save_tiny), folder / "checkpoint")
        (folder / "pteline.yaml").write_text(NPU_CONFIG)
        finished = Project(folder).call("run", "pteline.yaml", "--json")
        assert (json.loads(finished.stdout)["targets"]["npu"]["status"], finished.stderr) == ("published", "")

    return Project(shutil.copytree(made_once("npu", build), tmp_path / "my copy"), "npu")


def test_the_bundle_says_what_ran_and_what_did_not(npu):
    described = npu.json("inspect", npu.releases)
    manifest, (report,) = described["manifest"], npu.releases.glob("*/report.html")
    assert manifest["versions"]["qnn_sdk"].startswith("2.49")
    assert [name for name, runner in described["runners"].items() if runner["accepts"]] == ["qnn_llama_runner"]
    places = {row["tensor"]: len(row["places"]) for row in described["shared_encodings"]["tensors"]}
    assert (places["the V cache of layer 1"], places["the edge after shard 1"]) == (4, 4)
    assert described["shared_encodings"]["status"] == "passed"
    assert [rung["status"] for rung in manifest["measurements"]["rungs"]][-2:] == ["passed", "not run"]
    assert manifest["measurements"]["rungs"][-2]["title"] == "a twin of the .pte on the emulator"
    shipped, twin = manifest["measurements"]["runs"]
    assert (shipped["file"], shipped["sha256"], shipped["ran_on"]) == ("model.pte", manifest["files"]["model.pte"], [])
    assert twin["sha256"] == file_digest(npu.artifact("validate npu twin-assembly").folder / "model.pte")
    summary = npu.call("stage", "publish", "pteline.yaml").stdout
    for text in (report.read_text(), manifest["measurements"]["what_ran"], summary):
        assert "model.pte itself has not run. Its twin, compiled without shared weights, ran on: Qualcomm" in text
    assert "a call of prefill_forward reads" in report.read_text()


def test_the_simulation_answers_examples_as_transformers_does(npu):
    asked = {"Rain": "never said", "The kettle boiled over": ".", "A gate": ".", "She opened it, and left": "."}
    write_rows(npu.folder / "mine.jsonl", [{"prompt": key, "completion": value} for key, value in asked.items()])
    settings = "validation={examples: mine.jsonl, match: regex, max_new_tokens: 12, min_pass_rate: 0.8}"
    target = npu.stage("validate", "--set", settings, expect=3)
    assert (target["cause"], target["metrics"]["pass_rate"]) == ("examples", 0.75)
    for example in json.loads(Path(target["report"]).with_name("validation.json").read_text())["examples"]:
        prompt, answer = example["answer"]["question"]["tokens"], example["answer"]["tokens"]
        rows = transformers_logits(npu.folder / "checkpoint", prompt + answer)[len(prompt) - 1 : -1]
        # Each token is transformers' best, or nearly: an ordinary one lacks over 3 nats.
        assert len(answer) == 12 and (rows.amax(1) - rows[range(12), answer]).max() < 0.2


def test_ranges_from_a_short_conversation_hold_far_into_the_context(project):
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    write_rows(project.folder / "mine.jsonl", [{"prompt": "Is the kettle on?", "completion": "It boiled over."}])
    built = project.build_here("quantize npu", "calibration.data=mine.jsonl")
    tokens = 12 * json.loads((built["calibrate statistics"] / "windows.json").read_text())["windows"][0]
    rounded, exact = (npu_logits(built["quantize npu"], tokens, each) for each in (None, no_rounding))
    assert kl(exact, rounded) < 0.001


def test_the_emulator_agrees_with_the_simulation_and_is_never_timed(npu):
    target = npu.stage("validate", "--set", "targets.npu.device=host")
    assert (target["device"]["outcome"], target["device"]["speeds"]) == ("emulated", [])
    assert [len(run["ran_on"]) for run in target["runs"]] == [0, 2]
    assert "Not run on a device, so not timed" in Path(target["report"]).read_text()


@pytest.mark.parametrize("kind", QNN_RUNNERS)
def test_through_adb_the_runner_gives_the_simulations_answer(kind, npu, tmp_path):
    """Only the twin loads on an emulator."""
    built = npu.build_here("validate npu prompts", "targets.npu.device=host")
    written, bench = (
        Script.read(built["validate npu prompts"] / "script.json"),
        Bench(tmp_path / "bench", qnn_runner=kind),
    )
    (request,) = npu.request().targets
    files = (built["validate npu twin-assembly"] / "model.pte", built["calibrate reference"] / "tokenizer.json")
    needs = {"runner": request.runner, "tools": request.tool_versions, "prompts": written.prompts[:1], "new_tokens": 4}
    bench.plug("A1")
    order, by_digest = order_of(*files, **needs)
    trials = run_on_phone(order, by_digest, bench.config(), "A1")
    simulation = Simulation(function=request.backend.simulation.function, quantized=built["quantize npu"], context=96)
    host = (npu.request().checkpoint, Subject(model=files[0], simulation=simulation), files[1], 1.0)
    right, wrong = (
        judge_trials(trials, order.model_copy(update={"prompts": [prompt]}), *host)["model"]
        for prompt in written.prompts[:2]
    )
    assert (right.problem, right.tokens, trials["model"].readings[0].decoded) == (None, 4, 3) and wrong.problem


def test_generate_and_eval_find_their_stand_ins_or_say_how_to(npu, tmp_path):
    arguments = ("--raw", "--prompt", "~" * 85, "--max-new-tokens", 4)
    assert npu.json("gc", "--all")["kept_artifacts"] == 2  # the twin and the quantized weights
    hybrid = npu.call("generate", npu.releases, *arguments)
    assert "85 prompt tokens, 4 generated; load" in hybrid.stderr and "decode" in hybrid.stderr
    assert "twin" in hybrid.stderr and "takes 80 tokens at most" in hybrid.stderr
    other = npu.json("generate", npu.releases, *arguments, "--model-mode", "kv", "--kv-updater", "shift_pointer")
    assert other["longest_stock_prompt"] == 95 and len(other["outputs"][0]["tokens"]) == 4
    assert "context of 96" in npu.call("generate", npu.releases, "--prompt", "~" * 96, expect=2).stderr
    score = npu.json("eval", npu.releases, "--text", "pteline.yaml", "--model", "checkpoint")
    assert score["simulated"] and 0 < score["kl"] < 0.01

    away = shutil.copytree(npu.releases, tmp_path / "away")
    elsewhere = ("--workspace", tmp_path / "empty")
    assert "weight_sharing: false" in npu.call("generate", away, *arguments, *elsewhere, expect=2).stderr
    scoring = ("eval", away, "--text", "pteline.yaml", "--model", "checkpoint", *elsewhere)
    assert "--workspace that built it" in npu.call(*scoring, expect=2).stderr


def test_another_soc_ar_length_or_shard_count_reuses_calibrate_and_quantize(npu):
    for change in ("soc=SM8750", "prefill_ar_len=32", "num_sharding=1", "max_seq_len=128", "model_mode=kv"):
        cached = reused(npu.plan("--set", f"targets.npu.{change}"))
        assert cached[:2] == ["calibrate", "quantize"] and "lower" not in cached
    # The twin that was validated is this very file.
    assert reused(npu.plan("--set", "targets.npu.weight_sharing=false")) == STAGES[:4]


def test_a_shard_that_fails_reruns_alone(npu):
    longer = ("--set", "targets.npu.prefill_ar_len=32")
    process = npu.start("stage", "lower", "pteline.yaml", "--json", *longer)
    wait_until(lambda: len(list(npu.workspace.glob("logs/*/lower-npu-part-1.log"))) == 2)
    wait_until(npu.worker).send_signal(signal.SIGSEGV)
    assert "lower npu part-1 crashed" in finish(process, expect=1).stderr
    logs = Path(npu.json("stage", "lower", "pteline.yaml", *longer)["logs"])
    assert sorted(log.stem for log in logs.iterdir()) == ["lower-npu-assembly", "lower-npu-part-1"]


def test_compiling_again_gives_the_same_release(npu):
    for artifact in [npu.artifact("lower npu part-2"), npu.artifact("validate npu twin-part-1")]:
        shutil.rmtree(artifact.folder.parent)
    target = npu.stage("publish")
    assert (target["version"], reused(target)) == (1, ["calibrate", "quantize", "shard", "publish"])


def test_a_file_that_does_not_compute_its_simulation_is_rejected(npu):
    shard = npu.artifact("shard npu part-2")
    edit_tensors(shard.folder / "layers.1.safetensors", lambda t: t["layers.1.mlp.down_proj.scales"].mul_(1.2))
    npu.reseal(shard)
    built = npu.build_here("validate npu gates")
    verdict = json.loads((built["validate npu gates"] / "validation.json").read_text())
    assert verdict["cause"] == "lower" and "KL to the simulation in decode" in verdict["message"]


def test_without_the_compiler_doctor_and_plan_explain_and_other_targets_run(published):
    (published.folder / "pteline.yaml").write_text(CONFIG + NPU_CONFIG.partition("targets:\n")[2])
    lacking = {"QNN_SDK_ROOT": str(published.folder / "no sdk")}
    checks = {check["name"]: check for check in published.json("doctor", **lacking)["checks"]}
    assert not checks["qnn"]["usable"] and "QNN_SDK_ROOT" in checks["qnn"]["detail"]
    assert (
        "libQnnHtp.so is missing" in published.json("plan", "pteline.yaml", **lacking)["targets"]["npu"]["unavailable"]
    )
    targets = published.json("run", "pteline.yaml", expect=1, **lacking)["targets"]
    assert (targets["cpu"]["status"], targets["npu"]["status"]) == ("published", "failed")
    assert (targets["npu"]["error"]["kind"], list(targets["npu"]["stages"])) == ("unavailable", STAGES)
