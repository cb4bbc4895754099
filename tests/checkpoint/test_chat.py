"""Chat templates and stop tokens, against transformers."""

import json
import shutil
from datetime import datetime

import pytest
from transformers import AutoTokenizer

from pteline.checkpoint.source import ModelSource
from pteline.errors import InputError
from pteline.evaluation.text_check import checked_frontend
from pteline.model.reader import read_checkpoint
from tiny import CHAT_TEMPLATE, edit_json, load_model
from tiny_tokenizers import qwen

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi <é>"}]
TOOLS = [{"type": "function", "function": {"name": "<é>"}}]
THINKING = (
    "\n{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}"
    "{% macro style() %}{{ persona | default('plain') }}{% endmacro %}"
    "{{ style() }} {{ 'think' if enable_thinking else 'answer' }} {{ limits | default({}) | tojson }}" + CHAT_TEMPLATE
)


def read(folder, template=None, **options):
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return read_checkpoint(ModelSource(source=str(folder), template_options=options), checked_frontend)


def rendered(checkpoint, now=None, **options):
    return checkpoint.tokenizer().render_chat(CHAT, ask_reply=True, now=now or datetime.now(), **options)


def theirs(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize(
    "start",
    [
        "{{ strftime_now('%Y') }}",
        "{% if strftime_now is defined %}{% set day = strftime_now('%B %Y') %}{% endif %}{{ day }}",
        "{{ sep_token }}{{ mask_token }}{{ boi_token }}{{ tool_token }}{{ pad_token is defined }}",
        "{{ tools is none }}{{ documents is none }}{{ messages | tojson(indent=1) }}{{ dict(a=1) }}",
        "{% set n = namespace(count=0) %}{% for m in messages %}{% set n.count = 1 %}{% break %}{% endfor %}{{ n.count }}",  # noqa: E501
    ],
)
def test_a_template_has_every_variable_and_function_that_transformers_offers(start, checkpoint):
    tokens = {"sep_token": "a", "mask_token": "b", "boi_token": "c", "extra_special_tokens": {"tool_token": "d"}}
    edit_json(checkpoint / "tokenizer_config.json", **tokens)
    assert rendered(read(checkpoint, start + CHAT_TEMPLATE)) == theirs(checkpoint)


def test_the_date_is_the_callers_and_is_no_part_of_the_checkpoints_digest(checkpoint):
    first = read(checkpoint, "{{ strftime_now('%d %b %Y, %f') }}" + CHAT_TEMPLATE)
    assert rendered(first, datetime(2031, 2, 3)).startswith("03 Feb 2031")
    again = read(checkpoint)
    assert first.frontend.examples != again.frontend.examples and first.digest == again.digest


@pytest.mark.parametrize("form", ["in the config", "in files"])
def test_a_template_for_tools_ships_inside_the_default_one(form, checkpoint, tmp_path):
    templates = {"default": f"\n{CHAT_TEMPLATE}.\n", "tool_use": "{{ tools | tojson }}" + CHAT_TEMPLATE + "!\n"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=listed)
    if form == "in files":
        AutoTokenizer.from_pretrained(checkpoint).save_pretrained(checkpoint)
    (ours := read(checkpoint)).tokenizer().write(tmp_path)
    for tools in (None, TOOLS):
        assert rendered(ours, tools=tools) == theirs(tmp_path, tools=tools) == theirs(checkpoint, tools=tools)


def test_options_become_the_defaults_of_the_template_that_ships(checkpoint, tmp_path):
    options = {"enable_thinking": False, "persona": "\"é'\\n\n%}{{ 2 }}🙂", "limits": {"a": [1, None, 0.5]}}
    plain, chosen = read(checkpoint, THINKING, persona=None), read(checkpoint, **options)
    chosen.tokenizer().write(tmp_path)
    assert rendered(chosen) == theirs(tmp_path) == theirs(checkpoint, **options) != rendered(plain)
    assert theirs(tmp_path, enable_thinking=True) == theirs(checkpoint, **options | {"enable_thinking": True})
    assert plain.digest != chosen.digest and rendered(plain) == theirs(checkpoint)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"enable_thinkng": False}, "no such option. Did you mean 'enable_thinking'"),
        ({"messages": []}, "no such option"),
        ({"enable_thinking": "no"}, "'no' is text, which a template counts as true"),
    ],
)
def test_an_option_that_would_not_do_what_it_says_is_refused(options, words, checkpoint):
    with pytest.raises(InputError, match=f"model.template_options.*{words}"):
        read(checkpoint, THINKING, **options)


def test_a_template_that_fails_on_one_question_is_refused_at_once(checkpoint):
    with pytest.raises(InputError, match=r"chat template failed.*'tomorrow' is undefined"):
        read(checkpoint, "{{ tomorrow() }}" + CHAT_TEMPLATE)


def test_a_template_without_a_system_role_gets_its_text_in_the_first_turn(checkpoint):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    )
    assert rendered(read(checkpoint, template)) == "Be brief.\n\nHi <é>"


def test_a_template_cannot_reach_python(checkpoint):
    with pytest.raises(InputError, match=r"chat template failed.*unsafe"):
        read(checkpoint, "{{ messages.__class__.__mro__[1].__subclasses__() }}")


@pytest.mark.parametrize("generation_config", ["is right", "is missing"])
def test_the_stop_ids_are_those_of_transformers(generation_config, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(qwen(checkpoint))
    edit_json(checkpoint / "config.json", eos_token_id=tokenizer.convert_tokens_to_ids("#"))
    if generation_config == "is missing":
        (checkpoint / "generation_config.json").unlink()
        edit_json(checkpoint / "config.json", eos_token_id=tokenizer.convert_tokens_to_ids(["#", "<|im_end|>"]))
    ours = read(checkpoint)
    assert ours.tokens.stop_ids == sorted(load_model(checkpoint).generation_config.eos_token_id)
    assert ["Answers end at each '#'" in w for w in ours.warnings] == [True] * (generation_config == "is missing")


def test_the_models_generation_config_wins_over_that_of_a_tokenizer_from_elsewhere(checkpoint, tmp_path):
    edit_json(
        (other := shutil.copytree(checkpoint, tmp_path / "other")) / "generation_config.json", eos_token_id=[0, 1]
    )
    assert read_checkpoint(ModelSource(source=str(checkpoint), tokenizer=str(other))).tokens.stop_ids == [1]


def test_a_turn_that_ends_in_no_stop_token_is_pointed_out(checkpoint):
    turn, text = AutoTokenizer.from_pretrained(qwen(checkpoint)).convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": text}))
    ours = read(checkpoint)
    assert ours.tokens.stop_ids == [turn, text] and "The bundle stops there too" in ours.warnings[0]
    edit_json(checkpoint / "tokenizer_config.json", eos_token="<|endoftext|>")
    ours = read(checkpoint)
    assert ours.tokens.stop_ids == [text] and f"<|im_end|> (id {turn}), which is no stop token" in ours.warnings[0]


def test_a_new_sampling_default_rebuilds_nothing(checkpoint):
    before = read(checkpoint).digest
    edit_json(checkpoint / "generation_config.json", temperature=0.3)
    assert read(checkpoint).digest == before
