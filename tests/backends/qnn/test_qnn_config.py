"""What a Qualcomm target may ask for. Nothing here needs the compiler."""

import json
import struct
from math import prod

import pytest
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

from project import NPU_CONFIG, ROOT, needs_npu
from pteline.backends.qnn.sdk import find_sdk
from pteline.backends.qnn.socs import known_socs
from pteline.checkpoint.names import THEIR_HEAD
from pteline.errors import InputError, UnavailableError
from pteline.model.config import spec_of
from pteline.model.places import their_shapes
from tiny import edit_json

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0},
}


@pytest.fixture
def target(project):
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    return lambda *changes: project.request(*(f"targets.npu.{change}" for change in changes)).targets[0]


def test_the_socs_are_executorchs():
    theirs = {chip.name: int(info.htp_info.htp_arch) for chip, info in _soc_info_table.items()}
    assert {name: soc.architecture for name, soc in known_socs().items()} == theirs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["soc=SM9999"], "does not compile for 'SM9999'.*SM8650"),
        (["soc="], "soc: "),
        (["prefill_ar_len=128"], r"prefill_ar_len \(128\) is above max_seq_len \(96\)"),
        (["num_sharding=3"], "the model has 2 layers"),
        (["model_mode=prefill"], "should be 'hybrid', 'kv' or 'lookahead'"),
        (
            ["soc=SM8450"],
            r"cannot run a 16-bit KV cache \(from v73\).*work on it: 16a8w_kv8, 16a4w, 16a4w_block, 8a8w, fp16",
        ),
        (["soc=SM8350", "quantization=16a4w_block"], r"block quantization \(from v69\).*it: 16a8w_kv8, 16a4w, 8a8w\."),
        (["soc=SM8450", "quantization=16a4w", "weight_sharing=true"], "needs v73. Set weight_sharing: false"),
        (["quantization=8da4w"], "neither a built-in recipe nor a file"),
    ],
)
def test_an_impossible_target_is_refused_with_what_would_work(changes, message, target):
    with pytest.raises(InputError, match=message):
        target(*changes)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("activations: dynamic8, weights: [{match: '*', bits: 8}]", "no `activations: dynamic8`"),
        ("activations: static16, weights: [{match: '*', bits: 4}]", "only 8-bit rows"),
        (
            "activations: static16, weights: [{match: '*', bits: 8}, {match: head, bits: float}]",
            "head has `bits: float`",
        ),
        (
            "activations: static16, weights: [{match: '*', bits: 8}, {match: head, bits: 8, group_size: 32}]",
            "only at 4",
        ),
        ("activations: static8, kv_bits: 16, weights: [{match: '*', bits: 8}]", "does not go with static8"),
    ],
)
def test_a_recipe_that_the_npu_cannot_run_is_refused(recipe, message, target, project):
    (project.folder / "mine.yaml").write_text(f"{{{recipe}, gates: {{max_kl: 1, max_ppl_ratio: 2}}}}")
    with pytest.raises(InputError, match=message):
        target("quantization=mine.yaml")


def test_weights_are_shared_wherever_the_soc_allows(target):
    newer, older = (target(f"soc={soc}", "quantization=16A4W") for soc in ("sm8550", "SM8475"))
    assert (newer.options.shares_weights, older.options.shares_weights) == (True, False)
    assert older.shards[0].weight_bytes == 2 * newer.shards[0].weight_bytes


def test_llamas_shapes_pass_plan_with_the_shipped_config_and_auto_takes_as_few_shards_as_fit(project):
    folder = project.folder / "checkpoint"
    edit_json(folder / "config.json", **LLAMA_1B)
    header, end = {}, 0
    shapes = their_shapes(spec_of(json.loads((folder / "config.json").read_text()), folder))
    del shapes[THEIR_HEAD]
    for name, shape in shapes.items():
        start, end = end, end + 2 * prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    with (folder / "model.safetensors").open("wb") as file:  # sparse, so it takes no disk
        encoded = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + end)
    arguments = ("plan", ROOT / "configs" / "llama3.2-1b.yaml", "--set", f"model.source={folder}")
    plan = project.json(*arguments)
    target = plan["targets"]["sm8650"]
    assert (plan["parameters"], target["max_seq_len"], target["prefill_ar_len"]) == (1_235_814_400, 2048, 256)
    assert [(shard["first_layer"], shard["last_layer"]) for shard in target["shards"]] == [
        (0, 0),
        (1, 9),
        (10, 14),
        (15, 15),
    ]
    auto = project.json(*arguments, "--set", "targets.sm8650.num_sharding=auto")["targets"]["sm8650"]["shards"]
    assert len(auto) == 2 and auto[0]["weight_bytes"] == pytest.approx(auto[1]["weight_bytes"], rel=0.05)
    refusal = project.call(*arguments, "--set", "targets.sm8650.num_sharding=1", expect=2).stderr
    assert "above the budget of 1000 MB" in refusal and "Use 2 shards, or auto" in refusal


@needs_npu()
def test_the_users_sdk_comes_first_and_its_version_is_part_of_the_key(target, tmp_path, monkeypatch):
    libraries = tmp_path / "sdk" / "lib" / "x86_64-linux-clang"
    libraries.mkdir(parents=True)
    (libraries / "libQnnSystem.so").write_text("-")
    (libraries / "libQnnHtp.so").write_bytes(b"\0v2.37.0.250724175447\0")
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / "sdk"))
    assert target().tool_versions == {"qnn_sdk": "2.37.0.250724175447"}


def test_another_host_is_told_why_it_has_no_compiler(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(UnavailableError, match="only on Linux x86-64, and this is Darwin"):
        find_sdk()
