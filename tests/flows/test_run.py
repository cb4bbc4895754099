"""`pteline run`, as a user runs it: real Prefect, real compiler, real runtime."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from bundles import publish
from project import STAGES, reused
from pteline.store.releases import ReleaseStore
from s3_server import relaying
from tiny import edit_tensors


def test_a_cold_run_prints_one_json_document_and_nothing_else(first_run):
    printed = json.loads((first_run.folder / "printed.json").read_text())
    target = json.loads(printed["stdout"])["targets"]["cpu"]
    assert printed["stderr"] == ""
    assert (target["status"], list(target["stages"]), reused(target)) == ("published", STAGES, [])
    assert all(stage["seconds"] > 0 and stage["peak_rss_bytes"] > 1e7 for stage in target["stages"].values())
    assert Path(target["bundle"]).parent == first_run.releases
    assert not first_run.processes()


def test_the_bundle_holds_what_its_manifest_says(first_run):
    (bundle,) = first_run.releases.glob("0001-*")
    manifest = json.loads((bundle / "manifest.json").read_text())
    names = [
        "chat_template.jinja",
        "golden.json",
        "model.pte",
        "report.html",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert manifest["files"] == {name: hashlib.sha256((bundle / name).read_bytes()).hexdigest() for name in names}
    assert manifest["format_version"] == 1
    assert manifest["config"]["targets"]["cpu"]["max_kl"] == 0.3
    assert manifest["versions"]["executorch"].startswith(manifest["runner"]["release"])
    rungs = {rung["name"]: rung for rung in manifest["measurements"]["rungs"]}
    assert rungs["device"]["status"] == "not run"
    assert 0.01 < rungs["host"]["score"]["kl"] < 0.3
    assert "in prefill at the end of the context, over 11 positions up to 62" in (bundle / "report.html").read_text()


def test_prefect_recorded_each_task_with_those_that_it_needs(first_run):
    with closing(sqlite3.connect(first_run.workspace / "prefect" / "server" / "prefect.db")) as database:
        rows = list(database.execute("select id, name, state_name, task_inputs from task_run"))
        assert list(database.execute("select state_name from flow_run")) == [("Completed",)]
    names = {id_: name for id_, name, _, _ in rows}
    needs = {name: {names[i["id"]] for ids in json.loads(given).values() for i in ids} for _, name, _, given in rows}
    assert {state for _, _, state, _ in rows} == {"Completed"}
    assert needs == {
        "calibrate statistics": set(),
        "calibrate reference": set(),
        "quantize cpu": {"calibrate statistics"},
        "shard cpu parts": {"quantize cpu"},
        "lower cpu part-1": {"shard cpu parts"},
        "lower cpu part-2": {"shard cpu parts"},
        "lower cpu assembly": {"shard cpu parts", "lower cpu part-1", "lower cpu part-2"},
        "validate cpu": {"calibrate reference", "lower cpu assembly"},
        "publish cpu": {"validate cpu"},
    }


def test_a_run_after_moving_and_touching_the_checkpoint_reuses_every_stage(published):
    moved = (published.folder / "checkpoint").rename(published.folder / "moved here")
    for path in moved.iterdir():
        os.utime(path)
    assert reused(published.run("--set", "model.source=moved here")) == STAGES
    assert len(list(published.releases.glob("0*"))) == 1
    with closing(sqlite3.connect(published.workspace / "prefect" / "server" / "prefect.db")) as database:
        assert list(database.execute("select count(*) from task_run where state_name = 'Cached'")) == [(9,)]


def test_one_changed_weight_reruns_all(published):
    weights = published.folder / "checkpoint" / "model.safetensors"
    edit_tensors(weights, lambda tensors: tensors["model.norm.weight"][0].add_(1e-3))
    plan = published.plan()
    assert (plan["stages"]["calibrate"]["reasons"], reused(plan)) == (["checkpoint changed"], [])
    before = set(published.workspace.glob("artifacts/*"))
    built = published.build_here("publish cpu")
    assert not {folder.parent for folder in built.values()} & before
    assert len(list(published.releases.glob("0002-*"))) == 1


def test_another_context_reuses_the_stages_before_lower_and_gc_frees_the_old(published):
    longer = ("--set", "targets.cpu.max_seq_len=96")
    assert published.plan(*longer)["stages"]["lower"]["reasons"] == ["max_seq_len changed"]
    target = published.run(*longer)
    assert (reused(target), target["version"]) == (["calibrate", "quantize", "shard"], 2)
    report = Path(target["report"]).read_text()
    assert "Since version 1" in report and "What differs: max_seq_len: 64 → 96." in report
    assert published.json("gc", "--dry-run")["removed_artifacts"] == 5
    assert published.json("gc")["removed_artifacts"] == 5
    assert reused(published.plan(*longer)) == STAGES
    assert published.json("gc", "--all")["kept_artifacts"] == 0
    assert len(list(published.releases.glob("*/model.pte"))) == 2


def test_what_was_deleted_or_corrupted_is_rebuilt_and_nothing_else(published):
    quantized, model = published.artifact("quantize cpu"), published.artifact("lower cpu assembly")
    original = (model.folder / "model.pte").read_bytes()
    shutil.rmtree(quantized.folder.parent)
    (model.folder / "model.pte").write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
    (released,) = published.releases.glob("*/model.pte")
    released.unlink()
    assert published.plan()["stages"]["quantize"]["reasons"] == ["its artifact is missing or damaged"]
    target = published.run()
    assert (reused(target), target["version"]) == (["calibrate", "shard", "validate"], 1)
    assert released.read_bytes() == original


def test_damage_to_prefects_own_files_costs_only_its_history(published):
    for path in (published.workspace / "prefect").rglob("*"):
        if path.is_file():
            path.write_bytes(b"damaged" * 100)
    assert reused(published.run()) == STAGES


def test_a_damaged_scale_is_rejected_with_quantize_as_the_cause(published):
    shutil.rmtree(published.workspace / "releases")
    quantized = published.artifact("quantize cpu")
    edit_tensors(
        quantized.folder / "layers.0.safetensors", lambda t: t["layers.0.mlp.down_proj.scales"][5, 1].mul_(1000)
    )
    published.reseal(quantized)
    published.build_here("lower cpu assembly")
    target = published.run(expect=3)
    assert (target["status"], target["cause"], target["bundle"]) == ("rejected", "quantize", None)
    assert (target["stages"]["validate"]["status"], target["stages"]["publish"]["status"]) == ("failed", "not run")
    assert "Rejected." in Path(target["report"]).read_text()
    with closing(sqlite3.connect(published.workspace / "prefect" / "server" / "prefect.db")) as database:
        failed = database.execute("select name, run_count from task_run where state_name = 'Failed'")
        assert list(failed) == [("validate cpu", 1)]
    assert "Cause: quantize" in published.call("stage", "validate", "pteline.yaml", expect=3).stderr
    published.call("stage", "publish", "pteline.yaml", expect=3)
    assert not (published.workspace / "releases").exists()


def test_scales_damaged_in_lowering_are_rejected_with_lower_as_the_cause(published):
    lowered = published.artifact("lower cpu part-1")
    for path in lowered.folder.glob("data/scale_*"):
        path.write_bytes(path.read_bytes()[:2] * (path.stat().st_size // 2))
    published.reseal(lowered)
    published.build_here("validate cpu ladder")
    assert published.stage("validate", expect=3)["cause"] == "lower"


def test_a_rejected_target_does_not_hold_back_another_and_gates_measure_nothing_again(published):
    strict = "{backend: xnnpack, max_seq_len: 64, prefill_ar_len: 16, num_sharding: 2, max_kl: 0.001}"
    arguments = ("--set", f"targets.strict={strict}", "--set", "publish.remote=shared store")
    targets = published.json("run", "pteline.yaml", *arguments, expect=3)["targets"]
    assert {name: target["status"] for name, target in targets.items()} == {"cpu": "published", "strict": "rejected"}
    assert [path.name for path in (published.folder / "shared store" / "tiny").iterdir()] == ["cpu"]
    assert reused(targets["strict"]) == ["calibrate", "quantize", "shard", "lower"]
    assert not list(published.workspace.glob("logs/*/validate-strict-ladder.log"))


def test_a_release_worse_than_stable_is_held_back_and_may_hold_back_the_rest(published):
    store = ReleaseStore(published.releases)
    ours = store.find("latest").manifest
    publish(store, "better", kl=ours.score["kl"] - 0.01, text=ours.inputs.validation_text)
    published.call("releases", "promote", "pteline.yaml")
    other = "targets.other={backend: xnnpack, max_seq_len: 64, prefill_ar_len: 16, num_sharding: 2}"
    settings = ("--set", other, "--set", "publish={max_kl_increase: 0.009, all_or_nothing: true}")
    targets = published.json("stage", "publish", "pteline.yaml", *settings, expect=3)["targets"]
    assert [(t["status"], t["cause"]) for t in targets.values()] == [("rejected", "stable"), ("rejected", "held_back")]
    assert (store.find("latest").version, (published.releases.parent / "other").exists()) == (2, False)
    assert published.stage("publish", "--set", "publish.max_kl_increase=0.011")["version"] == 1


def test_a_passing_fault_is_retried_and_a_failed_upload_to_the_cache_is_a_warning(published, bucket, s3_endpoint):
    lost = []

    def fault(method, path, headers):
        is_first_model = method == "PUT" and path.endswith("/model.pte") and not lost
        lost.extend([path] * is_first_model)
        return "lose request" if is_first_model or (method == "PUT" and "/cache/files/" in path) else None

    stores = ("--set", f"publish.remote={bucket.address}", "--set", f"cache.remote={bucket.address}/cache")
    with relaying(s3_endpoint, fault) as endpoint:
        target = published.run(*stores, AWS_ENDPOINT_URL=endpoint, AWS_MAX_ATTEMPTS="1")
    assert (target["status"], len(lost)) == ("published", 1)
    assert [warning for warning in target["warnings"] if warning.startswith("cache.remote lacks")]
    with closing(sqlite3.connect(published.workspace / "prefect" / "server" / "prefect.db")) as database:
        assert list(database.execute("select name from task_run where run_count > 1")) == [("publish cpu",)]
