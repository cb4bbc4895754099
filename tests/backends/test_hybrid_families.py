"""LFM2, Qwen3.5 and Gemma 4: through every stage, with planted faults, and in the forms that their makers publish."""

import json
import subprocess

import pytest
import torch
import transformers

import faults
from bench import QNN_RUNNERS, launcher, script
from model_table import CHUNK, CONTEXT, GEMMA4, LFM2, QWEN3_5, logits_of
from project import Project, needs_npu, sampled
from pteline.checkpoint.source import ModelSource
from pteline.errors import InputError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.ir.structure import Structure
from pteline.model.reader import read_checkpoint
from pteline.quant.methods.quarot import rotated
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kv_updaters import SmartMask
from pteline.runtime.session import load_program, static_model
from pteline.runtime.stock_tokenizer import StockTokenizer
from pteline.store.bundle import prompt_file
from tiny import (
    SHAPE,
    edit_json,
    edit_tensors,
    load_model,
    our_logits,
    random_tokens,
    randomize,
    save_tiny,
    save_tokenizer,
    write_config,
)

SHAPES = {"lfm2": LFM2, "qwen3_5_text": QWEN3_5, "gemma4_text": GEMMA4}
SIZES = {"max_seq_len": CONTEXT, "prefill_ar_len": CHUNK, "num_sharding": 3}
CPU = {"backend": "xnnpack", "quantization": "8da8w", **SIZES}
NPU = {"backend": "qnn", "soc": "SM8650", "weight_sharing": False, **SIZES}
LOWERED, GATES = "lower it assembly", "validate it gates"
TOKENS = random_tokens(40)


def project_of(folder, family, target):
    """The tiny models' gates are set for two layers, so these four or five each add half as much to the residual."""

    def halve(tensors):
        for name, tensor in tensors.items():
            tensor.mul_(0.5 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1)
            # This one's input is normed, and so several times the size of attention's average of random values.
            tensor.mul_(0.25 if name.endswith("linear_attn.out_proj.weight") else 1)

    edit_tensors(save_tiny(folder / "checkpoint", model_type=family, **SHAPES[family]) / "model.safetensors", halve)
    write_config(folder, it=target)
    return Project(folder, "it")


def verdict_of(project, *overrides):
    return Verdict.read(project.build_here(GATES, *overrides)[GATES] / VERDICT_FILE)


def case(family, target, recipe, is_sampled=False):
    marks = [needs_npu()] * (target is NPU) + [pytest.mark.exhaustive] * (not is_sampled)
    return pytest.param(
        family, target | {"quantization": recipe}, id=f"{family}-{target['backend']}-{recipe}", marks=marks
    )


@pytest.mark.parametrize(
    ("family", "target"),
    [
        *(case(family, CPU, "8da8w") for family in SHAPES),
        *(case(family, CPU, "8da4w") for family in SHAPES),
        *(case(f, NPU, recipe) for f in ("lfm2", "gemma4_text") for recipe in ("16a8w", "16a4w_block", "fp16")),
        case("lfm2", NPU, "16a8w_kv8", is_sampled=True),
        case("gemma4_text", NPU, "16a8w_kv8", is_sampled=True),
        case("gemma4_text", {**CPU, "backend": "openvino", "num_sharding": None}, "8w"),
    ],
)
def test_in_three_shards_it_passes_the_gates_within_its_planned_size(family, target, tmp_path):
    verdict = verdict_of(project := project_of(tmp_path, family, target))
    assert verdict.passed, verdict.message
    assert verdict.measurements.program.size_bytes <= project.request().targets[0].file_bytes


@pytest.mark.parametrize("family", sampled(SHAPES, "gemma4_text"))
def test_a_size_limit_mixes_precisions_and_is_kept(family, tmp_path):
    project = project_of(tmp_path, family, CPU | {"quantization": "8da4w"})
    limit = f"targets.it.max_size_mb={project.request().targets[0].file_bytes / 1e6 + 0.04}"
    assert (verdict := verdict_of(project, limit)).passed, verdict.message
    schemes = QuantizedModel(project.build_here("quantize it", limit)["quantize it"]).encodings.weights
    assert {scheme.bits for name, scheme in schemes.items() if name.startswith("layers.")} == {4, 8}


@pytest.mark.parametrize(
    ("family", "rotates_residual", "heads"), [("lfm2", 1, 1), ("qwen3_5_text", 1, 0), ("gemma4_text", 0, 5)]
)
def test_it_is_rotated_where_that_keeps_its_function(family, rotates_residual, heads, tmp_path):
    model = read_checkpoint(folder := save_tiny(tmp_path, model_type=family, **SHAPES[family])).model()
    assert (our_logits(turned := rotated(model), TOKENS) - logits_of(load_model(folder), TOKENS)).abs().max() < 1e-3
    assert torch.equal(turned.weight("embedding"), model.weight("embedding")) != rotates_residual
    assert len(Structure(model.graph).values_and_outputs()) == heads


@pytest.mark.parametrize(
    ("family", "target", "fault", "check"),
    [
        ("lfm2", CPU, "state_not_reset", "state_reset"),
        *(
            pytest.param(*row, marks=[pytest.mark.exhaustive, *[needs_npu()] * (row[1] is NPU)])
            for row in [
                ("qwen3_5_text", CPU, "state_not_reset", "state_reset"),
                *((family, CPU, "dropped_gate", "simulation_parity") for family in SHAPES),
                ("gemma4_text", CPU, "wrong_shared_layer", "simulation_parity"),
                ("gemma4_text", NPU, "wrong_shared_layer", "simulation_parity"),
                ("lfm2", NPU, "history_one_token_late", "simulation_parity"),
            ]
        ),
    ],
    ids=lambda value: value["backend"] if isinstance(value, dict) else None,
)
def test_a_planted_fault_is_rejected_whatever_max_kl_allows(family, target, fault, check, tmp_path):
    (project := project_of(tmp_path, family, target)).build_here("quantize it")
    with getattr(faults, fault)():
        project.build_here(LOWERED)
    verdict = verdict_of(project, "validation={max_kl: 100, max_ppl_ratio: 100}")
    assert (verdict.passed, verdict.cause) == (False, "lower")
    assert check in [each.name for rung in verdict.rungs for each in rung.checks if not each.passed]


@needs_npu()
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", QNN_RUNNERS)
@pytest.mark.parametrize("family", ["lfm2", "gemma4_text"])
def test_qualcomms_runner_writes_transformers_best_tokens_after_padded_chunks(family, kind, tmp_path):
    built = (project := project_of(tmp_path, family, NPU)).build_here(LOWERED)
    (request := project.request()).checkpoint.tokenizer().write(tmp_path)
    model, theirs = built[LOWERED] / "model.pte", load_model(tmp_path / "checkpoint")
    session = HybridSession(static_model(load_program(model)), SmartMask)
    script(tmp_path / "runner", launcher("qnn_llama_runner", kind))
    flags = [f"--{name}={value}" for name, value in request.targets[0].runner.flags.items()]
    for length in (1, CHUNK + 1, 2 * CHUNK + 5):
        (tmp_path / "prompt.bin").write_bytes(prompt_file(tokens := TOKENS[:length]))
        files = [f"--model_path={model}", "--tokenizer_path=.", "--tokenized_prompt=prompt.bin"]
        subprocess.run(
            ["./runner", *flags, *files, "--temperature=0", f"--seq_len={length + 8}"], cwd=tmp_path, check=True
        )
        written = (tmp_path / "outputs.txt").read_bytes()
        session.reset()
        for _ in range(8):
            tokens.append(int(session.feed(tokens[session.position :]).argmax()))
        rows = logits_of(theirs, tokens)[length - 1 : -1]
        assert (rows.amax(1) - rows[range(8), tokens[length:]]).max() < 0.2  # an ordinary token lacks over 3
        pieces = list(map(StockTokenizer(tmp_path).piece, tokens[length:]))
        assert written.startswith(b"prompt.bin" + b"".join(pieces[:2])) and (
            b"prompt.bin" + b"".join(pieces)
        ).startswith(written)


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("qwen3_5_text", NPU, "rewrites a whole matrix at each token.*Use xnnpack"),
        ("lfm2", NPU | {"model_mode": "lookahead", "ngram": 2}, "lookahead's are a tree. Use hybrid"),
        ("lfm2", CPU | {"backend": "openvino", "quantization": "8w"}, "a convolution over its tokens. Use xnnpack"),
        ("lfm2", CPU | {"attention": "paged"}, "a state has no paged cache"),
        ("gemma4_text", CPU | {"attention": "paged"}, "share a cache has no paged cache"),
    ],
)
def test_what_a_runner_cannot_keep_is_refused_before_the_work(family, target, words, tmp_path):
    with pytest.raises(InputError, match=words):
        project_of(tmp_path, family, target).request()


def whole_qwen(folder):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    text = SHAPE | QWEN3_5 | {"rope_parameters": rope | {"mrope_section": [2, 1, 1]}, "attn_output_gate": True}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, tie_word_embeddings=True)
    (model := randomize(transformers.Qwen3_5ForConditionalGeneration(config), 0.0)).save_pretrained(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 4)}))
    return model


def whole_gemma(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = sizes | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
    config = transformers.Gemma4Config(
        text_config=SHAPE | GEMMA4 | {"pad_token_id": 0}, vision_config=tower, audio_config=sizes
    )
    (model := randomize(transformers.Gemma4ForConditionalGeneration(config))).save_pretrained(folder)
    # The published files have this form of the config, and projections in the layers that never use them.
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"global_head_dim": 32}
    edit_json(folder / "config.json", text_config={key: text[key] for key in text if key != "per_layer_config"})
    spare = {"model.language_model.layers.3.self_attn.k_proj.weight": torch.ones(16, 64)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(spare))
    return model


def first_lfm2(folder):
    model = load_model(save_tiny(folder, model_type="lfm2", **LFM2))
    older = {
        "layer_types": None,
        "rope_parameters": None,
        "rope_theta": 1e6,
        "block_ff_dim": 130,
        "tie_embedding": True,
    }
    edit_json(folder / "config.json", **older, intermediate_size=7)
    return model


@pytest.mark.parametrize("save", [whole_qwen, whole_gemma, first_lfm2])
def test_a_checkpoint_as_its_maker_saves_it_gives_its_text_model(save, tmp_path):
    torch.manual_seed(0)
    theirs = save(tmp_path).eval()
    ours = read_checkpoint(ModelSource(source=str(save_tokenizer(tmp_path))))
    assert (our_logits(ours.model(), TOKENS) - theirs(input_ids=torch.tensor([TOKENS])).logits[0]).abs().max() < 1e-3
    assert ["Only the text model" in warning for warning in ours.warnings] == [True] * (save is not first_lfm2)
