"""From a weekly fine-tune to the app, through `dvc repro` and from Python."""

import html
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from project import DVC_CONFIG, Project
from weekly import TARGET, expected_call, pefts_calls, rows, train_weeks

# The adapters are trained once for all tests, so the stage only has to put that week's in place.
TRAIN = 'rm -rf adapter && cp -r "../trained/$(cat week)" adapter && cp "../trained/$(cat week).jsonl" logs.jsonl'
SCRIPT = """
import json, shutil, sys
import pteline

assert not {"torch", "prefect", "pydantic"} & set(sys.modules)
told = {"steps": []}
for week in ("first", "buggy", "third"):
    shutil.rmtree("adapter", ignore_errors=True)
    shutil.copytree(f"../trained/{week}", "adapter")
    shutil.copy(f"../trained/{week}.jsonl", "logs.jsonl")
    result = pteline.run("pteline.yaml", note=week, on_progress=lambda progress: told["steps"].append(progress.step))
    try:
        result.raise_for_status()
        pteline.releases.promote("pteline.yaml", note=f"after {week}")
    except pteline.GateError as error:
        assert error.summary is result
    cpu, stable = result.targets["cpu"], pteline.releases.show("pteline.yaml", channel="stable")
    told[week] = [cpu.status, cpu.cause, cpu.metrics.pass_rate, stable.version, stable.note]
assert not {"torch", "prefect"} & set(sys.modules)
row = json.loads(open("held_out.jsonl").readline())
with pteline.load(cpu.bundle) as model:
    told["answer"] = model.generate(messages=row["messages"][:-1], tools=row["tools"]).text
print(json.dumps(told))
"""


@pytest.fixture(scope="session")
def trained(made_once):
    return made_once("trained", train_weeks)


@pytest.fixture(scope="session")
def three_weeks(trained, made_once):
    """A project after three weeks of `dvc repro`, with what each week showed."""

    def build(folder):
        (folder / "trained").symlink_to(trained)
        team, seen = Project(folder / "team"), {}
        shutil.copytree(trained / "base", team.folder / "base")
        shutil.copy(trained / "held_out.jsonl", team.folder)
        shutil.copy(trained / "first.jsonl", team.folder / "logs.jsonl")
        given = ("--adapter", "adapter", "--data", "logs.jsonl", "--examples", "held_out.jsonl", "--name", "tiny")
        team.call("init", "base", *given)
        config = (path := team.folder / "pteline.yaml").read_text().partition("targets:")[0]
        path.write_text(f"{config}{TARGET}publish:\n  max_pass_rate_drop: 0.05\n")
        (team.folder / ".dvc" / "config").write_text(DVC_CONFIG.format(folder / "storage"))
        with (team.folder / "dvc.yaml").open("a") as file:  # last, where DVC would also run it
            file.write(f"  train:\n    cmd: {json.dumps(TRAIN)}\n    deps: [week]\n    outs: [adapter, logs.jsonl]\n")
        for week, code in (("first", 0), ("buggy", 255), ("third", 0)):
            (team.folder / "week").write_text(week)
            finished = team.call("repro", program="dvc", expect=code)
            if not code:
                team.call("releases", "promote", "pteline.yaml", "--note", f"after {week}", PTELINE_USER="ci")
            seen[week] = {
                "printed": finished.stdout + finished.stderr,
                "metrics": json.loads((team.folder / "outputs/metrics.json").read_text())["cpu"],
                "report": (team.folder / "outputs/validate/cpu/report.html").read_text(),
                "stable": json.loads((team.releases / "channels/stable.json").read_text())["version"],
            }
        (folder / "seen.json").write_text(json.dumps(seen))

    return made_once("three weeks", build)


@pytest.fixture
def team(three_weeks, tmp_path):
    return Project(shutil.copytree(three_weeks, tmp_path / "copy", symlinks=True) / "team")


def test_dvc_trains_first_publishes_the_good_adapters_and_rejects_the_bad_one(three_weeks, trained):
    seen = json.loads((three_weeks / "seen.json").read_text())
    assert re.findall(r"Running stage '(\w+)'", seen["first"]["printed"])[:2] == ["train", "plan"]
    assert [week["stable"] for week in seen.values()] == [1, 1, 2]
    assert "has no `stable` to compare with" in seen["first"]["printed"]
    assert "has no `stable`" not in seen["third"]["printed"]
    assert "Cause: examples" in seen["buggy"]["printed"] and "its training is at fault" in seen["buggy"]["printed"]

    for week, shown in seen.items():
        calls = pefts_calls(trained / "base", trained / week, rows())
        wrong = [row for row, call in zip(rows(), calls, strict=True) if call != expected_call(row)]
        assert len(wrong) == (6 if week == "buggy" else 0)
        assert shown["metrics"]["pass_rate"] == shown["metrics"]["float_pass_rate"] == 1 - len(wrong) / 12
        assert shown["metrics"]["ppl_ratio"] < 1.01
        report = html.unescape(shown["report"])
        failing = re.findall(r'<td class="text">([^<]*) <span class="quiet">\(held_out.jsonl, line (\d+)\)', report)
        assert failing == [(row["messages"][1]["content"], str(rows().index(row) + 1)) for row in wrong]
        assert all(word in report for word in ("./adapter", "./base", "./logs.jsonl")) and "France" not in report


def test_the_same_story_runs_from_a_python_script(team):
    shutil.rmtree(team.workspace / "releases")
    (team.folder / "weekly.py").write_text(SCRIPT)
    finished = team.call("weekly.py", program=sys.executable)
    told = json.loads(finished.stdout)
    assert told["first"] == ["published", None, 1, 1, "first"]
    assert told["buggy"] == ["rejected", "examples", 0.5, 1, "first"]
    assert told["third"] == ["published", None, 1, 2, "third"]
    assert json.loads(told["answer"]) == expected_call(rows()[0]) and "validate cpu examples" in told["steps"]
    assert finished.stderr == "" and not team.processes()


def test_a_clone_that_has_pulled_is_up_to_date_and_has_one_bundle(team, tmp_path):
    team.shell("dvc add -q base && git add --all && git commit -q -m Third && dvc push -q && git clone -q . ../clone")
    clone = Project(team.folder.with_name("clone"))
    assert json.loads(clone.shell("dvc pull -q && dvc status --json")) == {}
    assert [path.parent for path in clone.folder.rglob("manifest.json")] == [clone.folder / "bundles/tiny/cpu"]
    (released,) = team.releases.glob("0002-*/model.pte")
    assert (clone.folder / "outputs/publish/cpu/model.pte").read_bytes() == released.read_bytes()
    assert (
        "has no `stable` to compare with"
        in clone.json("plan", "pteline.yaml", "--out", "outputs")["targets"]["cpu"]["warnings"][-1]
    )
    assert clone.shell("git status --short") == ""


def test_an_experiment_moves_only_trial_until_its_config_is_reproduced(team):
    def channels():
        listed = team.json("releases", "list")["releases"]
        return {name: release["version"] for release in listed for name in release["channels"]}

    recorded = (team.folder / "bundles/tiny/cpu.dvc").read_text()
    team.shell("dvc add -q base && git add --all && git commit -q -m Third")
    team.shell("dvc exp run -S pteline.yaml:targets.cpu.max_seq_len=120")
    assert channels() == {"latest": 2, "stable": 2, "trial": 3}
    assert (team.folder / "bundles/tiny/cpu.dvc").read_text() == recorded
    assert re.findall(r"Running stage '(\w+)'", team.shell("dvc repro")) == ["plan", "publish"]
    assert channels() == {"latest": 3, "stable": 2, "trial": 3}
    assert (team.folder / "bundles/tiny/cpu.dvc").read_text() != recorded


def test_a_trial_that_passed_lower_gates_is_not_promoted(team, trained):
    shutil.copy(trained / "buggy.jsonl", team.folder / "logs.jsonl")
    lenient = ("--set", f"model.adapter={trained / 'buggy'}", "--set", "validation.min_pass_rate=40%")
    held = team.stage("publish", *lenient, expect=3)
    assert held["cause"] == "stable" and "must reach 0.95" in held["error"]["message"]
    trial = team.stage("publish", *lenient, "--set", "publish.max_pass_rate_drop=", "--channel", "trial")
    assert (trial["version"], trial["channel"], trial["metrics"]["pass_rate"]) == (3, "trial", 0.5)

    assert (
        "(min_pass_rate) is 0.5" in team.call("releases", "promote", "pteline.yaml", "--from", "trial", expect=3).stderr
    )
    found = {each["key"]: each for each in team.json("releases", "diff", "tiny", "stable", "trial")["differences"]}
    assert (found["metrics.pass_rate"]["old"], found["metrics.pass_rate"]["new"]) == (1, 0.5)
    moves = team.json("releases", "history", "tiny", "--channel", "stable")["moves"]
    assert [(m["version"], m["by"], m["note"]) for m in moves] == [(2, "ci", "after third"), (1, "ci", "after first")]


def test_an_old_release_is_evaluated_after_its_adapter_was_overwritten(three_weeks, trained, tmp_path):
    team = Project(three_weeks / "team")
    (first,) = team.releases.glob("0001-*")
    shutil.copytree(team.workspace, workspace := tmp_path / "workspace")
    team.call("gc", "--all", "--workspace", workspace)
    arguments = ("eval", shutil.copytree(first, tmp_path / "first"), "--examples", trained / "buggy.jsonl")
    scored = team.json(*arguments, "--text", "logs.jsonl", "--windows", 1, "--workspace", workspace)
    assert scored["kl"] < 0.05 and scored["pass_rate"] == scored["float_pass_rate"] == 0.5
    assert len(scored["failures"]) == 12

    assert "--adapter" in team.call(*arguments, "--workspace", tmp_path / "none", expect=2).stderr
    shown = team.call("releases", "show", "tiny", "--version", 1, COLUMNS="400").stdout
    assert all(re.search(row, shown) for row in (r"adapter +/.*/adapter \(", r"base +/.*/base", r"pass rate 100.0%"))


def test_an_app_gets_only_what_it_ships_and_golden_prompts_that_the_stock_runner_answers(
    three_weeks, trained, tmp_path
):
    from transformers import AutoTokenizer

    from pteline.runtime.kernels import load_kernels
    from pteline.runtime.stock import text_runner_answer

    team, app = Project(three_weeks / "team"), tmp_path / "assets"
    team.call("releases", "pull", "tiny", "--version", 1, "--to", app)
    (app / "icon.png").write_text("the app's own")
    pulled = team.call("releases", "pull", "tiny", "--channel", "stable", "--app", "--to", app)
    assert "version 2, from the channel stable" in pulled.stdout
    release, golden = (json.loads((app / name).read_text()) for name in ("release.json", "golden.json"))
    shipped = {"model.pte", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "golden.json"}
    assert {path.name for path in app.iterdir()} == shipped | {"release.json", "icon.png"}
    assert (release["version"], release["stop_tokens"], set(release["files"])) == (2, ["</s>"], shipped)
    paths = (three_weeks.parent, Path(sys.prefix).parent)
    assert not any(str(path).encode() in file.read_bytes() for file in app.iterdir() for path in paths)

    load_kernels()
    tokenizer = AutoTokenizer.from_pretrained(trained / "third")
    assert len(golden["prompts"]) == 8
    for prompt in golden["prompts"]:
        options = {"conversation": prompt["messages"], "tools": prompt["tools"], "add_generation_prompt": True}
        assert prompt["text"] == tokenizer.apply_chat_template(**options, tokenize=False)
        assert prompt["ids"] == tokenizer.apply_chat_template(**options, return_dict=False)
        answer = text_runner_answer(app / "model.pte", app / "tokenizer.json", prompt["text"], 60)
        assert b"".join(answer.pieces).decode() == prompt["expected"] + "</s>"


def test_chat_and_generate_take_a_system_prompt_tools_and_messages(three_weeks, tmp_path):
    team, (row, *_, other) = Project(three_weeks / "team"), rows()
    (tools := tmp_path / "tools.json").write_text(json.dumps(row["tools"], indent=2), encoding="utf-16")
    (messages := tmp_path / "row.json").write_text(json.dumps(other | {"messages": other["messages"][:-1]}))
    answered = team.json("generate", team.releases, "--messages", messages)["outputs"][0]["text"]
    assert json.loads(answered) == expected_call(other)

    lines = [row["messages"][1]["content"], "~" * 200, "/reset", other["messages"][1]["content"]]
    (typed := tmp_path / "typed.txt").write_text("\r\n".join(lines))
    line = f"pteline chat '{team.releases}' --system 'Call one tool.' --tools '{tools}' < '{typed}'"
    finished = team.call("-c", line, program="sh", expect=2)
    assert list(map(json.loads, finished.stdout.splitlines())) == [expected_call(row), expected_call(other)]
    assert "That turn was left out" in finished.stderr
