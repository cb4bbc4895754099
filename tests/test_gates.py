import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import sem
from torch.nn import functional

from pteline.checkpoint.reader import read_checkpoint
from pteline.evaluation.checks import MAX_LOGIT_ERROR, agrees_in_kl, agrees_in_snr, logits_match, no_problems
from pteline.evaluation.gates import judge
from pteline.evaluation.ladder import compare, float32_error, long_prompt, reference_logits
from pteline.evaluation.measurements import Measurements
from pteline.evaluation.metrics import Scorer, Window
from pteline.evaluation.reference import reference_states
from pteline.quant.recipe import Gates
from tiny import edit_tensors, load_model, random_tokens, save_tiny, snr_db

GATES = Gates(max_kl=0.2, max_ppl_ratio=1.2)
BROKEN = no_problems("any", ["it broke"], "fine")


def measurements(**changes):
    """Good figures, with changes such as host__kl=0.3."""

    def score(kl, error):
        plain = {"tokens": 9, "kl_standard_error": 0, "perplexity": 11, "reference_perplexity": 10, "top1": 0.9}
        return plain | {"kl": kl, "ppl_ratio": 1.1, "max_logit_error": error, "max_logit": 20, "snr_db": 25}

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
        ({"host": None, "build_checks": [BROKEN]}, "lower", "on the emulator: it broke"),
    ],
)
def test_the_first_rung_to_fail_names_the_cause(changes, cause, words):
    verdict = judge(measurements(**changes), GATES)
    assert (verdict.passed, verdict.cause) == (False, cause)
    assert words in verdict.message


def test_a_file_may_differ_from_its_simulation_only_by_what_rounding_explains():
    score = measurements().host  # KL 0.1, logits off by 2, 25 dB
    assert [agrees_in_kl("", "", score, noise).passed for noise in (0.03, 0.02, None)] == [True, False, False]
    assert [agrees_in_snr("", "", score, noise).passed for noise in (30, 32, math.inf)] == [True, False, False]
    assert agrees_in_snr("", "", score.model_copy(update={"snr_db": 30}), math.inf).passed
    assert not agrees_in_snr("", "", score.model_copy(update={"snr_db": math.nan}), 0).passed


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
    assert score.snr_db == pytest.approx(snr_db(reference, logits), rel=1e-4)
    assert score.top1 == pytest.approx((logits.argmax(-1) == reference.argmax(-1)).float().mean().item())


def test_a_window_of_512_scores_positions_256_to_510():
    window = Window.second_half(list(range(512)))
    assert window.tokens[window.scored] == list(range(256, 511))
    assert window.targets == list(range(257, 512))


@given(st.integers(8, 300), st.data())
def test_the_long_prompt_fits_the_context_and_crosses_a_chunk_whenever_it_can(context, data):
    chunk = data.draw(st.integers(1, context))
    window = long_prompt([[1, 2, 3]], chunk, context)
    assert len(window.tokens) - 1 <= context
    assert window.targets
    assert window.first + 1 > chunk or chunk == context


def test_a_file_above_its_size_limit_is_rejected():
    large = measurements(program__size_bytes=1001)
    assert (judge(large, GATES, max_bytes=1001).cause, judge(large, GATES, max_bytes=1000).cause) == (None, "size")


@pytest.mark.parametrize("model_type", ["granite", "gpt_neox"])
def test_logits_are_held_no_closer_to_transformers_than_its_float32_is_to_its_float64(model_type, tmp_path):
    save_tiny(tmp_path, model_type=model_type, **({"residual_multiplier": 0.22} if model_type == "granite" else {}))
    edit_tensors(tmp_path / "model.safetensors", lambda t: [t[k].mul_(1e4) for k in t if "head" in k or "_out." in k])
    checkpoint, window = read_checkpoint(tmp_path), Window(tokens := random_tokens(40), 0)
    with torch.no_grad():
        expected = reference_logits(checkpoint, reference_states(checkpoint, [tokens]), [window])
        exact = load_model(tmp_path).double()(torch.tensor([tokens])).logits[0, :-1]
        near, far = (compare(expected, lambda n, by=by: expected(n) + by, [window]) for by in (0.0, 0.5))
        measured = float32_error(checkpoint, [window], expected, far)
        assert float32_error(checkpoint, [window], expected, near) == 0
    assert MAX_LOGIT_ERROR < measured == pytest.approx(float((exact - expected(0)).abs().max()), rel=0.5)
    assert not logits_match("float_parity", "transformers", far, "checkpoint", measured).passed
