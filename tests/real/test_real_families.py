"""Trained checkpoints of other families than SmolLM2. Run with `make test-real`; it needs 16 GB of memory."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from project import Project
from pteline.checkpoint.source import fetch
from pteline.model.describing import describing
from pteline.model.reader import read_checkpoint
from test_runners import run_command
from tiny import our_logits, transformers_logits

pytestmark = pytest.mark.real

GRANITE = "ibm-granite/granite-3.3-2b-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def project_for(model, folder):
    """At 8 bits little calibration is enough, which halves the time."""
    config = {
        "name": "family",
        "model": {"source": model},
        "calibration": {"tokens": 512},
        "validation": {"tokens": 512},
        "targets": {"cpu": {"backend": "xnnpack", "quantization": "8da8w"}},
    }
    (folder / "pteline.yaml").write_text(json.dumps(config))
    return Project(folder)


@pytest.mark.parametrize("model", [GRANITE, "HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"])
def test_it_passes_plan_and_its_float_graph_matches_transformers(model, tmp_path):
    assert project_for(model, tmp_path).plan()["warnings"] == []
    checkpoint = read_checkpoint(folder := fetch(model))
    tokens = AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, add_generation_prompt=True)[
        "input_ids"
    ]
    assert checkpoint.tokenizer().encode_prompt(QUESTION[0]["content"], raw=False) == tokens
    expected = transformers_logits(folder, tokens)
    if job := describing(checkpoint, 1024):
        job.function(tmp_path, **job.settings)
    error = float((our_logits(checkpoint.model(job and tmp_path), tokens) - expected).abs().max())
    print(f"{model}: the largest logit difference over {len(tokens)} tokens is {error:.2g}")
    assert error < 1e-3


def test_granite_answers_in_the_stock_runner_and_stops(real_workspace, tmp_path):
    target = project_for(GRANITE, tmp_path).run(timeout=4 * 3600)
    assert target["status"] == "published"
    prompt = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        QUESTION, add_generation_prompt=True, tokenize=False
    )
    answer = run_command(Path(target["bundle"]), tmp_path, "stand-in", f"--prompt={prompt}").decode()
    assert "Paris" in answer and answer.endswith("<|end_of_text|>")
