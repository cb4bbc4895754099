import fcntl
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path

import pytest

from bundles import publish
from project import CONFIG, DVC_CONFIG, ROOT, STAGES, Project, reused
from pteline.cli.app import invoke
from pteline.cli.init import dvc_pipeline, prefect_deployments
from pteline.cli.run import run_stage
from pteline.cli.terminal import Terminal
from pteline.config import load_config
from pteline.errors import InputError
from pteline.pipeline.dvc_inputs import dependencies_of
from pteline.request.dvc_project import record_releases
from pteline.store.channels import promote, roll_back
from pteline.store.releases import ReleaseStore
from tiny import load_model


def test_this_repositorys_pipeline_is_the_one_that_init_writes():
    config = "configs/smollm2-135m.yaml"
    assert (ROOT / "dvc.yaml").read_text() == dvc_pipeline(config, dependencies_of(load_config(ROOT / config)))
    assert (ROOT / "prefect.yaml").read_text() == prefect_deployments(config, "smollm2-135m")


def test_init_quotes_the_source_and_overwrites_nothing(project):
    assert "already exists" in project.call("init", "checkpoint", expect=2).stderr
    assert (project.folder / "pteline.yaml").read_text() == CONFIG
    (project.folder / "pteline.yaml").unlink()
    odd = (project.folder / "checkpoint").rename(project.folder / 'My "Model": #1')
    project.call("init", odd.name, "--no-dvc")
    config = load_config(project.folder / "pteline.yaml")
    assert (config.name, config.model.source) == ("my-model-1", str(odd))
    assert project.plan()["max_seq_len"] == 512


@pytest.mark.parametrize(
    "name", ["calibrate/notes.txt", "calibrate/.env", "metrics.json", "fingerprint.json", "plots/error/cpu.json"]
)
def test_neither_stage_nor_init_claims_a_file_of_the_users(name, project, monkeypatch, capfd):
    (mine := project.folder / "outputs" / name).parent.mkdir(parents=True)
    mine.write_text('{"accuracy": 0.9}')
    monkeypatch.chdir(project.folder)
    stage = "validate" if name.startswith(("metrics", "plots")) else "calibrate"
    with pytest.raises(InputError, match="did not put it there"):
        run_stage(Terminal(as_json=True), project.request(), stage, Path("outputs"))
    (project.folder / "pteline.yaml").unlink()
    assert invoke(["init", "team/model"]) == 2 and "did not put it there" in " ".join(capfd.readouterr().err.split())


@pytest.mark.parametrize("channel", ["latest", "stable"])
def test_a_release_that_was_rolled_back_is_not_recorded_again(channel, published, tmp_path):
    store, earlier = ReleaseStore(published.releases), tmp_path / "earlier"
    shutil.rmtree(published.releases)
    promote(store, store.find(publish(store, "earlier").version), "stable")
    assert published.stage("publish")["version"] == 2
    promote(store, store.find(2), "stable")
    roll_back(store, channel, store.channel(channel))
    published.start_dvc(tmp_path / "storage")
    assert published.stage("publish")["version"] == 2
    assert (published.folder / "bundles/tiny/cpu/model.pte").read_bytes() == b"earlier"
    published.stage("publish", "--out", earlier)
    assert (earlier / "publish/cpu/model.pte").read_bytes() == b"earlier"


@pytest.mark.exhaustive  # tests/api/test_weekly.py runs the same pipeline
def test_dvc_works_in_a_users_folder_after_init(published):
    project = published

    def call(program, *arguments):
        return project.call(*arguments, program=program).stdout

    (project.folder / "pteline.yaml").unlink()
    project.call("init", "checkpoint")
    (project.folder / "pteline.yaml").write_text(CONFIG)
    assert project.folder / "dvc.lock" in map(Path, project.json("stage", "publish", "pteline.yaml")["dvc_files"])
    for name in ("prefect", "releases"):
        shutil.rmtree(project.workspace / name)
    assert call("dvc", "config", "core.analytics").strip() == "false"
    dag = call("dvc", "dag", "--dot")
    assert all(f'"{first}" -> "{second}"' in dag for first, second in pairwise(STAGES))

    call("dvc", "repro")
    outputs = project.folder / "outputs"
    assert (outputs / "publish/cpu/model.pte").read_bytes() == (outputs / "lower/cpu/model.pte").read_bytes()
    assert not (project.workspace / "prefect").exists()
    assert (
        call("dvc", "repro").count("didn't change, skipping") == 7 and json.loads(call("dvc", "status", "--json")) == {}
    )
    call("git", "add", "--all")
    call("git", "commit", "--message", "Export")

    call("dvc", "exp", "run", "-S", "pteline.yaml:targets.cpu.max_seq_len=48")
    change = json.loads(call("dvc", "metrics", "diff", "--json"))["outputs/metrics.json"]["cpu.kl"]
    assert change["old"] != change["new"]
    plots = json.loads(call("dvc", "plots", "diff", "--json"))["data"]
    assert len(plots) == 3 and "estimated_kl" in json.dumps(plots["outputs/plots/size/cpu.json"])
    target = project.run()
    assert (reused(target), target["version"]) == (STAGES[:-1], 2)  # the experiment moved only `trial`

    def rerun():
        return re.findall(r"Running stage '(\w+)'", call("dvc", "repro"))

    config = project.folder / "pteline.yaml"
    config.write_text(config.read_text().replace("max_kl: 0.3", "max_kl: 0.29"))
    assert rerun() == ["plan", "validate", "publish"]

    # A file that the config names only now is watched from then on.
    (text := project.folder / "mine.txt").write_text("Some words of my own. " * 200)
    config.write_text(config.read_text().replace("calibration:\n", "calibration:\n  data: mine.txt\n"))
    call("dvc", "repro", "plan")
    call("dvc", "repro", "plan")
    assert "plan" not in json.loads(call("dvc", "status", "--json"))
    text.write_text("Other words. " * 300)
    (project.folder / "checkpoint" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    changed = json.loads(call("dvc", "status", "--json"))["plan"][0]["changed deps"]
    assert changed == {"checkpoint": "modified", "mine.txt": "modified"}


def test_a_run_records_its_release_so_that_a_fresh_clone_pulls_the_same_bytes(published, tmp_path):
    project, place = published, "bundles/tiny/cpu/model.pte"
    (project.folder / "pteline.yaml").unlink()
    project.call("init", "checkpoint")
    (project.folder / "pteline.yaml").write_text(CONFIG)
    (project.folder / ".dvc" / "config").write_text(DVC_CONFIG.format(tmp_path / "storage"))
    bundle = Path(project.run()["bundle"])
    first = (bundle / "model.pte").read_bytes()
    assert project.shell("git rev-list --all") == ""
    project.shell("git add --all && git commit -q -m First && git tag first && dvc push")

    (project.folder / "notes.txt").write_text("staged, and not ours to commit")
    project.shell("git add notes.txt")
    second = shutil.copytree(bundle, tmp_path / "0002-next", copy_function=shutil.copyfile)
    (second / "model.pte").write_bytes(b"next")
    asked = load_config(project.folder / "pteline.yaml", ["publish={dvc_push: true, git_commit: true}"])
    with (project.folder / ".dvc/tmp/lock").open("w") as lock, ThreadPoolExecutor() as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a busy DVC does, and for longer than DVC waits by itself
        recording = pool.submit(record_releases, asked, {"cpu": second})
        assert not wait([recording], timeout=8).done
        fcntl.flock(lock, fcntl.LOCK_UN)
        recording.result()
    assert project.shell("git show --format=%s --name-only").split("\n\n") == [
        "Release tiny: cpu 0002-next",
        "bundles/tiny/cpu.dvc\n",
    ]
    assert project.shell("git status --short") == "A  notes.txt\n"

    project.call("clone", ".", tmp_path / "clone", program="git")
    clone = Project(tmp_path / "clone")
    assert clone.shell(f"dvc pull -q && cat {place}") == "next"
    clone.shell(
        "dvc get -q . bundles/tiny/cpu/model.pte --rev first -o got.pte && git checkout -q first && dvc pull -q"
    )
    assert (clone.folder / place).read_bytes() == (clone.folder / "got.pte").read_bytes() == first
    project.shell("git checkout -q first && dvc checkout")
    assert (project.folder / place).read_bytes() == first


def test_a_stage_that_writes_what_the_config_has_come_to_read_runs_before_anything_is_published(project, monkeypatch):
    (project.folder / "pteline.yaml").unlink()
    project.call("init", "checkpoint", "--prefect")
    assert 'config: "pteline.yaml"' in (project.folder / "prefect.yaml").read_text()
    (project.folder / "pteline.yaml").write_text(CONFIG.replace("calibration:\n", "calibration:\n  data: logs/*.txt\n"))
    (project.folder / "logs").mkdir()
    (project.folder / "logs" / "a.txt").write_text("Last week's words. " * 9)
    with (project.folder / "dvc.yaml").open("a") as file:
        file.write("  collect:\n    cmd: echo New words, and many more of them > logs/a.txt\n    outs: [logs/a.txt]\n")
    assert "collect writes logs" in project.call("repro", program="dvc", expect=255).stderr
    assert re.findall(r"Running stage '(\w+)'", project.shell("dvc repro plan")) == ["collect", "plan"]

    monkeypatch.chdir(project.folder)
    on_the_hub = load_config(Path("pteline.yaml"), ["model={source: team/base, adapter: ./next}"])
    assert dependencies_of(on_the_hub) == (["logs", "next"], True)


def test_init_writes_an_adapter_beside_its_base_and_says_where_that_came_from(project):
    from peft import LoraConfig, get_peft_model

    base = load_model(project.folder / "checkpoint")
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(project.folder / "Week 7")
    (project.folder / "pteline.yaml").unlink()
    assert "from base_model_name_or_path" in project.call("init", "Week 7", "--no-dvc").stdout
    assert 'source: "./checkpoint"\n  adapter: "./Week 7"' in (project.folder / "pteline.yaml").read_text()
    planned = project.json("plan", "pteline.yaml", "--set", "model={source: Week 7}")
    assert (planned["name"], planned["origins"]["base"]) == ("week-7", "./checkpoint")


def test_recording_is_checked_before_the_work(project):
    with pytest.raises(InputError, match="is in no DVC project"):
        project.request("publish.dvc_push=true")
    (project.folder / ".dvc").mkdir()
    (project.folder / "bundles/tiny/cpu").mkdir(parents=True)
    (project.folder / "bundles/tiny/cpu/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not put there"):
        project.request()
    assert project.request("publish.dvc=false")
