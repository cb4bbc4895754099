"""What the first release stored opens today. That release's own code, from git's history, writes it."""

import json
import subprocess
import sys
import tarfile

import pytest

from project import CONFIG, NPU_CONFIG, ROOT, Project, needs_npu
from tiny import save_tiny

FIRST_RELEASE = "5102dda"
APP_FILES = {
    "model.pte",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "golden.json",
    "release.json",
}
pytestmark = needs_npu()


def test_its_workspace_and_releases_are_listed_verified_run_scored_and_added_to(tmp_path):
    archive = ["git", "archive", "--output", tmp_path / "first.tar", FIRST_RELEASE]
    if subprocess.run(archive, cwd=ROOT, capture_output=True, check=False).returncode:
        pytest.skip("this copy has no git history")
    with tarfile.open(tmp_path / "first.tar") as file:
        file.extractall(first := tmp_path / "first")
    save_tiny(tmp_path / "mine" / "checkpoint")
    config = CONFIG.replace("8da4w", "none") + NPU_CONFIG.partition("targets:\n")[2]
    (project := Project(tmp_path / "mine")).folder.joinpath("pteline.yaml").write_text(
        config.replace("    num_sharding: 2\n", "")
    )
    project.call("-m", "pteline", "stage", "publish", "pteline.yaml", program=sys.executable, PYTHONPATH=str(first))
    assert not list(project.workspace.glob("artifacts/*/files/graph.json"))

    project.call("releases", "verify", "tiny")
    assert project.json("gc", "--all")["kept_artifacts"] == 2
    assert project.json("generate", project.releases, "--prompt", "Hi", "--max-new-tokens", 3)["outputs"][0]["tokens"]
    score = project.json("eval", project.releases.with_name("npu"), "--text", "pteline.yaml")
    assert score["simulated"] and 0 < score["kl"] < 0.005
    assert project.json("releases", "history", "tiny", "--target", "cpu")["moves"][0]["version"] == 1
    for target in ("npu", "cpu"):
        project.call("releases", "pull", "tiny", "--target", target, "--app", "--to", "app")
        names = {path.name for path in (project.folder / "app").iterdir()}
        assert names - {"special_tokens_map.json"} == APP_FILES
    (golden,) = json.loads((project.folder / "app" / "golden.json").read_text())["prompts"]
    assert (golden["text"], golden["expected"]) == ("<s>user\nOnce upon a time</s>\n<s>assistant\n", None)

    project.build_here("publish cpu", "targets={cpu: {backend: xnnpack, quantization: none, max_seq_len: 32}}")
    assert [path.name[:4] for path in sorted(project.releases.glob("0*"))] == ["0001", "0002"]
