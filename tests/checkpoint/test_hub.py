"""Models and data sets by hub id, through the real client."""

import json
import shutil

import pytest

from stand_in_hub import serving
from tiny import edit_json


@pytest.fixture
def hub(project, tmp_path):
    shutil.copytree(project.folder / "checkpoint", tmp_path / "hub/owner/model")
    with serving(tmp_path / "hub") as (environment, sent):

        def plan(override, expect=0):
            return project.call("plan", "pteline.yaml", "--set", override, expect=expect, **environment).stderr

        plan.root, plan.sent = tmp_path / "hub/owner", sent
        yield plan


def test_only_one_form_of_the_weights_is_downloaded_and_none_of_a_model_that_is_refused(hub):
    edit_json(shutil.copytree(hub.root / "model", hub.root / "moe") / "config.json", num_local_experts=8)
    assert "mixture of experts" in hub("model.source=owner/moe", expect=2)
    assert "model.safetensors" not in hub.sent
    (hub.root / "model/pytorch_model.bin").write_text("the same again")
    (hub.root / "model/busy").touch()  # the next request is refused, and must be made again
    hub("model.source=owner/model")
    assert "model.safetensors" in hub.sent and "pytorch_model.bin" not in hub.sent


def test_a_gated_or_unknown_model_is_bad_input(hub):
    (hub.root / "model/gated").touch()
    assert "model.source: owner/model is gated. Accept its terms" in hub("model.source=owner/model", expect=2)
    assert "owner/other is no path here, and the Hugging Face hub" in hub("model.source=owner/other", expect=2)


def test_a_hub_that_cannot_be_reached_is_bad_input(project, tmp_path):
    with serving(tmp_path) as (environment, _):
        pass
    finished = project.call("plan", "pteline.yaml", "--set", "model.source=owner/model", expect=2, **environment)
    assert "owner/model is no path here" in finished.stderr and len(finished.stderr.splitlines()) == 1


def test_a_data_set_is_read_in_ranges_from_the_split_that_suits(hub):
    (hub.root / "chats/data").mkdir(parents=True)
    rows = (json.dumps({"text": "All work and no play. " * 50}) + "\n") * 60_000
    for name, content in {"data/train.jsonl": rows, "data/test.jsonl": rows[:11_000], "README.md": "Hi"}.items():
        (hub.root / "chats" / name).write_text(content)
    hub("calibration.data=owner/chats")
    assert list(hub.sent) == ["train.jsonl"] and hub.sent["train.jsonl"] < 0.7 * len(rows)
    assert "hf://datasets/owner/none is no path here" in hub("calibration.data=hf://datasets/owner/none", expect=2)
