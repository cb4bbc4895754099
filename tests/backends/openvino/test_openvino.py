"""OpenVINO's real compiler, ExecuTorch's delegate for it, and OpenVINO GenAI."""

import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers

from project import Project, sampled
from pteline.backends.openvino import genai
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.runtime.program import summarize
from pteline.runtime.session import open_session
from tiny import random_tokens
from traced_table import CONTEXT, save_traced

INTEL = {"backend": "openvino", "attention": "paged", "max_seq_len": CONTEXT, "prefill_ar_len": 24}
MODEL, GATES = "lower intel assembly", "validate intel gates"


def checks_of(verdict):
    return {check.name: check.passed for check in verdict.measurements.build_checks}


@pytest.mark.parametrize("row", sampled(["mistral", "bloom"], "bloom"))
def test_in_float_the_file_and_genai_follow_transformers_through_a_window_and_alibi(row, tmp_path):
    model = save_traced(tmp_path, row, intel=INTEL | {"quantization": "none"})
    folder, text = Project(tmp_path).build_here(MODEL)[MODEL], random_tokens(CONTEXT, 1)
    (forward,) = summarize(folder / "model.pte").methods.values()
    assert forward.delegate_calls == {"OpenvinoBackend": 1}
    session, expected = open_session(folder / "model.pte"), model(torch.tensor([text])).logits[0]
    for stop in (30, 31, 32, CONTEXT, 5):
        session.position *= stop > session.position
        assert (session.feed(text[session.position : stop]) - expected[stop - 1]).abs().max() < 1e-3

    assert genai.paged_attentions(folder) == 2
    prompts = [text[:40], text[7:10], text[20:41]]
    answers = genai.greedy_tokens(genai.open_pipeline(folder, CONTEXT, 3, genai.EXACT), prompts, 12)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == answer


def test_where_the_delegate_computes_in_16_bits_the_scores_show_it_and_its_blob_is_checked_in_float32(tmp_path):
    save_traced(tmp_path, "gptj", intel=INTEL | {"quantization": "none", "max_kl": 0.01, "max_ppl_ratio": 1.02})
    project, unlimited = Project(tmp_path, "intel"), ("-u", "ONEDNN_MAX_CPU_ISA", "-u", "OV_CPU_MAX_ISA")
    probe = "from pteline.backends.openvino.library import computes_in_float32; print(computes_in_float32())"
    if project.call(*unlimited, sys.executable, "-c", probe, program="env").stdout.strip() == "True":
        pytest.skip("this CPU has no 16-bit arithmetic")
    project.call(*unlimited, "pteline", "stage", "validate", "pteline.yaml", program="env")
    verdict = Verdict.read(next(project.workspace.rglob(VERDICT_FILE)))
    parity = next(check for check in verdict.measurements.build_checks if check.name == "simulation_parity")
    assert parity.value < 1e-3 < verdict.measurements.host.max_logit_error and "16 bits" in verdict.warnings[0]
    assert "in float32" in verdict.what_ran


def test_a_four_bit_bundle_is_published_and_names_the_cpus_that_it_loads_on(tmp_path):
    save_traced(tmp_path, "llama", intel=INTEL)
    project = Project(tmp_path, "intel")
    verdict = Verdict.read(project.build_here("publish intel")[GATES] / VERDICT_FILE)
    assert verdict.passed, verdict.message
    assert {"paged_attention", "genai", "genai_tokenizer", "stock_runner"} <= checks_of(verdict).keys()
    (model,) = project.releases.rglob("model.pte")
    assert abs(project.request().targets[0].file_bytes / model.stat().st_size - 1) < 0.15
    theirs = genai.load("openvino_genai").LLMPipeline(model.parent, "CPU", **genai.EXACT)
    arguments = ("generate", project.releases, "--raw", "--prompt", "Once upon", "--max-new-tokens", 5)
    (ours,) = project.json(*arguments)["outputs"]
    assert theirs.generate("Once upon", max_new_tokens=5, apply_chat_template=False) == ours["text"]
    refused = project.call(*arguments, expect=1, ONEDNN_MAX_CPU_ISA="SSE41").stderr
    assert "only where openvino_isa is Intel AVX2, and here it is Intel SSE4.1" in refused


def test_the_converted_tokenizer_splits_digits_first_as_smollm_does(tmp_path):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    theirs = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "Ġ")]))
    theirs.add_special_tokens(["</s>"])
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    theirs.pre_tokenizer, theirs.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    settings = TokenSettings(special_tokens={}, bos_id=None, stop_ids=[])
    genai.write_genai_files(tmp_path, Tokenizer(theirs.to_str(), settings, None), CONTEXT)
    converted = genai.load("openvino_genai").Tokenizer(tmp_path).encode(text := "f(  10,  x)")
    assert converted.input_ids.data[0].tolist() == theirs.encode(text).ids


def test_importing_it_loads_no_telemetry(tmp_path):
    code = "import sys, pteline.backends.openvino.operators; print(*filter(sys.modules.get, list(sys.modules)))"
    home = {"HOME": str(tmp_path), "OPENVINO_TELEMETRY_OPTOUT": "1"}
    modules = Project(tmp_path).call("-c", code, program=sys.executable, **home).stdout.split()
    assert "openvino" in modules and not any(name.startswith("openvino_telemetry") for name in modules)
    assert not list(Path(tmp_path).iterdir())
