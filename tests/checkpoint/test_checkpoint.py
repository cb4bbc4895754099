"""Checkpoints that must be refused, each with the file and the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_table import adapted, metas, pickled
from pteline.checkpoint.source import ModelSource, absolute_source, fetch
from pteline.checkpoint.tokenizer_files import in_transformers
from pteline.cli.app import invoke
from pteline.errors import InputError
from pteline.model.reader import read_checkpoint
from pteline.model.reference import reference_of
from pteline.quant.recipe import recipe_path
from tiny import SHAPE, edit_json, edit_tensors, our_logits, random_tokens, randomize, save_tiny, save_tokenizer

WEIGHTS = "model.safetensors"
UP = "model.layers.1.mlp.up_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\n"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def in_shards(folder, name="model-2.safetensors"):
    state = load_file(folder / WEIGHTS)
    save_file({UP: state.pop(UP)}, folder / name)
    save_file(state, folder / "model-1.safetensors")
    (folder / WEIGHTS).unlink()
    weight_map = dict.fromkeys(state, "model-1.safetensors") | {UP: str(name)}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder / name


def as_pickle(folder, change=lambda state: None):
    state = load_file(folder / WEIGHTS)
    change(state)
    torch.save(state, folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    return folder / "pytorch_model.bin"


def cut(path):
    path.write_bytes(path.read_bytes()[:-99])


def too_many_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["one-too-many"] = 512
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def only_an_adapter(base):
    def damage(folder):
        (folder / WEIGHTS).rename(folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": base}))

    return damage


def as_mlx_adapter(folder):
    (folder / WEIGHTS).rename(folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}))


def with_settings(text):
    def damage(folder):
        (folder.parent / "empty.jsonl").write_text("\r\n\r\n")
        (folder.parent / "mine.yaml").write_text(
            recipe_path("8da4w").read_text().replace("group_size: 32", "group_size: 64")
        )
        path = folder.parent / "pteline.yaml"
        path.write_text(path.read_text().replace(*text))

    return damage


DAMAGE = {
    "checkpoint has no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "config.json is not valid JSON (maximum recursion": lambda f: (f / "config.json").write_text("[" * 100_000),
    "config.json: model_type is 'bert'. pteline exports these: gemma,": config(model_type="bert"),
    "config.json: this checkpoint is already quantized": config(quantization_config={"bits": 4}),
    "config.json: this is a mixture of experts": config(model_type="mixtral", num_local_experts=8),
    "hidden_act: String should match": config(hidden_act="gelu"),
    "rope_type: should be 'default', 'linear', 'llama3', 'yarn'": config(rope_parameters={"rope_type": "dynamic"}),
    "rope_parameters.mrope_section: unknown key": config(rope_parameters={"mrope_section": [2, 3, 3]}),
    "config.json: linear RoPE needs a factor": config(rope_parameters={"rope_type": "linear"}),
    "whose rope_theta would be lost": config(rope_parameters={"rope_theta": 500}, rope_scaling={"type": "default"}),
    "partial_rotary_factor is set, but this": config(rope_parameters={"partial_rotary_factor": 0.5}),
    "config.json: sliding_window is set, but pteline does not implement it for llama": config(sliding_window=8),
    "config.json: use_bidirectional_attention is set": config(model_type="gemma", use_bidirectional_attention=True),
    "layer_types.1: should be": config(model_type="qwen2", layer_types=["full_attention", "linear_attention"]),
    "config.json: auto_map names the model's own code": config(auto_map={"AutoModelForCausalLM": "mine.MyModel"}),
    "has shape [96, 64], but config.json implies [128, 64]": config(intermediate_size=128),
    "checkpoint has no model.safetensors": lambda f: (f / WEIGHTS).unlink(),
    "model-2.safetensors is missing": lambda f: in_shards(f).unlink(),
    "model-2.safetensors is cut short": lambda f: cut(in_shards(f)),
    "pytorch_model.bin is cut short": lambda f: cut(as_pickle(f)),
    "model.safetensors is a Git LFS pointer": lambda f: (f / WEIGHTS).write_text(POINTER),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    "model.safetensors is a GGUF file": lambda f: (f / WEIGHTS).write_text("GGUF"),
    f"model.safetensors: the tensor {UP} is missing": tensors(lambda t: t.pop(UP)),
    "model.safetensors: config.json has no place for the tensor extra": tensors(
        lambda t: t.update(extra=torch.ones(1))
    ),
    f"{UP} is I8, as in a checkpoint that is already": tensors(lambda t: t.update({UP: t[UP].to(torch.int8)})),
    f"model.safetensors: {UP} holds NaN": tensors(lambda t: t[UP][3, 4].fill_(float("nan"))),
    f"{UP} holds NaN or infinity": tensors(lambda t: t.update({UP: t[UP].index_fill(0, torch.tensor(5), -1e9).half()})),
    f"pytorch_model.bin: {UP} holds NaN": lambda f: as_pickle(f, lambda t: t.update({UP: t[UP].log().bfloat16()})),
    "index.json: weight_map must name files in the same folder": lambda f: in_shards(f, "../outside.safetensors"),
    "weight_map must name files in the same": lambda f: in_shards(f, f.parent / "outside.safetensors"),
    "pytorch_model.bin holds a Python object": lambda f: as_pickle(f, lambda t: t.update(x=Payload(f / "ran"))),
    "tokenizer.json is missing, and so is tokenizer.model": lambda f: (f / "tokenizer.json").unlink(),
    "tokenizer.json is not a tokenizer.json, a SentencePiece": lambda f: (f / "tokenizer.json").write_bytes(b"\1\2"),
    "tokenizer.json has 513 tokens, but the embedding has 512 rows": too_many_tokens,
    "chat_template.jinja: the chat template is not valid": lambda f: (f / "chat_template.jinja").write_text("{% if"),
    "adapter_config.json names no base model": only_an_adapter(None),
    "adapter_config.json is an adapter; its base: /gone/base does not exist": only_an_adapter("/gone/base"),
    "checkpoint holds an adapter of mlx-lm, and pteline merges only PEFT's. Merge it with `mlx_lm.fuse": as_mlx_adapter,
    "empty.jsonl holds no text": with_settings(("  tokens: 1024", "  data: empty.jsonl")),
    "mine.yaml, layers.0.mlp.down_proj is 96 wide, which 64 does not divide. Use group_size: 32": with_settings(
        ("8da4w", "mine.yaml")
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_plan_exits_2_with_one_message_that_names_the_file_and_the_cause(cause, project, checkpoint, capfd):
    DAMAGE[cause](checkpoint)
    capfd.readouterr()
    assert invoke(["plan", str(project.folder / "pteline.yaml"), "--workspace", str(project.workspace)]) == 2
    printed = capfd.readouterr()
    assert cause in printed.err and printed.err.count("error: ") == 1 and str(project.folder) in printed.err
    assert not printed.out and not (checkpoint / "ran").exists() and not project.workspace.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type: should be 'LORA'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights.*merge_and_unload"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        (lambda t: t.pop(min(t)), "lora_A is missing"),
        (lambda t: t.update({min(t): torch.ones(4, 7)}), r"has shape \[4, 7\], but the base needs \[4, 64\]"),
        (lambda t: t[min(t)].fill_(float("nan")), "holds NaN"),
        (
            lambda t: t.update({k.replace("layers.1", "layers.7"): t.pop(k) for k in list(t)}),
            "base model does not have",
        ),
        (lambda t: t.clear(), "holds no tensors"),
    ],
)
def test_an_adapter_that_cannot_be_merged_as_peft_would_is_refused(change, cause, tmp_path):
    model, _ = adapted(tmp_path / "base")
    if callable(change):
        edit_tensors(tmp_path / "my lora/adapter_model.safetensors", change)
    else:
        edit_json(tmp_path / "my lora/adapter_config.json", **change)
    with pytest.raises(InputError, match=f"(?s)my lora/adapter_.*{cause}"):
        read_checkpoint(ModelSource(source=str(tmp_path / "base"), **model))


def test_metas_layout_is_refused_with_a_shard_or_its_params_missing_or_a_setting_that_we_lack(tmp_path):
    metas(tmp_path, shards=2)
    (tmp_path / "consolidated.01.pth").rename(tmp_path / "consolidated.02.pth")
    with pytest.raises(InputError, match=r"consolidated\.01\.pth is missing"):
        read_checkpoint(tmp_path)
    (tmp_path / "consolidated.02.pth").unlink()
    with pytest.raises(InputError, match=r"consolidated\.00\.pth: .* has shape"):
        read_checkpoint(tmp_path)
    edit_json(tmp_path / "params.json", use_qk_norm=True)
    with pytest.raises(InputError, match=r"params\.json: use_qk_norm is set"):
        read_checkpoint(tmp_path)
    (tmp_path / "params.json").unlink()
    with pytest.raises(InputError, match=r"no params\.json beside it\. Give that as model\.params"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox"])
@pytest.mark.parametrize("head", ["v_head.summary", "value_head", "medusa_head.0.linear"])
def test_a_head_that_only_training_uses_is_skipped_with_a_warning(head, model_type, tmp_path):
    clean = read_checkpoint(save_tiny(tmp_path, model_type=model_type))
    edit_tensors(
        tmp_path / WEIGHTS, lambda t: t.update({f"{head}.weight": torch.ones(1), f"{head}.bias": torch.ones(1)})
    )
    trained = read_checkpoint(tmp_path)
    assert (trained.tensors, clean.warnings) == (clean.tensors, [])
    assert [f"{head}.* are skipped" in warning for warning in trained.warnings] == [True]


def test_a_value_head_beside_an_adapter_is_no_base_model(tmp_path):
    adapted(tmp_path / "base")
    clean = read_checkpoint(tmp_path / "my lora")
    torch.save({"v_head.summary.weight": torch.ones(1, 64)}, tmp_path / "my lora" / "pytorch_model.bin")
    assert read_checkpoint(tmp_path / "my lora").digest == clean.digest


@pytest.mark.parametrize("newer", ["shards", "shards without their index", "a pickle"])
def test_weights_that_are_passed_over_get_a_warning(newer, checkpoint):
    stale = (checkpoint / WEIGHTS).read_bytes()
    as_pickle(checkpoint) if newer == "a pickle" else in_shards(checkpoint, "model-00002-of-00002.safetensors")
    if newer == "shards without their index":
        (checkpoint / f"{WEIGHTS}.index.json").unlink()
    (checkpoint / WEIGHTS).write_bytes(stale)
    (warning,) = read_checkpoint(checkpoint).warnings
    assert "pteline reads only model.safetensors. If that is left from an earlier save" in warning


@pytest.mark.parametrize("adapter", [False, True])
def test_gemma_3_with_its_vision_tower_gives_its_text_model(adapter, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SHAPE | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    config = Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 28, "patch_size": 14})
    config.mm_tokens_per_image = 4
    torch.manual_seed(0)
    (theirs := randomize(Gemma3ForConditionalGeneration(config), 0.0).eval()).save_pretrained(tmp_path / "base")
    saved = json.loads((save_tokenizer(tmp_path / "base") / "config.json").read_text())["text_config"]
    for key in ("rms_norm_eps", "hidden_activation", "rope_parameters"):  # the real file leaves out its defaults
        del saved[key]
    edit_json(tmp_path / "base" / "config.json", text_config=saved)
    if adapter:  # it adapts the tower's q_proj too
        theirs = get_peft_model(theirs, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        theirs.save_pretrained(tmp_path / "lora")
    ours = read_checkpoint(
        ModelSource(source=str(tmp_path / "base"), adapter=str(tmp_path / "lora") if adapter else None)
    )
    tokens = random_tokens(24)
    actual = our_logits(ours.model(), tokens)
    assert (actual - theirs(input_ids=torch.tensor([tokens])).logits[0]).abs().max() < 1e-3
    assert ["Only the text model of this gemma3" in warning for warning in ours.warnings] == [True]


def test_the_summary_the_report_and_the_manifest_have_the_checkpoints_warnings(published):
    (published.folder / "checkpoint" / "pytorch_model.bin").touch()
    shutil.rmtree(published.releases)
    finished = published.call("stage", "publish", "pteline.yaml")
    kept = [
        path.read_text() for name in ("report.html", "manifest.json") for path in published.releases.glob(f"*/{name}")
    ]
    assert ["has pytorch_model.bin beside" in text for text in (finished.stderr, finished.stdout, *kept)] == [True] * 4


def test_code_that_a_checkpoint_names_is_never_imported(tmp_path):
    save_tiny(tmp_path, model_type="phi3")
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "mine.Phi3Config", "AutoModel": "mine.M", "AutoModelForCausalLM": "mine.Phi3ForCausalLM"}
    edit_json(tmp_path / "config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    edit_json(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["mine.T", "mine.T"]})

    assert in_transformers(tmp_path / "tokenizer.json")("a")["input_ids"]
    assert reference_of(read_checkpoint(tmp_path)).states([[3, 4]])[0].shape == (2, 64)
    assert not (tmp_path / "ran").exists()


def test_the_digest_follows_content_and_not_place(tmp_path):
    adapted(tmp_path / "here/base")

    def read(folder):
        return read_checkpoint(ModelSource(source=str(folder / "base"), adapter=str(folder / "my lora")))

    original = read(tmp_path / "here")
    assert read(shutil.copytree(tmp_path / "here", tmp_path / "moved")).digest == original.digest
    edit_json(tmp_path / "moved/my lora/adapter_config.json", lora_alpha=7)
    edit_tensors(tmp_path / "here/base" / WEIGHTS, lambda tensors: tensors[UP][0, 0].add_(1e-6))
    assert len({original.digest, read(tmp_path / "moved").digest, read(tmp_path / "here").digest}) == 3
    with pytest.raises(InputError, match=r"model\.safetensors changed during the run"):
        original.watch.check()


def test_a_tied_table_that_a_pickle_holds_twice_stays_tied(tmp_path):
    pickled(tmp_path, shards=3)
    assert read_checkpoint(tmp_path).spec.tie_word_embeddings


def test_a_folder_wins_over_a_hub_id_spelled_the_same(tmp_path):
    assert absolute_source("owner/name", tmp_path) == "owner/name"
    (tmp_path / "owner" / "name").mkdir(parents=True)
    assert fetch(absolute_source("owner/name", tmp_path)) == (tmp_path / "owner" / "name").resolve()
    with pytest.raises(InputError, match="does not exist"):
        fetch(absolute_source("./owner/other", tmp_path))
