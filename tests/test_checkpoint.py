import json
import shutil
from datetime import datetime

import pytest
import torch

from pteline.checkpoint.reader import read_checkpoint
from pteline.checkpoint.source import absolute_source, fetch
from pteline.errors import InputError
from tiny import edit_json, edit_tensors, save_tiny

WEIGHTS = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"


def escaping_index(folder):
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {UP: f"../{WEIGHTS}"}}))


def too_many_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["one-too-many"] = 512
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


DAMAGE = {
    "no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "model_type is 'mistral'": lambda f: edit_json(f / "config.json", model_type="mistral"),
    "already quantized": lambda f: edit_json(f / "config.json", quantization_config={"bits": 4}),
    "hidden_act": lambda f: edit_json(f / "config.json", hidden_act="gelu"),
    "rope_type.*yarn": lambda f: edit_json(f / "config.json", rope_parameters={"rope_type": "yarn", "factor": 2}),
    "has shape": lambda f: edit_json(f / "config.json", intermediate_size=128),
    "no model.safetensors": lambda f: (f / WEIGHTS).unlink(),
    "cut short": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
    "Git LFS pointer": lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n"),
    f"{UP} is missing": lambda f: edit_tensors(f / WEIGHTS, lambda t: t.pop(UP)),
    "no place for the tensor extra": lambda f: edit_tensors(f / WEIGHTS, lambda t: t.update(extra=torch.ones(1))),
    "is I8": lambda f: edit_tensors(f / WEIGHTS, lambda t: t.update({UP: t[UP].to(torch.int8)})),
    "files in the same folder": escaping_index,
    "tokenizer.json is missing": lambda f: (f / "tokenizer.json").unlink(),
    "513 tokens.*512 rows": too_many_tokens,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_checkpoint_is_refused_with_its_cause(cause, checkpoint):
    DAMAGE[cause](checkpoint)
    with pytest.raises(InputError, match=cause):
        read_checkpoint(checkpoint)


def test_a_nan_weight_is_refused_when_it_is_read(checkpoint):
    edit_tensors(checkpoint / WEIGHTS, lambda tensors: tensors[UP][3, 4].fill_(float("nan")))
    with pytest.raises(InputError, match=f"{UP} holds NaN"):
        read_checkpoint(checkpoint).weights()["layers.1.mlp.up_proj.weight"]


def test_the_digest_follows_content_and_not_place(checkpoint, tmp_path):
    original = read_checkpoint(checkpoint)
    assert read_checkpoint(shutil.copytree(checkpoint, tmp_path / "moved")).digest == original.digest
    edit_tensors(checkpoint / WEIGHTS, lambda tensors: tensors[UP][0, 0].add_(1e-6))
    assert read_checkpoint(checkpoint).digest != original.digest
    with pytest.raises(InputError, match="changed during the run"):
        original.check_unchanged()


def test_stop_ids_are_the_union_of_every_source(checkpoint):
    edit_json(checkpoint / "config.json", eos_token_id=7)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[8, 9])
    assert read_checkpoint(checkpoint).tokens.stop_ids == [1, 7, 8, 9]


def test_prompts_are_encoded_as_transformers_does(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = save_tiny(tmp_path, adds_bos=True)
    ours, theirs = read_checkpoint(folder).tokenizer(), PreTrainedTokenizerFast.from_pretrained(folder)
    chat = theirs.apply_chat_template([{"role": "user", "content": "{{ 2 + 2 }} é"}], add_generation_prompt=True)
    assert ours.encode_prompt("{{ 2 + 2 }} é", raw=False) == chat["input_ids"]
    assert ours.encode_prompt("Hello", raw=True) == theirs("Hello")["input_ids"]
    assert ours.encode_prompt("<s>Hello", raw=True).count(0) == 1


def test_a_saved_truncation_setting_does_not_cut_text(checkpoint):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(checkpoint / "tokenizer.json", truncation=truncation)
    assert len(read_checkpoint(checkpoint).tokenizer().encode("many words " * 20)) > 20


def test_a_template_cannot_reach_python(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match=r"chat template failed.*unsafe"):
        read_checkpoint(checkpoint).tokenizer().render_chat([], ask_reply=True, now=datetime.now())


def test_a_folder_wins_over_a_hub_id_spelled_the_same(tmp_path):
    assert absolute_source("owner/name", tmp_path) == "owner/name"
    (tmp_path / "owner" / "name").mkdir(parents=True)
    assert fetch(absolute_source("owner/name", tmp_path)) == (tmp_path / "owner" / "name").resolve()
    with pytest.raises(InputError, match="does not exist"):
        fetch(absolute_source("./owner/other", tmp_path))


def test_a_hub_model_that_cannot_be_had_is_bad_input(project, tmp_path):
    arguments = ("plan", "pteline.yaml", "--set", "model.source=nobody/nothing")
    finished = project.call(*arguments, expect=2, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub"))
    assert "nobody/nothing is no folder here" in finished.stderr
