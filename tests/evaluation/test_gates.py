import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import sem
from torch.nn import functional

from pteline.backends.qnn.spot_check import plan_calls
from pteline.evaluation.checks import LOGIT_CEILING, MAX_LOGIT_ERROR, logits_match, no_problems, tensors_match
from pteline.evaluation.context import float32_error
from pteline.evaluation.gates import judge
from pteline.evaluation.host_bench import probe_positions
from pteline.evaluation.logits import ReferenceLogits, compare
from pteline.evaluation.measurements import Measurements
from pteline.evaluation.metrics import Scorer, Window
from pteline.evaluation.parity import KL_CEILING, Parity
from pteline.model.graphs import graph_of
from pteline.model.reader import read_checkpoint
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Gates
from tiny import edit_tensors, load_model, random_tokens, save_tiny, sqnr_db

GATES = Gates(max_kl=0.2, max_ppl_ratio=1.2)
SCORE = {"tokens": 9, "kl_standard_error": 0, "perplexity": 11, "reference_perplexity": 10, "top1": 0.9}
SCORE |= {"ppl_ratio": 1.1, "max_logit_error": 2, "max_logit": 20, "snr_db": 25}
WEIGHTS = {"head": WeightEncoding(bits=8)}
ENCODINGS = {
    "weights only": Encodings(weights=WEIGHTS),
    "dynamic": Encodings().with_weights(WEIGHTS),
    "uint16": Encodings(weights=WEIGHTS, arithmetic="uint16"),
    "uint8": Encodings(weights=WEIGHTS, arithmetic="uint8"),
    "float16": Encodings(arithmetic="float16"),
}
BROKEN = no_problems("any", ["it broke"], "fine")


def measurements(**changes):
    """Good figures, with changes such as host__kl=0.3."""

    def score(kl, error):
        return SCORE | {"kl": kl, "max_logit_error": error}

    content = {
        "float_graph": score(0, 1e-5),
        "simulation": score(0.1, 2),
        "host": score(0.1, 2),
        "build_checks": [],
        "program": {"size_bytes": 1, "methods": {}, "metadata": {}},
        "answers": [],
    }
    for key, value in changes.items():
        *path, last = key.split("__")
        section = content
        for part in path:
            section = section[part]
        section[last] = value
    return Measurements.model_validate_json(Measurements.model_validate(content).to_json())


def test_good_figures_pass_and_the_device_is_not_run():
    verdict = judge(measurements(), GATES)
    assert verdict.passed
    assert [rung.status for rung in verdict.rungs] == ["reference", "passed", "passed", "passed", "not run"]


@pytest.mark.parametrize(
    ("changes", "cause", "words"),
    [
        ({"float_graph__max_logit_error": 0.002, "simulation__kl": 9}, "checkpoint", "our float graph"),
        ({"simulation__kl": 0.3, "host__kl": 0.3}, "quantize", "the quantized simulation: KL"),
        ({"simulation__kl": math.nan}, "quantize", "is nan"),
        ({"simulation__ppl_ratio": math.inf}, "quantize", "max_ppl_ratio"),
        ({"host__kl": 0.21}, "quantize", "the .pte on the host: KL to the float model"),
        ({"host__kl": 3, "build_checks": [BROKEN]}, "lower", "on the host: it broke"),
        ({"context_excess": {"kl": 0.31, "tokens": 9, "last_position": 9}}, "quantize", "end of the context adds"),
        ({"host": None, "excess": {"kl": 0.11, "tokens": 9, "last_position": 9}}, "quantize", "the emulator adds"),
        ({"host": None, "build_checks": [BROKEN]}, "lower", "on the emulator: it broke"),
    ],
)
def test_the_first_rung_to_fail_names_the_cause(changes, cause, words):
    verdict = judge(measurements(**changes), GATES)
    assert (verdict.passed, verdict.cause) == (False, cause)
    assert words in verdict.message


def parity_of(kind, rounding_kl, fault_kl, float32_error=0.0):
    """File and simulation round independently. Noise of variance v moves many logits by KL v / 2."""
    exact, *noises = torch.randn(4, 64, 512, generator=torch.Generator().manual_seed(0))
    simulated, rounded = (exact + (2 * rounding_kl) ** 0.5 * noise for noise in noises[:2])
    actual = rounded + (2 * fault_kl) ** 0.5 * noises[2]
    return Parity(ENCODINGS[kind], rounding_kl, float32_error).check("", "", simulated, actual, 9, lambda: exact)


@given(st.sampled_from(list(ENCODINGS)), st.floats(0, 10), st.floats(0, 1e6))
def test_no_model_moves_a_limit_past_its_ceiling(kind, rounding_kl, float32_error):
    check = parity_of(kind, rounding_kl, 0, float32_error)
    assert check.unit == "kl" and check.limit <= KL_CEILING < 0.05
    assert logits_match("", "", measurements().host, "", float32_error).limit <= LOGIT_CEILING
    assert not tensors_match("", "", 9, -rounding_kl).passed


@pytest.mark.parametrize(
    ("kind", "rounding_kl"),
    [("weights only", 0), ("dynamic", 1e-4), ("dynamic", 0.008), ("dynamic", 0.1), ("uint16", 0.01), ("uint8", 0.03)],
)
def test_rounding_passes_and_a_fault_of_kl_005_on_top_of_it_does_not(kind, rounding_kl):
    assert [parity_of(kind, rounding_kl, fault).passed for fault in (0, 0.05, math.nan)] == [True, False, False]


def test_rounding_too_coarse_to_prove_anything_is_the_recipes_fault():
    check = parity_of("uint8", 1.0, 0)
    assert (check.passed, check.cause) == (False, "quantize")


def test_scores_agree_with_torchs_own_losses():
    reference, logits = torch.randn(2, 30, 50, generator=torch.Generator().manual_seed(0))
    logits, targets, scorer = reference + logits / 2, list(range(30)), Scorer()
    scorer.add(reference[:7], logits[:7], targets[:7])
    scorer.add(reference[7:], logits[7:], targets[7:])
    score = scorer.score()
    kl = functional.kl_div(logits.log_softmax(-1), reference.softmax(-1), reduction="batchmean")
    assert score.kl == pytest.approx(kl.item(), rel=1e-4)
    loss = functional.cross_entropy(logits, torch.tensor(targets))
    assert score.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert score.ppl_ratio == pytest.approx(score.perplexity / score.reference_perplexity)
    losses = functional.cross_entropy(logits, torch.tensor(targets), reduction="none")
    assert score.perplexity_standard_error == pytest.approx(score.perplexity * sem(losses), rel=1e-4)
    assert score.top1_standard_error == pytest.approx(sem(logits.argmax(-1) == reference.argmax(-1)))
    assert score.kl_median < score.kl_99th_percentile
    assert score.snr_db == pytest.approx(sqnr_db(reference, logits), rel=1e-4)
    assert score.top1 == pytest.approx((logits.argmax(-1) == reference.argmax(-1)).float().mean().item())


def test_a_window_of_512_scores_positions_256_to_510():
    window = Window.second_half(list(range(512)))
    assert window.scored == list(range(256, 511))
    assert window.targets == list(range(257, 512))


@given(st.integers(8, 9000))
def test_the_host_reads_prefill_and_decode_up_to_the_last_position(context):
    opening, ending = probe_positions(context)
    assert all(after - before > 1 for before, after in pairwise([-1, *opening])) and opening[-1] < context
    gaps = [after - before for before, after in pairwise([-1, *ending])]
    assert min(gaps[::2]) > 1 and set(gaps[1::2]) == {1} and ending[-1] == context - 1
    assert context < 512 or min(len(opening), len(ending) // 2) >= 48


@given(st.integers(8, 9000), st.sampled_from([1e5, 1e8, 8e9]), st.data())
def test_the_emulator_runs_both_methods_at_both_ends_for_a_model_of_any_size(context, parameters, data):
    chunk = data.draw(st.none() | st.integers(1, context))
    calls = plan_calls(context, chunk, parameters, 2)
    decoded, prefilled = ({p for c in calls if c.is_prefill == kind for p in c.positions} for kind in (False, True))
    assert max(decoded) == context - 1 and min(decoded) <= 2 and (len(decoded) >= 12 or context < 32)
    for call in (call for call in calls if call.is_prefill):
        assert len(call.positions) == chunk and max(s.start for s in call.stretches) <= context - chunk
    if chunk:
        assert min(prefilled) == 0 and max(prefilled) >= max(context - chunk, context // 2) and decoded & prefilled


def test_a_file_above_its_size_limit_is_rejected():
    large = measurements(program__size_bytes=1001)
    assert (judge(large, GATES, max_bytes=1001).cause, judge(large, GATES, max_bytes=1000).cause) == (None, "size")


@pytest.mark.parametrize("model_type", ["granite", "gpt_neox"])
def test_logits_are_held_no_closer_to_transformers_than_its_float32_is_to_its_float64(model_type, tmp_path):
    save_tiny(tmp_path, model_type=model_type, **({"residual_multiplier": 0.22} if model_type == "granite" else {}))
    edit_tensors(tmp_path / "model.safetensors", lambda t: [t[k].mul_(1e4) for k in t if "head" in k or "_out." in k])
    checkpoint, window = read_checkpoint(tmp_path), Window(tokens := random_tokens(40), 0)
    expected, graph = ReferenceLogits(checkpoint), graph_of(checkpoint.spec)
    exact = load_model(tmp_path).double()(torch.tensor([tokens])).logits[0, :-1].detach()
    near, far = (compare(expected, lambda w, by=by: expected(w) + by, [window]) for by in (0.0, 0.5))
    measured = float32_error(checkpoint, graph, window, expected(window), far)
    assert float32_error(checkpoint, graph, window, expected(window), near) == 0
    assert MAX_LOGIT_ERROR < measured == pytest.approx(float((exact - expected(window)).abs().max()), rel=0.5)
    assert not logits_match("float_parity", "transformers", far, "checkpoint", measured).passed
