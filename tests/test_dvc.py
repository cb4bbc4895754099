import json
import shutil
from itertools import pairwise
from pathlib import Path

from project import CONFIG, STAGES, reused
from pteline.cli.init import dvc_pipeline
from pteline.config import load_config

AUTHOR = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "test"), ("EMAIL", "test@example.org"))
}


def test_this_repositorys_pipeline_is_the_one_that_init_writes():
    assert (Path(__file__).parents[1] / "dvc.yaml").read_text() == dvc_pipeline("configs/smollm2-135m.yaml")


def test_init_quotes_the_source_and_overwrites_nothing(project):
    assert "already exists" in project.call("init", "checkpoint", expect=2).stderr
    assert (project.folder / "pteline.yaml").read_text() == CONFIG
    (project.folder / "pteline.yaml").unlink()
    odd = (project.folder / "checkpoint").rename(project.folder / 'My "Model": #1')
    project.call("init", odd.name, "--no-dvc")
    config = load_config(project.folder / "pteline.yaml")
    assert (config.name, config.model.source) == ("my-model-1", str(odd))
    assert project.plan()["max_seq_len"] == 512


def test_stage_does_not_replace_a_folder_of_the_users(project):
    (project.folder / "calibrate").mkdir()
    (project.folder / "calibrate" / "notes.txt").write_text("mine")
    assert "did not put there" in project.call("stage", "calibrate", "pteline.yaml", "--out", ".", expect=2).stderr


def test_dvc_works_in_a_users_folder_after_init(published, tmp_path):
    project = published

    def call(program, *arguments):
        return project.call(*arguments, program=program, DVC_SITE_CACHE_DIR=str(tmp_path / "dvc"), **AUTHOR).stdout

    (project.folder / "pteline.yaml").unlink()
    project.call("init", "checkpoint")
    (project.folder / "pteline.yaml").write_text(CONFIG)
    for name in ("prefect", "releases"):
        shutil.rmtree(project.workspace / name)
    assert call("dvc", "config", "core.analytics").strip() == "false"
    dag = call("dvc", "dag", "--dot")
    assert all(f'"{first}" -> "{second}"' in dag for first, second in pairwise(STAGES))

    call("dvc", "repro")
    outputs = project.folder / "outputs"
    assert (outputs / "publish/cpu/model.pte").read_bytes() == (outputs / "lower/cpu/model.pte").read_bytes()
    assert not (project.workspace / "prefect").exists()
    assert call("dvc", "repro").count("didn't change, skipping") == 5
    call("git", "add", "--all")
    call("git", "commit", "--message", "Export")

    call("dvc", "exp", "run", "-S", "pteline.yaml:targets.cpu.max_seq_len=48")
    change = json.loads(call("dvc", "metrics", "diff", "--json"))["outputs/metrics.json"]["cpu.kl"]
    assert change["old"] != change["new"]
    plots = json.loads(call("dvc", "plots", "diff", "--json"))["data"]
    assert len(plots) == 3 and "estimated_kl" in json.dumps(plots["outputs/plots/size/cpu.json"])
    target = project.run()
    assert (reused(target), target["version"]) == (STAGES, 2)

    # DVC cannot see the checkpoint; the fingerprint must.
    before = (outputs / "fingerprint.json").read_text()
    (project.folder / "checkpoint" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    call("dvc", "repro", "calibrate")
    assert (outputs / "fingerprint.json").read_text() != before
