"""Files with a paged cache against transformers, through the real compiler and runtime."""

import random

import pytest
import torch

from project import Project, sampled
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.ir.graph import GRAPH_FILE, Graph
from pteline.runtime.program import summarize
from pteline.runtime.session import open_session
from tiny import random_tokens
from traced_table import CONTEXT, ROWS, save_traced

CPU = {
    "backend": "xnnpack",
    "quantization": "none",
    "attention": "paged",
    "max_seq_len": CONTEXT,
    "prefill_ar_len": 24,
    "block_size": 4,
}
MODEL = "lower cpu assembly"


@pytest.mark.parametrize("row", sampled(ROWS, "mistral", "mpt", "gpt_neox"))
def test_the_float_file_matches_transformers_with_scattered_blocks_and_unequal_lengths(row, tmp_path):
    model = save_traced(tmp_path, row, cpu=CPU)
    built = Project(tmp_path).build_here(MODEL)
    path = built[MODEL] / "model.pte"
    assert not any(method.undelegated_products for method in summarize(path).methods.values())
    if traced := built.get("calibrate graph"):
        layers = [node.attention for node in Graph.read(traced / GRAPH_FILE).with_op("attention")]
        found = {(layer.kv_heads, layer.window, bool(layer.slopes)) for layer in layers}
        assert found == {ROWS[row][2]}
    paged, texts = open_session(path), [random_tokens(length, length) for length in (CONTEXT, 21, 30)]
    expected = [model(torch.tensor([text])).logits[0] for text in texts]
    blocks = random.Random(0).sample(range(paged.allocator.blocks), paged.allocator.blocks)
    tables, pasts = [blocks[:16], blocks[16:22], blocks[22:30]], [0, 0, 0]
    # Prompts together, a prompt's chunk beside decoding, and single tokens, up to the end of the context.
    for counts in ((9, 1, 14), (22, 1, 1), (1, 18, 0), (0, 1, 0), (24, 0, 0), (7, 0, 14), (1, 0, 1)):
        fed = [n for n, count in enumerate(counts) if count]
        tokens = [texts[n][pasts[n] : pasts[n] + counts[n]] for n in fed]
        rows = paged.call(tokens, [tables[n] for n in fed], [pasts[n] for n in fed])
        pasts = [past + count for past, count in zip(pasts, counts, strict=True)]
        assert (rows - torch.stack([expected[n][pasts[n] - 1] for n in fed])).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("row", "recipe"), sampled([("gpt2", "8da4w"), ("bloom", "8da8w"), ("llama", "8da4w")], ("gpt2", "8da4w"))
)
def test_a_quantized_file_passes_its_ladder(row, recipe, tmp_path):
    save_traced(tmp_path, row, cpu=CPU | {"quantization": recipe})
    built = Project(tmp_path).build_here("validate cpu gates")
    verdict = Verdict.read(built["validate cpu gates"] / VERDICT_FILE)
    assert verdict.passed, verdict.message
    assert 0 < verdict.measurements.host.kl < (0.2 if recipe == "8da4w" else 0.005)
    assert "batch_parity" in [check.name for check in verdict.measurements.build_checks]
    planned = Project(tmp_path).request().targets[0].file_bytes
    assert 0 <= planned - (built[MODEL] / "model.pte").stat().st_size < 60_000


def test_a_traced_model_is_cut_into_blocks_and_takes_shards_and_a_size_limit(tmp_path):
    save_traced(tmp_path, "opt", cpu=CPU | {"quantization": "8da4w", "num_sharding": 2})
    limit = (project := Project(tmp_path)).request().targets[0].file_bytes + 8000
    built = project.build_here("validate cpu gates", f"targets.cpu.max_size_mb={limit / 1e6}")
    graph, verdict = Graph.read(built["calibrate graph"] / GRAPH_FILE), built["validate cpu gates"] / VERDICT_FILE
    assert [len(graph.carried_into(index)) for index in (1, 2, 3)] == [1, 1, 1]  # only the residual
    assert Verdict.read(verdict).passed and (built[MODEL] / "model.pte").stat().st_size <= limit
    assert "bits: 8" in (built["quantize cpu"] / "recipe.yaml").read_text()
