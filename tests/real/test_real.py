"""The real model, and real installs. Run with `make test-real`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from project import ROOT, Project, needs_npu
from pteline.checkpoint.source import fetch
from pteline.data.samples import text_source
from pteline.model.reader import read_checkpoint
from pteline.runtime.session import open_session
from tiny import transformers_logits

pytestmark = pytest.mark.real

SHIPPED = ROOT / "configs" / "smollm2-135m.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The rows of the accuracy table in docs/benchmarks.md, each with its target, its keys and its row in the README.
FIGURES = {
    "`8da4w`": ("cpu", {}, "CPU, 4 bits: KL and size"),
    "`8da4w`, `effort: best`, `max_size_mb: 106`": (
        "cpu",
        {"effort": "best", "max_size_mb": 106},
        "CPU, `effort: best` within 106 MB: KL",
    ),
    "`8da4w`, `effort: draft`": ("cpu", {"effort": "draft"}, "CPU, `effort: draft`: KL and CPU time"),
    "`8da8w`": ("cpu", {"quantization": "8da8w"}, None),
    "`16a8w`": ("sm8650", {}, "NPU, 16a8w: simulated KL and size"),
    "`16a4w_block`": ("sm8650", {"quantization": "16a4w_block"}, None),
}
BETWEEN_MACHINES = 1.15


@pytest.fixture
def publish(real_workspace, tmp_path):
    def run(target, **keys):
        overrides = [word for key, value in keys.items() for word in ("--set", f"targets.{target}.{key}={value}")]
        return Project(tmp_path).json("run", SHIPPED, "--target", target, *overrides, timeout=3 * 3600)["targets"][
            target
        ]

    return run


@pytest.fixture
def export(publish):
    return lambda quantization, target="cpu": Path(publish(target, quantization=quantization)["bundle"])


def figures_in(page, row):
    """Return the first number in each cell of a table's row."""
    (line,) = (line for line in (ROOT / page).read_text().splitlines() if line.startswith(f"| {row} |"))
    return [float(number[0]) for cell in line.split("|")[2:] if (number := re.search(r"[\d.]+", cell))]


@pytest.mark.parametrize(
    "row", [row if target == "cpu" else pytest.param(row, marks=needs_npu()) for row, (target, *_) in FIGURES.items()]
)
def test_it_publishes_with_the_size_and_kl_that_the_docs_give(row, publish, tmp_path):
    """TEST_WIKITEXT names the benchmark text, which the project lacks. Without it, only validate's KL is held."""
    (target, keys, headline), (megabytes, kl, _, validated) = FIGURES[row], figures_in("docs/benchmarks.md", row)
    result = publish(target, **keys)
    assert result["status"] == "published"
    print(row, result["metrics"])
    if text := os.environ.get("TEST_WIKITEXT"):
        print(score := Project(tmp_path).json("eval", result["bundle"], "--text", text, "--model", MODEL))
        assert score["kl"] <= BETWEEN_MACHINES * kl
    assert result["metrics"]["size_bytes"] / 1e6 == pytest.approx(megabytes, rel=0.01)
    assert result["metrics"]["kl"] <= BETWEEN_MACHINES * validated
    assert not headline or figures_in("README.md", headline)[0] == pytest.approx(kl, rel=0.03)


@pytest.mark.parametrize("quantization", ["8da4w", "8da8w"])
def test_the_stock_runner_answers_sensibly(quantization, export):
    bundle = export(quantization)
    open_session(bundle / "model.pte")  # registers the kernels
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    pieces, config = [], GenerationConfig(max_new_tokens=16, temperature=0.0, echo=False)
    TextLLMRunner(str(bundle / "model.pte"), str(bundle / "tokenizer.json")).generate(prompt, config, pieces.append)
    assert "Paris" in "".join(pieces)


def test_the_float_file_matches_transformers_to_the_end_of_the_context(export):
    folder, session = fetch(MODEL), open_session(export("none") / "model.pte")
    text = " ".join(sample for sample in text_source([], "calibration").samples if isinstance(sample, str))
    tokens = read_checkpoint(folder).tokenizer().encode(text)[:1024]
    expected = transformers_logits(folder, tokens)
    for stop in [1, 2, 300, 301, 1000, *range(1001, 1025)]:
        assert (session.feed(tokens[session.position : stop]) - expected[stop - 1]).abs().max() < 1e-3


@needs_npu()
@pytest.mark.parametrize("quantization", ["16a8w", "16a4w_block"])
def test_the_emulator_continues_a_story_in_both_modes(quantization, export, tmp_path):
    bundle = export(quantization, "sm8650")
    for mode in ("hybrid", "kv"):
        arguments = ("--raw", "--prompt", "Once upon a time", "--max-new-tokens", 8, "--model-mode", mode)
        (output,) = Project(tmp_path).json("generate", bundle, *arguments)["outputs"]
        assert re.match(r",? (in|there|I) ", output["text"]) and len(set(output["tokens"])) > 5


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_plain_install_resolves_without_backtracking_and_runs_elsewhere(kind, project, tmp_path):
    def call(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout

    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        call("git", "clone", ROOT, "clone")
        call(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (source,) = tmp_path.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", "venv")
    assert "looking at multiple versions" not in call(tmp_path / "venv/bin/pip", "install", source)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not {"flows", "tasks", "configs"} & {path.name for path in installed.iterdir()}
    finished = project.call("run", "pteline.yaml", "--json", program=tmp_path / "venv/bin/pteline")
    assert json.loads(finished.stdout)["targets"]["cpu"]["status"] == "published"
