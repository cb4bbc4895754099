"""Conversations are calibrated from their start, and scored on the assistant's tokens."""

import re

import pytest
import torch

from pteline.data.chats import read_conversation
from pteline.data.samples import read_data
from pteline.errors import InputError
from pteline.evaluation.measurements import Measurements
from pteline.model.reader import read_checkpoint
from pteline.quant.windows import calibration_windows, overlap, validation_windows
from tiny import edit_json, transformers_logits
from weekly import write_rows

TOOLS = [{"type": "function", "function": {"name": "look"}}]
SAID = "{% generation %}{{ m.content or '' }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endgeneration %}"
TURN = (
    "{% if m.role == 'assistant' %}<s>assistant\nBEFORE"
    + SAID
    + "\n{% else %}<s>{{ m.role }}\nUSER{{ m.content }}</s>\n{% endif %}"
)
PLAIN = "{{ tools | tojson if tools }}{% for m in messages %}" + TURN + "{% endfor %}"
TEMPLATES = {
    "plain": PLAIN.replace("BEFORE", "").replace("USER", ""),
    "the last answer differs": PLAIN.replace("BEFORE", "{{ '<think></think>\n' if loop.last }}").replace("USER", ""),
    "tools move to the last question": PLAIN.replace("BEFORE", "").replace("USER", "{{ tools if loop.revindex < 3 }}"),
}


def chat(number, system="Be brief."):
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
    said = [("system", system), ("user", f"Is {number} odd?"), ("tool", "é"), ("assistant", f"Is {number} odd? No.")]
    messages = [{"role": role, "content": text} for role, text in said]
    return {"messages": [*messages[:2], calling, *messages[2:]], "tools": TOOLS}


def source_of(folder, rows):
    write_rows(folder / "rows.jsonl", rows)
    return read_data([str(folder / "rows.jsonl")], "validation").text


def theirs(checkpoint, row):
    """Transformers finds the assistant's tokens from the template's `generation` marks, which pteline does not read."""
    from transformers import AutoTokenizer

    options = {"tools": row["tools"], "return_assistant_tokens_mask": True, "return_dict": True}
    found = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(row["messages"], **options)
    return found["input_ids"], [at - 1 for at, is_said in enumerate(found["assistant_masks"]) if is_said]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_is_a_window_from_its_start_with_the_assistants_tokens_that_transformers_marks(name, checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=TEMPLATES[name])
    rows, tokenizer = [chat(1), chat(22)], read_checkpoint(checkpoint).tokenizer()
    source, expected = source_of(checkpoint.parent, rows), [theirs(checkpoint, row) for row in rows]
    assert calibration_windows(source, tokenizer, 512, 1024).windows == [tokens for tokens, _ in expected]
    scored = validation_windows(source, tokenizer, 512, 1024)
    assert list(scored.scored.values()) == [positions for _, positions in expected]
    assert scored.windows == [tokens for tokens, _ in expected]


def test_a_long_shared_prompt_stays_in_view_and_is_no_overlap_and_text_keeps_its_share(checkpoint):
    tokenizer, system = read_checkpoint(checkpoint).tokenizer(), "~" * 600
    source = source_of(checkpoint.parent, [*(chat(n, system) for n in range(40)), {"text": "words and " * 3000}])
    windows = calibration_windows(source, tokenizer, 4096, 8192).windows
    chats = [window for window in windows if window[0] == 0]
    assert 6000 < sum(map(len, windows)) <= 8192 and 2 < len(chats) < len(windows) - 2
    assert all(re.search(r"No\.\s*$", tokenizer.decode(window)) for window in chats)

    others = validation_windows(source_of(checkpoint.parent, [chat(99, system)]), tokenizer, 4096, 2048)
    seen = validation_windows(source_of(checkpoint.parent, [chat(0, system)]), tokenizer, 4096, 2048)
    assert (overlap(others, windows), overlap(seen, windows)) == (0, 1)


def test_the_ladder_scores_the_answers_that_fit_and_shows_the_users_own_questions(project):
    edit_json((folder := project.folder / "checkpoint") / "tokenizer_config.json", chat_template=TEMPLATES["plain"])
    source_of(project.folder, rows := [chat(0, "~" * 300), chat(1), chat(22)])
    settings = ("validation.data=rows.jsonl", "calibration.data=rows.jsonl", "targets.cpu.max_seq_len=256")
    built = project.build_here("validate cpu ladder", *settings)["validate cpu ladder"]
    measured, losses = Measurements.read(built / "measurements.json"), []
    for tokens, positions in (theirs(folder, row) for row in rows[1:]):
        logits = transformers_logits(folder, tokens).log_softmax(-1)
        losses += [-logits[at, tokens[at + 1]] for at in positions]
    assert measured.host.tokens == len(losses) and all(check.passed for check in measured.build_checks)
    assert measured.host.reference_perplexity == pytest.approx(torch.stack(losses).mean().exp().item(), rel=1e-4)
    assert measured.warnings[0].startswith("In 1 of the 3 validation conversations")
    assert [answer.question.messages for answer in measured.answers] == [row["messages"][:-1] for row in rows[1:]]


@pytest.mark.parametrize(
    "text",
    [
        '[{"role": "user", "content": "Hi"}]',
        '{"role": "user", "content": "Hi"}\r\n',
        '\ufeff{"conversations": [{"from": "human", "value": "Hi"}]}',
        '{"prompt": "Hi"}',
    ],
)
def test_a_file_of_messages_may_have_any_form(text, tmp_path):
    (path := tmp_path / "messages.json").write_text(text)
    found = read_conversation("Be brief.", None, path, pytest.fail).messages
    assert found == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("tools", "messages", "words"),
    [
        ("[]", '{"prompt": "a"}\n{"prompt": "b"}', "Give one conversation"),
        ("[]", '[{"role": "system", "content": "a"}]', "a system prompt already"),
        ("[]", "Hi", "not valid JSON"),
        ("", "[]", "is empty"),
        ('["look"]', "[]", "a list of JSON schemas"),
        ('{"name": "f"}', '{"prompt": "a", "tools": [{"name": "g"}]}', "other tools"),
    ],
)
def test_what_is_ambiguous_in_them_is_refused(tools, messages, words, tmp_path):
    for name, text in (("tools", tools), ("messages", messages)):
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read_conversation("Be brief.", tmp_path / "tools", tmp_path / "messages", pytest.fail)
