"""Task gates: what counts as the expected answer, what is refused, and the margins."""

import json
import re

import pytest

from pteline.errors import InputError
from pteline.evaluation.matching import matches
from pteline.store.bundle import EXAMPLES, TaskScore
from pteline.store.margins import Baseline, Margins, Standing
from tiny import edit_json, load_model
from weekly import write_rows

CALL = '{"name": "add", "arguments": {"a": 1, "b": [true, "x y"]}}'
ASKED = {"role": "user", "content": "Add them."}


@pytest.mark.parametrize(
    ("answer", "expected", "match", "passes"),
    [
        (" Paris\n", "Paris", "exact", True),
        ("paris", "Paris", "exact", False),
        ("a  b", "a b", "exact", False),
        ("[1,2]", "[1, 2]", "exact", False),
        ('{"arguments":{"b":[true,"x y"],"a":1.0},"name":"add"}', CALL, "exact", True),
        (f"<call>\n{CALL}\n</call>", f"<call>{CALL}</call>", "exact", True),
        (CALL, f"<call>{CALL}</call>", "exact", False),
        (f"Sure! {CALL}", CALL, "exact", False),
        (f"{CALL}{CALL}", CALL, "exact", False),
        (CALL.replace("true", "1"), CALL, "exact", False),
        (CALL.replace("1", '"1"'), CALL, "exact", False),
        (CALL.replace("x y", "xy"), CALL, "exact", False),
        (CALL[:-1], CALL, "exact", False),
        (
            '[{"name": "f", "arguments": "{\\"a\\": 1}", "id": "x"}]',
            '[{"name":"f","arguments":{"a":1},"id":"y"}]',
            "exact",
            True,
        ),
        ('{"name": "Ann", "id": 1}', '{"name": "Ann", "id": 2}', "exact", False),
        ('{"name": "f", "arguments": {"id": 1}}', '{"name": "f", "arguments": {"id": 2}}', "exact", False),
        ("<think>Rome? No.</think>\nParis", "Paris", "exact", True),
        ("<think>Paris? No.</think>\nRome", "Paris", "contains", False),
        ("It is Paris.", "Paris", "contains", True),
        ("Sure! " + CALL.replace(", ", ","), CALL, "contains", True),
        (CALL, '"name": "add"', "contains", True),
        ("It is 42.", r"\b\d+\b", "regex", True),
        ("It is 42.", r"^\d+$", "regex", False),
    ],
)
def test_an_answer_matches_or_not(answer, expected, match, passes):
    assert matches(answer, expected, match) is passes


def examples_of(project, rows, *overrides):
    write_rows(project.folder / "mine.jsonl", rows)
    return project.request("validation.examples=mine.jsonl", *overrides).examples


def test_every_form_of_a_row_gives_the_same_example(project):
    forms = [
        {"messages": [ASKED, {"role": "assistant", "content": "3"}, {"role": "user", "content": "Thanks"}]},
        {"conversations": [{"from": "human", "value": "Add them."}, {"from": "gpt", "value": "3"}]},
        {"instruction": "Add them.", "output": 3},
    ]
    found = examples_of(project, forms).examples
    assert {(each.question.text, each.expected) for each in found} == {("<s>user\nAdd them.</s>\n<s>assistant\n", "3")}
    assert [each.place for each in found] == [f"mine.jsonl, line {number}" for number in (1, 2, 3)]


def test_a_call_is_expected_as_the_template_writes_it_or_else_in_any_wrapping(project):
    row = {"messages": [ASKED, {"role": "assistant", "tool_calls": [{"id": "7", "function": json.loads(CALL)}]}]}
    (bare,) = examples_of(project, [row], "targets.cpu.max_seq_len=128").examples
    assert matches(f"<tool_call>[{CALL}]</tool_call>", bare.expected, "exact", bare.calls_only)
    assert not any(matches(each, bare.expected, "exact", True) for each in ("", CALL.replace("add", "sub"), CALL * 2))

    calls = "{% for c in m.tool_calls or [] %}<f={{ c.function.name }}>{% endfor %}"
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}" + calls + "</s>\n{% endfor %}"
    edit_json(project.folder / "checkpoint/tokenizer_config.json", chat_template=template)
    (written,) = examples_of(project, [row]).examples
    assert (written.expected, written.calls_only) == ("<f=add>", False)


@pytest.mark.parametrize(
    ("rows", "override", "words"),
    [
        ([{"prompt": "a", "completion": "b"}, {"messages": [ASKED]}], "name=a", "line 2 lacks .* an expected answer"),
        ([{"prompt": "a", "completion": " "}], "validation.match=contains", "line 1 lacks"),
        ([{"text": "Only some text."}], "name=a", "has plain text"),
        ([{"prompt": "a", "completion": "("}], "validation.match=REGEX", "line 1: the answer is no regular expression"),
        ([{"prompt": "a", "completion": "~" * 60}], "name=a", "cpu.max_seq_len: the example in mine.jsonl, line 1"),
        ([{"prompt": "a", "completion": "~~~"}], "validation.max_new_tokens=3", "Raise validation.max_new_tokens"),
        ([{"prompt": "a", "completion": "b"}] * 2001, "name=a", "more than 2,000 rows"),
        ([{"prompt": "a", "completion": "b"}], "validation.min_pass_rate=90", "such as 0.9 or 90%"),
        ([{"prompt": "a", "completion": "b"}], "publish.max_task_drop=0.1", "needs validation.tasks"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_work(rows, override, words, project):
    with pytest.raises(InputError, match=words):
        examples_of(project, rows, override)


@pytest.mark.parametrize("key", ["validation.min_pass_rate", "targets.cpu.min_pass_rate", "publish.max_pass_rate_drop"])
def test_a_gate_without_examples_is_refused(key, project):
    with pytest.raises(InputError, match=f"{key}: this needs validation.examples"):
        project.request(f"{key}=0.5")


def test_margins_follow_a_metrics_direction_and_say_when_they_cannot_apply():
    def standing(rate, loss, digest="same"):
        scores = [(EXAMPLES, rate, True), ("wiki", loss, False)]
        tasks = [
            TaskScore(name=n, metric="m", value=v, float_value=0, higher_is_better=up, digest=digest)
            for n, v, up in scores
        ]
        return Standing(kl=0, perplexity=1, validation_text="", tasks=tasks)

    stable = Baseline(version=1, stable=standing(0.8, 20), margins=Margins(max_pass_rate_drop=0.1, max_task_drop=1))
    held = {new: [limit.holds for limit in stable.limits(standing(*new))] for new in ((0.7, 21), (0.69, 2), (1, 21.1))}
    assert list(held.values()) == [[True, True], [False, True], [True, False]]
    assert stable.limits(other := standing(0, 99, "other")) == [] and len(stable.gaps(other)) == 2


def test_quantization_is_blamed_where_the_float_model_passes_and_other_examples_make_another_release(published):
    """A random model's answers are transformers' own, and 4 bits change them."""
    from transformers import AutoTokenizer

    folder, rows = published.folder / "checkpoint", []
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    for word in ("Rain", "Kettle", "Harbour", "Gate", "Roof", "Town"):
        turns = [{"role": "user", "content": word}]
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt", return_dict=False
        )
        said = tokenizer.decode(
            model.generate(prompt, max_new_tokens=10, do_sample=False)[0, prompt.shape[1] :], skip_special_tokens=True
        )
        rows.append({"prompt": word, "completion": re.escape(said.strip().rstrip("\ufffd"))})
    write_rows(published.folder / "mine.jsonl", rows)
    settings = ("--set", "validation.examples=mine.jsonl", "--set", "validation.match=regex")
    rejected = published.stage("publish", *settings, "--set", "targets.cpu.min_pass_rate=1", expect=3)
    assert rejected["metrics"]["float_pass_rate"] == 1 > rejected["metrics"]["pass_rate"]
    assert rejected["cause"] == "examples" and "so quantization is at fault" in rejected["error"]["message"]

    ungated = published.stage("publish", *settings)
    assert ungated["version"] == 2 and any("Nothing gates the pass rate" in each for each in ungated["warnings"])
