import json
import shutil

import pytest
import torch

from pteline.evaluation.stock_check import text_runner_check
from pteline.model.reader import read_checkpoint
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.session import open_session
from pteline.store.releases import find_bundle
from tiny import edit_tensors, transformers_logits


def test_generate_answers_each_prompt_and_stops_at_the_end_of_the_context(published):
    arguments = ("generate", published.releases, "--raw", "--prompt", "~", "--prompt", "~" * 60, "--max-new-tokens", 6)
    finished = published.call(*arguments, "--json")
    short, long = json.loads(finished.stdout)["outputs"]
    assert (short["prompt_tokens"], len(short["tokens"]), short["stop_reason"]) == (1, 6, "max_new_tokens")
    assert (long["prompt_tokens"], len(long["tokens"]), long["stop_reason"]) == (60, 4, "context_full")
    assert short["text"] == read_checkpoint(published.folder / "checkpoint").tokenizer().decode(short["tokens"])
    assert "context of 64 tokens is full" in finished.stderr


def test_generate_refuses_a_prompt_that_the_template_makes_too_long(published):
    finished = published.call("generate", published.releases, "--prompt", "~" * 60, expect=2)
    assert "context of 64" in finished.stderr and "max_seq_len" in finished.stderr
    assert finished.stdout == ""


def test_sampling_streams_its_text_follows_its_seed_and_stops_at_a_stop_token(first_run):
    checkpoint = read_checkpoint(first_run.folder / "checkpoint")
    session, tokenizer = open_session(find_bundle(first_run.releases).folder / "model.pte"), checkpoint.tokenizer()

    def sample(seed, on_text=lambda text: None):
        return generate(session, tokenizer, [5, 6], Sampling(max_new_tokens=20, temperature=1, seed=seed), on_text)

    pieces = []
    output = sample(1, pieces.append)
    assert "".join(pieces) == output.text
    assert sample(1).tokens == output.tokens != sample(2).tokens
    tokenizer.settings = checkpoint.tokens.model_copy(update={"stop_ids": [output.tokens[3]]})
    assert (sample(1).tokens, sample(1).stop_reason) == (output.tokens[:4], "stop_token")


def test_the_stock_runner_check_notices_a_tokenizer_that_it_cannot_read(first_run, tmp_path):
    model = find_bundle(first_run.releases).folder / "model.pte"
    (tmp_path / "tokenizer.json").write_text("{}")
    checkpoint = first_run.request().checkpoint
    check = text_runner_check(checkpoint, model, tmp_path / "tokenizer.json", open_session(model), [5, 6], 1.0)
    assert not check.passed and "tokenizer.json" in check.detail


def test_eval_scores_the_second_half_of_each_window_against_transformers(published):
    text = "The kettle boiled over while nobody was watching it.\n" * 9
    (published.folder / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    score = published.json("eval", published.releases, "--text", "text.txt", "--windows", 1, "--model", "checkpoint")
    tokens = read_checkpoint(published.folder / "checkpoint").tokenizer().encode(text)[:64]
    logits = transformers_logits(published.folder / "checkpoint", tokens)
    loss = torch.nn.functional.cross_entropy(logits[32:63], torch.tensor(tokens[33:]))
    assert score["reference_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert score["tokens"] == 31
    assert 0.01 < score["kl"] < 0.5


def test_eval_refuses_another_float_model(published):
    edit_tensors(published.folder / "checkpoint" / "model.safetensors", lambda t: t["model.norm.weight"].mul_(2))
    arguments = ("eval", published.releases, "--text", "pteline.yaml", "--model", "checkpoint")
    assert "not this bundle's float model" in published.call(*arguments, expect=2).stderr


def test_inspect_describes_a_bundle_and_a_bare_file(published):
    described = published.json("inspect", published.releases)
    assert [tensor["shape"] for tensor in described["methods"]["forward"]["inputs"]] == [[1, 16], [1]]
    assert (described["metadata"]["get_max_context_len"], described["metadata"]["get_eos_ids"]) == (64, 1)
    assert {"layers": ["embedding"], "weights": "int4, groups of 32"}.items() <= described["encodings"][0].items()
    bare = shutil.copyfile(find_bundle(published.releases).folder / "model.pte", published.folder / "[bold]x.pte")
    printed = published.call("inspect", bare).stdout
    assert "TextLLMRunner: accepts it" in printed and "[bold]x.pte" in printed
    bare.write_bytes(bare.read_bytes()[:-100])
    assert "cut short" in published.call("inspect", bare, expect=2).stderr
    assert "not an ExecuTorch program" in published.call("inspect", "pteline.yaml", expect=2).stderr


def test_plan_predicts_the_file_and_writes_nothing(project, first_run):
    plan = project.plan()
    assert [(shard["first_layer"], shard["last_layer"]) for shard in plan["shards"]] == [(0, 0), (1, 1)]
    assert 0 <= plan["file_bytes"] - (find_bundle(first_run.releases).folder / "model.pte").stat().st_size < 30_000
    assert plan["quantize_seconds"].keys() == {"draft", "fast", "default", "best"}
    assert "runs: never built" in project.call("plan", "pteline.yaml").stdout
    assert not project.workspace.exists()


def test_doctor_loads_the_runtime_and_checks_the_workspace(project):
    report = project.json("--workspace", "pteline.yaml/inside", "doctor", expect=1)
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["workspace"]
    assert "xnnpack" in [check["name"] for check in report["checks"]]
