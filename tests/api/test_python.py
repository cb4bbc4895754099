"""The public Python surface."""

import json
import re
import tempfile
from pathlib import Path

import psutil
import pytest

import pteline
from bundles import publish
from project import ROOT, STAGES
from pteline.store.releases import ReleaseStore


def test_the_manual_lists_every_public_name():
    page = (ROOT / "docs" / "python.md").read_text()
    names = [name for name in pteline.__all__ if name != "releases"] + [
        f"releases.{n}" for n in pteline.releases.__all__
    ]
    assert [name for name in names if not re.search(rf"`(pteline\.)?{name}\b", page)] == []
    assert all(getattr(pteline, name) for name in pteline.__all__) and (ROOT / "pteline" / "py.typed").exists()


def test_plan_gives_what_the_command_prints_and_bad_input_is_typed(published):
    config, where = published.folder / "pteline.yaml", {"workspace": published.workspace}
    planned = pteline.plan(config, overrides={"targets.cpu.max_kl": 0.25}, **where)
    printed = published.json("plan", "pteline.yaml", "--set", "targets.cpu.max_kl=0.25")
    assert planned.model_dump(mode="json") == printed
    assert [name for name, stage in planned.targets["cpu"].stages.items() if stage.cached] == STAGES[:4]
    for call in (
        lambda: pteline.run({"name": "a"}, **where),
        lambda: pteline.run(config, channel="v2", **where),
        lambda: pteline.plan(config, targets="npu", **where),
        lambda: pteline.load(published.folder / "none"),
        lambda: pteline.releases.promote("tiny", version=9, **where),
    ):
        with pytest.raises(pteline.InputError):
            call()


def test_a_loaded_model_streams_outlives_bad_calls_and_leaves_nothing_behind(first_run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, pieces = set(psutil.Process().children(recursive=True)), []
    with pteline.load(first_run.releases) as model:
        first = model.generate("Hi", system="Be brief.", max_new_tokens=8, on_text=pieces.append)
        started = set(psutil.Process().children(recursive=True)) - before
        for arguments in (
            {"prompt": "~" * 99},
            {},
            {"prompt": "a", "max_new_tokens": 0},
            {"prompt": "a", "system": "b", "raw": True},
        ):
            with pytest.raises(pteline.InputError):
                model.generate(**arguments)
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        with pytest.warns(UserWarning, match="does not see `tools`"):
            assert model.generate(messages=turns, tools=[{"name": "f"}], max_new_tokens=8).tokens == first.tokens
        assert "".join(pieces) == first.text and started and all(each.is_running() for each in started)
    assert not psutil.wait_procs(started, 10)[1] and not list(tmp_path.iterdir())


def test_chat_keeps_its_cache_and_answers_as_a_fresh_conversation_would(published, tmp_path):
    line = f"printf 'a\\nb\\n' | pteline chat '{published.releases}' --max-new-tokens 1 --json"
    told = json.loads(published.shell(line))
    assert [turn["role"] for turn in told["messages"]] == ["user", "assistant"] * 2
    (earlier := tmp_path / "earlier.json").write_text(json.dumps(told["messages"][:-1]))
    (fresh,) = published.json("generate", published.releases, "--messages", earlier, "--max-new-tokens", 1)["outputs"]
    first, second = told["outputs"]
    assert second["tokens"] == fresh["tokens"]
    assert first["prompt_tokens"] + second["prompt_tokens"] == fresh["prompt_tokens"]


def test_a_channels_history_goes_on_from_one_that_the_first_release_wrote(tmp_path, monkeypatch):
    store, where = ReleaseStore(tmp_path / "tiny" / "cpu"), {"remote": tmp_path}
    for model in "abc":
        publish(store, model)
    for version in (1, 2):
        pteline.releases.promote("tiny", version=version, **where)
    channel = json.loads((path := Path(store.location, "channels/stable.json")).read_text())
    path.write_text(json.dumps({key: value for key, value in channel.items() if key != "moves"}))

    monkeypatch.setenv("PTELINE_USER", "ci")
    pteline.releases.promote("tiny", force=True, note="urgent", **where)
    assert pteline.releases.rollback("tiny", note="it crashed", **where).version == 2
    moves = pteline.releases.history("tiny", channel="stable", **where).moves
    assert [(move.version, move.action, move.by, move.note, bool(move.at)) for move in moves] == [
        (2, "rollback", "ci", "it crashed", True),
        (3, "force", "ci", "urgent", True),
        (2, None, None, None, True),
        (1, None, None, None, False),
    ]
    pulled = pteline.releases.pull("tiny", tmp_path.with_name(f"{tmp_path.name} pulled"), **where)
    assert (pulled.channel, pulled.version) == ("latest", 3) and "`stable` is version 2" in pulled.warnings[0]
