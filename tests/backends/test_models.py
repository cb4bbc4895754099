"""Each family and each form of checkpoint against its own library, through the real compilers."""

import json
import math
from dataclasses import dataclass

import pytest
import torch

from model_table import CHUNK, CONTEXT, FAMILIES, ROWS, logits_of, switched_off
from project import Project, needs_npu, sampled
from pteline.errors import InputError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.ir.model import Model
from pteline.model.config import FAMILIES as MODEL_TYPES
from pteline.model.folding import FoldedWeights
from pteline.model.graphs import graph_of
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.runtime.contracts import static_runner_objections
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kv_updaters import ShiftPointer, SmartMask
from pteline.runtime.program import summarize
from pteline.runtime.session import load_program, open_session, static_model
from tiny import float_npu_model, npu_logits, our_logits, random_tokens, sqnr_db

TOKENS = random_tokens(CONTEXT)
PROMPT = 2 * CHUNK + 5
SIZES = {"max_seq_len": CONTEXT, "prefill_ar_len": CHUNK}
TARGETS = {
    "cpu": {"backend": "xnnpack", "quantization": "none", **SIZES},
    "npu": {"backend": "qnn", "soc": "SM8650", "weight_sharing": False, **SIZES},
}


@dataclass
class Case:
    project: Project
    checkpoint: Checkpoint
    expected: torch.Tensor

    def build(self, target, last, *overrides):
        return self.project.build_here(last, f"targets={json.dumps({target: TARGETS[target]})}", *overrides)


@pytest.fixture
def case(row, tmp_path):
    model, reference = ROWS[row].save(tmp_path / "checkpoint")
    config = {
        "name": "tiny",
        "model": {"source": "./checkpoint"} | model,
        "calibration": {"tokens": 1024},
        "targets": {"cpu": TARGETS["cpu"]},
    }
    (tmp_path / "pteline.yaml").write_text(json.dumps(config))
    return Case(project := Project(tmp_path), project.request().checkpoint, logits_of(reference, TOKENS))


def error_of(case, spec, weights):
    return (our_logits(Model(graph_of(spec), FoldedWeights(spec, weights)), TOKENS) - case.expected).abs().max()


def test_the_table_has_every_family():
    assert sorted(FAMILIES) == MODEL_TYPES


@pytest.mark.parametrize("row", sampled(ROWS, "llama", "phi3", "gemma2", "qwen3_5_text"))
def test_the_float_file_matches_the_reference_past_a_chunk_and_the_window_and_in_later_conversations(row, case):
    model = case.build("cpu", "lower cpu assembly")["lower cpu assembly"] / "model.pte"
    session = open_session(model)
    for stops in ([1, PROMPT, *range(PROMPT + 1, CONTEXT - CHUNK), CONTEXT], range(1, CONTEXT + 1), [2, CHUNK + 3]):
        session.reset()
        for stop in stops:
            assert (session.feed(TOKENS[session.position : stop]) - case.expected[stop - 1]).abs().max() < 1e-3
    assert not summarize(model).methods["forward"].undelegated_products
    assert model.stat().st_size <= case.project.request().targets[0].file_bytes


@pytest.mark.parametrize("row", ROWS)
def test_the_float_decoder_matches_the_reference_and_fails_without_each_feature(row, case):
    (state,) = (reference := reference_of(case.checkpoint)).states([TOKENS])
    assert (reference.head(state) - case.expected).abs().max() < 1e-3

    spec, weights = case.checkpoint.spec, case.checkpoint.their_weights()
    assert error_of(case, spec, weights) < 1e-3
    for switch in ROWS[row].switches:
        assert error_of(case, switched_off(spec, switch), weights) > 3e-3, switch


@needs_npu()
@pytest.mark.parametrize(
    "row", sampled([row for row in FAMILIES if row != "qwen3_5_text"], "llama", "gemma2", "lfm2", "gemma4_text")
)
def test_the_emulator_matches_the_simulation_and_the_npus_graph_in_float_the_reference(row, case):
    spec = case.checkpoint.spec
    for length, context in [(CHUNK, CONTEXT), (CONTEXT, CONTEXT)]:
        session = HybridSession(float_npu_model(case.checkpoint, length, context), SmartMask)
        rows = [session.feed_all(TOKENS[:PROMPT]), *(session.feed_all([token]) for token in TOKENS[PROMPT:])]
        assert (torch.cat(rows) - case.expected).abs().max() < 1e-3

    built = case.build("npu", "lower npu assembly")
    program = summarize(model := built["lower npu assembly"] / "model.pte")
    assert static_runner_objections(program) == [] and not program.methods["kv_forward"].kernel_calls
    graphs = static_model(load_program(model))
    assert graphs.takes_window_mask == (row in ("gemma2", "gemma3_text", "gemma4_text"))
    session = HybridSession(graphs, SmartMask)
    actual = torch.cat([session.feed_all(TOKENS[:PROMPT]), *(session.feed_all([t]) for t in TOKENS[PROMPT:][:3])])
    simulated = npu_logits(built["quantize npu"], TOKENS[: PROMPT + 3])
    least = 45 - 10 * math.log10(spec.num_hidden_layers / 3)  # each layer's kernels add as much noise
    assert min(sqnr_db(simulated, actual), sqnr_db(simulated[-3:], actual[-3:])) > least
    assert sqnr_db(case.expected[: PROMPT + 3], actual) > 22
    if spec.smallest_window(CONTEXT) or row == "lfm2":
        with pytest.raises(InputError, match="Use smart_mask"):
            HybridSession(graphs, ShiftPointer)
        with pytest.raises(InputError, match=r"kv_updater: .* Use smart_mask"):
            case.build("npu", "", "targets.npu.kv_updater=shift_pointer")


@pytest.mark.parametrize(
    ("row", "target", "options"),
    [
        pytest.param("gemma2", "cpu", ["quantization=8da4w"], marks=pytest.mark.exhaustive),
        pytest.param(
            "gemma3_text", "npu", ["quantization=16a4w_block", f"prefill_ar_len={CONTEXT}"], marks=needs_npu()
        ),
        pytest.param("gemma2", "npu", ["quantization=fp16"], marks=needs_npu()),
    ],
)
def test_the_least_llama_like_families_pass_every_build_check_when_quantized(row, target, options, case):
    gates = f"validate {target} gates"
    verdict = Verdict.read(
        case.build(target, gates, *(f"targets.{target}.{option}" for option in options))[gates] / VERDICT_FILE
    )
    assert verdict.passed, verdict.message
    assert 0 < verdict.measurements.quality.kl < 0.15


@pytest.mark.parametrize("row", ["gemma3_text", "lfm2", "qwen3_5_text", "gemma4_text"])
def test_the_reports_float_answers_follow_the_window_with_prompts_of_unequal_length(row, case):
    answers = reference_of(case.checkpoint).answers([TOKENS[:30], TOKENS[:5]], [1, 1])
    assert answers == [[int(case.expected[29].argmax())], [int(case.expected[4].argmax())]]


@pytest.mark.parametrize("row", ["phi3"])
def test_longrope_is_refused_past_the_context_that_has_one_set_of_angles(row, case):
    with pytest.raises(InputError, match=r"max_seq_len: past 256 positions longrope.*Use 256"):
        case.project.request("targets.cpu.max_seq_len=257")
