"""Trained models with a paged cache. Run with `make test-real`."""

import pytest
import torch

from project import ROOT, Project

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("real_workspace")]

SHIPPED = ROOT / "configs" / "paged.yaml"
MODELS = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPTS = ["The capital of France is", "def fibonacci(n):", "The capital of France is a city that many people"]


def stage(project, name, model, target, *flags):
    arguments = (SHIPPED, "--target", target, "--set", f"model.source={model}", *flags)
    return project.json("stage", name, *arguments, timeout=3 * 3600)["targets"][target]


@pytest.mark.parametrize("model", MODELS)
def test_a_float_file_gives_the_greedy_tokens_of_transformers(model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    stage(project := Project(tmp_path), "lower", model, "cpu", "--set", "targets.cpu.quantization=none", "--out", "out")
    (file,), flags = tmp_path.glob("out/**/model.pte"), [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    outputs = project.json("generate", file, "--model", model, "--raw", "--max-new-tokens", 40, *flags)["outputs"]
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        given = AutoTokenizer.from_pretrained(model)(prompt, return_tensors="pt")
        answer = theirs.generate(**given, max_new_tokens=40, do_sample=False)[0, given.input_ids.shape[1] :]
        assert output["tokens"] == answer.tolist()


@pytest.mark.parametrize("model", MODELS)
def test_it_publishes_at_four_bits_on_both_backends(model, tmp_path):
    for target in ("cpu", "openvino"):
        result = stage(project := Project(tmp_path), "publish", model, target)
        assert result["status"] == "published"
        planned = project.json("plan", SHIPPED, "--set", f"model.source={model}")["targets"][target]["file_bytes"]
        assert planned == pytest.approx(result["metrics"]["size_bytes"], rel=0.05)
