from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pteline.backends.sharding import balanced_runs, plan_shards
from pteline.checkpoint.reader import read_checkpoint
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.rounding import dequantize, round_weight
from pteline.quant.statistics import input_mean_squares
from tiny import random_tokens

GROUPED = WeightEncoding(bits=4, group_size=32, scale_dtype="bfloat16")
ENCODINGS = [GROUPED, WeightEncoding(bits=4, group_size=32, scale_dtype="float16"), WeightEncoding(bits=8)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from(ENCODINGS), st.integers(0, 99), st.sampled_from([0.0, 1e-30, 1e-3, 1.0, 300.0]))
def test_codes_and_scales_are_ones_that_a_kernel_accepts(encoding, seed, magnitude):
    codes, scales = round_weight(normal(5, 64, seed=seed) * magnitude, encoding)
    assert encoding.limits[0] <= codes.min() and codes.max() <= encoding.limits[1]
    assert scales.dtype == getattr(torch, encoding.scale_dtype)
    assert scales.isfinite().all() and scales.min() >= torch.finfo(scales.dtype).tiny


def test_searched_scales_beat_torchaos_plain_rounding():
    from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine, quantize_affine

    weight = normal(3000, 64)  # more than one slice
    scales, zeros = choose_qparams_affine(weight, MappingType.SYMMETRIC, (1, 32), torch.int8, -8, 7)
    plain = dequantize(quantize_affine(weight, (1, 32), scales, zeros, torch.int8, -8, 7), scales)
    searched = dequantize(*round_weight(weight, GROUPED))
    assert (searched - weight).square().mean() < 0.85 * (plain - weight).square().mean()


def test_columns_with_large_inputs_are_rounded_more_exactly():
    weight, importance = normal(200, 64), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 1000)
    errors = [(dequantize(*round_weight(weight, GROUPED, given)) - weight)[:, [3, 40]] for given in (importance, None)]
    assert errors[0].square().mean() < 0.3 * errors[1].square().mean()


@pytest.mark.parametrize(
    ("ours", "theirs"), [("layers.1.mlp.down_proj", "model.layers.1.mlp.down_proj"), ("head", "lm_head")]
)
def test_statistics_are_those_of_transformers(ours, theirs, checkpoint):
    from transformers import AutoModelForCausalLM

    model, seen = AutoModelForCausalLM.from_pretrained(checkpoint), []
    model.get_submodule(theirs).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    windows = [random_tokens(20), random_tokens(9, seed=2)]
    for window in windows:
        model(torch.tensor([window]))
    read = read_checkpoint(checkpoint)
    measured = input_mean_squares(read.spec, read.weights(), windows, lambda *_: None)
    torch.testing.assert_close(measured[f"{ours}.input"], torch.cat(seen).square().mean(0), rtol=1e-4, atol=0)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.data())
def test_shards_cover_the_layers_with_the_smallest_largest(costs, data):
    count = data.draw(st.integers(1, len(costs)))
    runs = balanced_runs(costs, count)
    assert [layer for run in runs for layer in run] == list(range(len(costs)))
    assert len(runs) == count and all(runs)
    cuts = (pairwise([0, *cut, len(costs)]) for cut in combinations(range(1, len(costs)), count - 1))
    best = min(max(sum(costs[a:b]) for a, b in cut) for cut in cuts)
    assert max(sum(costs[run.start : run.stop]) for run in runs) == best


def test_auto_takes_as_few_shards_as_fit(checkpoint):
    spec = read_checkpoint(checkpoint).spec
    (whole,) = plan_shards(spec, Encodings(), None, budget=10**9)
    assert len(plan_shards(spec, Encodings(), None, budget=whole.weight_bytes)) == 1
    assert len(plan_shards(spec, Encodings(), None, budget=whole.weight_bytes - 1)) == 2
