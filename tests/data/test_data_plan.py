"""What `plan` says about the data, and what it refuses before the long work."""

import re

import pytest
from transformers import AutoTokenizer

from pteline.errors import InputError
from pteline.pipeline.planning import check_room, make_plan
from test_data import FILES

# Model-written, after the templates of models that call tools.
TEMPLATE = (
    "{% if tools %}<s>{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant', 'tool'] %}{{ raise_exception('no such role') }}{% endif %}"
    "<s>{{ m.role }} {{ m.tool_call_id }} {{ m.reasoning_content }} {{ 'nothing' if m.content is none else m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{% endif %}"
)
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "maximum": 1.5}}}]
MESSAGES = [
    {"role": "user", "content": "Is it cold in Oslo?"},
    {"role": "assistant", "content": None, "reasoning_content": "I should look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "-3", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Yes."},
]


def request_with(project, name, rows, template=TEMPLATE, *overrides):
    content = FILES[name](rows)
    (project.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (project.folder / "checkpoint" / "chat_template.jinja").write_text(template)
    return project.request(f"calibration.data={name}", *overrides)


@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "a.csv", "a.parquet"])
def test_a_row_with_tools_is_what_transformers_makes_of_it(name, project):
    seen = request_with(project, name, [{"messages": MESSAGES, "tools": TOOLS}] * 3).surveys["calibration"]
    theirs = AutoTokenizer.from_pretrained(project.folder / "checkpoint")
    assert seen.first_sample == theirs.apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False)
    assert seen.tokens == 3 * len(theirs.apply_chat_template(MESSAGES, tools=TOOLS)["input_ids"])
    assert (seen.files, seen.rows, seen.skipped) == ([str(project.folder / name)], 3, [])


def test_plan_shows_the_data_and_what_the_template_leaves_out(project):
    template = "{% for m in messages %}<s>{{ m.role + ': ' + m.content }}</s>{% endfor %}"
    request_with(project, "a.jsonl", [{"messages": MESSAGES, "tools": TOOLS}], template)
    arguments = ("plan", "pteline.yaml", "--set", "validation.data=a.jsonl")
    data = project.json(*arguments)["data"]
    assert set(data["calibration"]) == set(data["validation"]) == {"files", "rows", "tokens", "skipped", "first_sample"}
    assert [line.split("`")[1] for line in data["validation"]["skipped"]] == [
        "reasoning_content",
        "tool_calls",
        "tools",
    ]
    assert "<s>user: Is it cold in Oslo?</s>" in " ".join(project.call(*arguments).stdout.split())


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 3"), ("a.csv", "line 4"), ("a.parquet", "row 3")])
def test_a_row_that_the_template_rejects_is_named(name, place, project):
    rows = [{"messages": [{"role": role, "content": "Hello there"}]} for role in ("user", "user", "narrator", "user")]
    with pytest.raises(InputError, match=f"{name}, {place}: .*no such role"):
        request_with(project, name, rows)


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("when", "runaway"),
    [
        ("true", LOOP.replace("BODY", "")),
        ("tools", LOOP.replace("BODY", "{{ 'words ' * (b + 9999) }}")),
        ("messages[0].content == 'Is it cold in Oslo?'", "{{ messages[0].content * 10**9 }}"),
        ("true", "{{ 'words ' * 10**6 }}"),
        ("true", "{{ 9 ** (9**9) > 0 }}"),
    ],
)
def test_a_template_that_loops_or_floods_is_refused(when, runaway, project):
    request_with(project, "a.jsonl", [{"messages": MESSAGES}])
    (project.folder / "checkpoint" / "chat_template.jinja").write_text(
        f"{{% if {when} %}}{runaway}{{% endif %}}{TEMPLATE}"
    )
    # Not in this process, where OpenVINO may have left a freed stack for signals.
    error = project.json("plan", "pteline.yaml", "--set", "calibration.data=a.jsonl", expect=2)["error"]
    assert re.search(r"template (needs more than|writes [\d,]+ characters)", error["message"])


def test_estimates_follow_the_text_and_a_run_that_cannot_fit_is_refused(project, monkeypatch):
    asked = [project.request(f"calibration.tokens={tokens}") for tokens in (10**6, 10**10)]
    few, many = (make_plan(request).targets["cpu"] for request in asked)
    assert (few.peak_memory_bytes, few.quantize_seconds) == (many.peak_memory_bytes, many.quantize_seconds)
    check_room(asked[1])
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 700_000_000}))
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Memory", (), {"total": 0}))
    with pytest.raises(InputError, match=r"this machine has 0\.7 GB"):
        check_room(asked[1])
