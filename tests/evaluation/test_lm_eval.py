"""`eval --task`, with the real lm-eval on tasks in a folder."""

import json
import math

import pytest
import torch

from pteline.model.reader import read_checkpoint
from tiny import transformers_logits

ROWS = [
    {"question": "The kettle", "choices": ["boiled over", "sang"], "label": 0},
    {"question": "Rain fell on the", "choices": ["roof", "quiet harbour town"], "label": 1},
    {"question": "She opened", "choices": ["it", "the gate"], "label": 1},
]
TASKS = {
    "ending": {"output_type": "loglikelihood", "doc_to_target": " {{choices[label]}}", "metric": "perplexity"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 9}}", "metric": "bits_per_byte"},
    "writing": {"output_type": "generate_until", "doc_to_target": "{{greedy}}", "metric": "exact_match"},
}


def test_tasks_score_the_file_and_its_float_model_as_transformers_does(published):
    folder, checkpoint = published.folder / "my tasks", published.folder / "checkpoint"
    tokenizer, rows, losses = read_checkpoint(checkpoint).tokenizer(), [], []
    for row in ROWS:
        prompt, tokens = (tokenizer.encode(row["question"] + end) for end in ("", f" {row['choices'][row['label']]}"))
        logits = transformers_logits(checkpoint, tokens)[len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[len(prompt) :]), reduction="sum"))
        rows.append(row | {"greedy": tokenizer.decode([int(logits[0].argmax())])})
    folder.mkdir()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
        settings = {key: value for key, value in task.items() if key != "metric"} | data
        settings |= {"task": name, "test_split": "test", "doc_to_text": "{{question}}", "target_delimiter": ""}
        settings |= {"generation_kwargs": {"max_gen_toks": 1, "until": ["~~"]}} if name == "writing" else {}
        (folder / f"{name}.yaml").write_text(json.dumps(settings | {"metric_list": [{"metric": task["metric"]}]}))

    arguments = ("--task", "ending,whole", "--task", "writing", "--task-folder", "my tasks", "--model", "checkpoint")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    results = {row["task"]: row for row in published.json("eval", published.releases, *arguments, **offline)["tasks"]}
    assert results["ending"]["float_value"] == pytest.approx(math.exp(sum(losses) / 3), rel=1e-3)
    assert results["writing"]["float_value"] == 1
    assert 0 < abs(math.log(results["ending"]["value"] / results["ending"]["float_value"])) < 3
    assert 0 < abs(results["whole"]["value"] / results["whole"]["float_value"] - 1) < 0.1

    gates = "validation.tasks={ending: {max: 1}, writing: {min: 0}}"
    settings = ("--set", gates, "--set", "validation.task_folder=my tasks")
    target = published.stage("publish", *settings, expect=3, **offline)
    assert target["cause"] == "tasks" and "perplexity on ending" in target["error"]["message"]
    assert target["metrics"]["tasks"]["ending"] == pytest.approx(
        {"perplexity": results["ending"]["value"], "float_perplexity": math.exp(sum(losses) / 3)}, rel=1e-3
    )
    mistaken = ("--set", "validation.tasks.writing.metric=exact")
    assert (
        "Did you mean 'exact_match'"
        in published.call("plan", "pteline.yaml", *settings, *mistaken, expect=2, **offline).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "Give --text"), (("--task", "x", "--task-folder", "none"), "not a folder")],
)
def test_eval_refuses_to_start_without_something_to_score(arguments, words, project):
    assert words in project.call("eval", "anywhere", *arguments, expect=2).stderr
