import shutil
from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pteline.backends.sharding import balanced_runs
from pteline.files import folder_digests
from pteline.ir.model import Model
from pteline.ir.streaming import inputs_of
from pteline.model.hartley import hartley, hartley_product
from pteline.model.reader import read_checkpoint
from pteline.quant.clipping import best_limit, magnitude_counts
from pteline.quant.effort import Methods, hessian_width
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.fisher import FIRST, measure_fisher
from pteline.quant.fitting import round_writer
from pteline.quant.forms import EMBEDDING_MIX, HEAD_MIX
from pteline.quant.hessian import Hessian, WindowRows, mirrored, plus_square
from pteline.quant.kernels import round_columns
from pteline.quant.methods.gptaq import gptaq_weight
from pteline.quant.methods.gptq import gptq
from pteline.quant.methods.rtn import round_to_nearest
from pteline.quant.methods.smoothquant import SmoothedWeights, smoothing_factors
from pteline.quant.methods.yaqa import gptq_by_head
from pteline.quant.quantizer import quantize
from pteline.quant.setup import Setup
from pteline.quant.simulation import QuantizedModel, dequantize
from pteline.quant.statistics import FREQUENCIES, channel_statistics
from pteline.quant.transforms import transformed
from pteline.quant.windows import Windows
from pteline.stages.in_order import list_steps
from tiny import edit_tensors, our_logits, random_tokens, save_tiny, sqnr_db, transformers_logits

GROUPED = WeightEncoding(bits=4, group_size=32, scale_dtype="bfloat16")
ENCODINGS = [GROUPED, WeightEncoding(bits=4, group_size=32, scale_dtype="float16"), WeightEncoding(bits=8)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.sampled_from(ENCODINGS), st.integers(0, 99), st.sampled_from([0.0, 1e-30, 1e-3, 1.0, 300.0]))
def test_codes_and_scales_are_ones_that_a_kernel_accepts(encoding, seed, magnitude):
    codes, scales = round_to_nearest(normal(5, 64, seed=seed) * magnitude, encoding)
    assert encoding.limits[0] <= codes.min() and codes.max() <= encoding.limits[1]
    assert scales.dtype == getattr(torch, encoding.scale_dtype)
    assert scales.isfinite().all() and scales.min() >= torch.finfo(scales.dtype).tiny


def test_searched_scales_beat_torchaos_plain_rounding():
    from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine, quantize_affine

    weight = normal(3000, 64)  # more than one slice
    scales, zeros = choose_qparams_affine(weight, MappingType.SYMMETRIC, (1, 32), torch.int8, -8, 7)
    plain = dequantize(quantize_affine(weight, (1, 32), scales, zeros, torch.int8, -8, 7), scales)
    searched = dequantize(*round_to_nearest(weight, GROUPED))
    assert (searched - weight).square().mean() < 0.85 * (plain - weight).square().mean()


def test_columns_with_large_inputs_are_rounded_more_exactly():
    weight, importance = normal(200, 64), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 1000)
    errors = [
        (dequantize(*round_to_nearest(weight, GROUPED, given)) - weight)[:, [3, 40]] for given in (importance, None)
    ]
    assert errors[0].square().mean() < 0.3 * errors[1].square().mean()


def test_statistics_are_those_of_transformers(checkpoint):
    from transformers import AutoModelForCausalLM

    model, seen = AutoModelForCausalLM.from_pretrained(checkpoint), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    windows = [random_tokens(20), random_tokens(9, seed=2)]
    for window in windows:
        model(torch.tensor([window]))
    read = read_checkpoint(checkpoint)
    measured = channel_statistics(read.model(), inputs_of(windows))
    torch.testing.assert_close(
        measured["layers.1.mlp.down_proj.mean_squares"], torch.cat(seen).square().mean(0), rtol=1e-4, atol=0
    )
    assert measured["layers.1.mlp.down_proj.shares"].sum() == pytest.approx(1)
    chances = torch.cat([transformers_logits(checkpoint, window) for window in windows]).softmax(-1)
    variances = (chances * (1 - chances)).mean(0)
    torch.testing.assert_close(measured[FREQUENCIES], 0.8 * variances + 0.2 * variances.mean(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("settings", "pieces"),
    [
        (["quantization=none"], []),
        (["effort=draft"], ["statistics"]),
        (["effort=draft", "max_size_mb=0.2"], ["statistics", "fisher"]),
        (["effort=fast"], ["statistics", "fisher"]),
    ],
)
def test_calibrate_measures_only_what_a_target_needs_and_another_target_changes_no_key(settings, pieces, project):
    def steps(*more):
        request = project.request(*(f"targets.cpu.{each}" for each in settings), *more)
        return {result.step.label: result.step for result in list_steps(request)}

    alone, beside = steps(), steps("targets.other={backend: xnnpack}")
    assert [step.piece for step in alone.values() if step.stage == "calibrate"] == [*pieces, "reference"]
    assert [result.step.piece for result in beside["quantize cpu"].inputs] == pieces


def test_a_draft_is_closer_to_transformers_than_plain_rounding(project):
    built, tokens = (
        project.build_here("quantize cpu", "targets.cpu.effort=draft", "calibration.tokens="),
        random_tokens(400),
    )
    request, expected = project.request(), transformers_logits(project.folder / "checkpoint", tokens)
    (plain := project.folder / "plain").mkdir()
    methods = Methods(gptq=False, gptaq=False, fisher=False)
    quantize(plain, request.checkpoint, request.targets[0].encodings, methods, built["calibrate statistics"])
    draft, rounded = (
        sqnr_db(expected, our_logits(QuantizedModel(each), tokens)) for each in (built["quantize cpu"], plain)
    )
    assert draft > rounded


def test_a_hessian_that_rounding_has_left_indefinite_is_damped_until_it_factors():
    x = normal(1, 64).bfloat16()
    hessian = Hessian((x.T @ x).float(), 0.0)
    assert torch.linalg.eigvalsh(hessian.matrix).min() < -1e-3
    factor = hessian.cholesky()
    torch.testing.assert_close(factor @ factor.T, hessian.matrix, atol=0.02 * float(hessian.matrix.max()), rtol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("columns", "rows", "tries"), [(1, 1, 1), (30, 129, 3), (32, 5000, 24)])
def test_the_compiled_loop_rounds_as_the_plain_one_does(columns, rows, tries, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    values, scales = normal(columns, rows), 0.1 + normal(1, tries, rows, seed=1).abs()
    shares, cost = 0.2 * normal(columns, columns, seed=2), 1 + normal(columns, seed=3).abs()
    errors, codes = values[:, None].repeat(1, tries, 1).double(), []
    for index in range(columns):
        codes.append((errors[index] / scales[0]).round().clamp(-8, 7))
        errors[index] -= codes[-1] * scales[0]
        errors[index + 1 :] -= shares[index + 1 :, index, None, None] * errors[index]
    best = (cost[:, None, None] * errors**2).sum(0).argmin(0)
    found, chosen = round_columns(values, scales, shares, cost, (-8, 7))
    agrees = (found == torch.stack(codes).take_along_dim(best[None, None], 1)[:, 0]).all(0) & (chosen == best)
    assert agrees.float().mean() > 0.995  # float32 breaks a few ties the other way


@pytest.mark.parametrize("size", [1, 7, 64, 576])
def test_the_fast_hartley_transform_is_the_product_with_its_matrix(size):
    rows, factors = normal(300, size).bfloat16(), normal(size, seed=1)
    expected = (rows.double() * factors) @ hartley(size)
    torch.testing.assert_close(hartley_product(rows, factors), expected.float(), atol=1e-5, rtol=0)


def correlated_hessian(width=96):
    x = normal(500, width, seed=3) @ (normal(width, width, seed=4) * torch.logspace(0, -2, width)[:, None])
    return x.T @ x / len(x)


@pytest.mark.parametrize("encoding", [*ENCODINGS, WeightEncoding(bits=4, group_size=32, scale_dtype="multiple")])
def test_gptq_lowers_the_output_error_on_the_backends_grid(encoding):
    weight, hessian = normal(40, 320), correlated_hessian(320)  # more than one panel

    def output_error(codes, scales):
        difference = dequantize(codes, scales) - weight
        return ((difference @ hessian) * difference).sum()

    plain, (codes, scales) = round_to_nearest(weight, encoding), gptq(weight, encoding, Hessian.over(hessian, 10**5))
    assert output_error(codes, scales) < 0.5 * output_error(*plain)
    assert encoding.limits[0] <= codes.min() and codes.max() <= encoding.limits[1]
    assert scales.dtype == plain[1].dtype and scales.min() > 0
    if encoding.scale_dtype == "multiple":
        multiples = 16 * scales / scales.amax(1, keepdim=True)
        assert torch.allclose(multiples, multiples.round(), atol=1e-4)


def test_each_span_of_a_wide_linear_makes_up_for_the_spans_before_it(monkeypatch):
    # The columns repeat, so a later span can undo nearly all of an earlier one's error.
    weight, x = normal(32, 160), normal(4000, 32, seed=1).repeat(1, 5) + 0.01 * normal(4000, 160, seed=2)
    monkeypatch.setattr("pteline.quant.fitting.hessian_width", lambda *_: 64)

    def error(**methods):
        setup = Setup(Encodings(weights={"down": GROUPED}), Methods(**methods))
        examples = [WindowRows(rows, rows @ weight.T, torch.ones(500, 1)) for rows in x.split(500)]
        rounded, last = round_writer("down", weight, examples, setup)
        assert len(last.mean_x) == 32
        return (x @ (dequantize(*rounded) - weight).T).square().mean()

    assert error() < 0.6 * error(gptaq=False)


@pytest.mark.parametrize(
    ("shape", "scheme", "tokens", "width"),
    [
        ((576, 1536), GROUPED, 64, 1536),
        ((2048, 8192), GROUPED, 4096, 4096),
        ((2048, 8192), GROUPED, 16384, 8192),
        ((4096, 14336), GROUPED, 2048, 3584),
        ((1536, 8960), GROUPED, 4096, 3008),
        ((2048, 8192), WeightEncoding(bits=8), 4096, 8192),
        ((2048, 8192), WeightEncoding(bits=4, group_size=32, scale_dtype="multiple"), 4096, 8192),
    ],
)
def test_only_a_wide_linear_with_few_tokens_and_a_scale_for_each_group_goes_in_spans(shape, scheme, tokens, width):
    assert hessian_width("down", shape, Encodings(weights={"down": scheme}), tokens) == width


def test_rounding_takes_the_starts_of_many_windows_unless_that_would_leave_too_little_text():
    text = Windows(windows=[[number] * 512 for number in range(64)], scored={0: []})
    assert [len(window) for window in text.short(8192)][:2] == [512, 256]  # a conversation stays whole
    assert len(text.short(2048)) > 3 * len(text.spread(2048)) - 1
    assert text.short(20_000) == text.spread(20_000)


def test_rows_of_a_head_make_up_for_each_other_where_its_outputs_are_correlated():
    weight, hessian = normal(64, 96), Hessian.over(correlated_hessian(), 10**5)
    outputs = torch.stack([correlated_hessian(32), correlated_hessian(32).flip(0, 1)])

    def error(rounded):
        difference = dequantize(*rounded) - weight
        return (torch.block_diag(*outputs) @ difference @ hessian.matrix * difference).sum()

    together = gptq_by_head(weight, GROUPED, hessian, outputs)
    assert error(together) < 0.6 * error(gptq(weight, GROUPED, hessian))


def test_a_first_tokens_worth_follows_transformers_gradients(checkpoint):
    from transformers import AutoModelForCausalLM

    model, tokens, outputs = AutoModelForCausalLM.from_pretrained(checkpoint), random_tokens(24), []
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *given: outputs.append(given[2]))
    logits, power = model(torch.tensor([tokens])).logits[0], 0
    for _ in range(300):
        drawn = torch.multinomial(logits.softmax(-1), 1)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, drawn)
        power += torch.autograd.grad(loss, outputs[0], retain_graph=True)[0][0].square().sum(1)
    read = read_checkpoint(checkpoint)
    measured = measure_fisher(read.model(), inputs_of([tokens] * 300), 0, lambda *_: None)
    assert float(measured[f"layers.1.attn.v_proj{FIRST}"]) == pytest.approx(float(power[0] / power[1:].mean()), rel=0.2)


@pytest.mark.parametrize("is_tied", [False, True])
def test_factoring_the_table_leaves_the_function_as_it_is_and_whitens_it(is_tied, tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=is_tied)

    def skew(tensors):
        table = tensors["model.embed_tokens.weight" if is_tied else "lm_head.weight"]
        table += 0.3 * normal(512, 1) * normal(1, 64, seed=1) + 0.3

    edit_tensors(tmp_path / "model.safetensors", skew)
    read, tokens = read_checkpoint(tmp_path), random_tokens(20)
    schemes = dict.fromkeys([HEAD_MIX, *[EMBEDDING_MIX] * is_tied], WeightEncoding(bits=8))
    encodings = Encodings(weights=schemes, shared_table=is_tied, rotated=True)
    model = transformed(read.model(), Setup(encodings, Methods(smooth=False), fisher={FREQUENCIES: torch.ones(512)}))
    logits = our_logits(model, tokens)
    assert (logits - transformers_logits(tmp_path, tokens)).abs().max() < 1e-3
    spreads = torch.linalg.svdvals(model.weight("head"))
    assert spreads.max() < 1.01 * spreads.min()


def test_a_linear_whose_inputs_are_all_zero_is_rounded_to_nearest():
    weight, nothing = normal(4, 64), Hessian.over(torch.zeros(64, 64), 9)
    codes, scales = gptq(gptaq_weight(weight, nothing, torch.zeros(4, 64)), GROUPED, nothing)
    assert (dequantize(codes, scales) - weight).abs().max() < 0.5


def test_smoothing_leaves_the_function_as_it_is(tmp_path):
    read, tokens = read_checkpoint(save_tiny(tmp_path, mlp_bias=True)), random_tokens(20)
    factors = {f"layers.{index}.mlp.down_proj": smoothing_factors(normal(96, seed=index).exp()) for index in range(2)}
    plain = read.model()
    model = Model(plain.graph, SmoothedWeights(plain.graph, plain.weights, factors))
    assert not torch.allclose(model.weight("layers.0.mlp.up_proj"), plain.weight("layers.0.mlp.up_proj"))
    logits = our_logits(model, tokens)
    assert (logits - transformers_logits(tmp_path, tokens)).abs().max() < 1e-4


def test_each_method_brings_unseen_text_closer_to_transformers_and_repeats_exactly(project):
    request, tokens = project.request("calibration.tokens=8192"), random_tokens(400)
    expected = transformers_logits(request.checkpoint.folder, tokens)
    built = project.build_here("calibrate fisher", "calibration.tokens=8192")
    measured = built["calibrate statistics"], built["calibrate fisher"]

    def logits_with(name, **methods):
        (out := project.folder / name).mkdir()
        quantize(out, request.checkpoint, request.targets[0].encodings, Methods(**methods), *measured)
        return our_logits(QuantizedModel(out), tokens)

    plain, fed = logits_with("plain", gptq=False, gptaq=False), logits_with("fed", gptaq=False)
    assert sqnr_db(expected, plain) < sqnr_db(expected, fed) < sqnr_db(expected, everything := logits_with("all"))
    assert torch.equal(everything, logits_with("again"))


def test_products_in_bfloat16_round_as_well_as_those_in_float32(project, monkeypatch):
    request, tokens = project.request("calibration.tokens=8192"), random_tokens(400)
    expected, (target,) = transformers_logits(request.checkpoint.folder, tokens), request.targets
    built, sqnr = project.build_here("calibrate fisher", "calibration.tokens=8192"), {}
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("pteline.quant.quantizer.fast_dtype", lambda device, dtype=dtype: dtype)
        (out := project.folder / str(dtype)).mkdir()
        quantize(
            out,
            request.checkpoint,
            target.encodings,
            Methods(),
            built["calibrate statistics"],
            built["calibrate fisher"],
        )
        sqnr[dtype] = sqnr_db(expected, our_logits(QuantizedModel(out), tokens))
    assert 0 < abs(sqnr[torch.bfloat16] - sqnr[torch.float32]) < 0.5


@pytest.mark.parametrize(("stop_after", "is_damaged"), [(1, False), (3, False), (3, True)])
def test_quantize_goes_on_after_its_last_finished_block_to_the_same_bytes(stop_after, is_damaged, project, monkeypatch):
    request, built = project.request(), project.build_here("quantize cpu")
    (target,), unfinished, finished = request.targets, project.folder / "unfinished", []

    def run(name, stop=None):
        def progress(done, total):
            finished.append(done)
            if done == stop:
                raise KeyboardInterrupt

        monkeypatch.setattr("pteline.quant.quantizer.report_progress", progress)
        (out := project.folder / name).mkdir()
        inputs = (target.encodings, request.methods(target), built["calibrate statistics"], built["calibrate fisher"])
        quantize(out, request.checkpoint, *inputs, target.choices, unfinished=unfinished)
        return folder_digests(out)

    with pytest.raises(KeyboardInterrupt):
        run("stopped", stop_after)
    shutil.rmtree(project.folder / "stopped")
    if is_damaged:
        (unfinished / "layers.0.safetensors").write_bytes(b"")
    assert run("resumed") == folder_digests(built["quantize cpu"])
    assert finished[stop_after] == (1 if is_damaged else stop_after + 1)


def test_a_seed_repeats_every_byte_and_another_one_changes_them(project):
    def weights(seed):
        shutil.rmtree(project.workspace, ignore_errors=True)
        for scratch in project.folder.glob("scratch-*"):
            shutil.rmtree(scratch)
        return folder_digests(project.build_here("quantize cpu", f"calibration.seed={seed}")["quantize cpu"])

    assert weights(7) == weights(7) != weights(8)


def test_a_range_is_clipped_only_where_that_lowers_the_error():
    x = normal(1_000_000).pow(3)

    def error_at(limit):
        step = limit / 127
        return ((x / step).round().clamp(-127, 127) * step - x).square().mean()

    limit = best_limit(magnitude_counts(x), 8)
    assert error_at(limit) < min(error_at(x.abs().max()), error_at(limit / 2))
    assert best_limit(magnitude_counts(torch.tensor([0.0, 1.0, -3000.0])), 8) >= 3000


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.data())
def test_shards_cover_the_layers_with_the_smallest_largest(costs, data):
    count = data.draw(st.integers(1, len(costs)))
    runs = balanced_runs(costs, count)
    assert [layer for run in runs for layer in run] == list(range(len(costs)))
    assert len(runs) == count and all(runs)
    cuts = (pairwise([0, *cut, len(costs)]) for cut in combinations(range(1, len(costs)), count - 1))
    best = min(max(sum(costs[a:b]) for a, b in cut) for cut in cuts)
    assert max(sum(costs[run.start : run.stop]) for run in runs) == best


@pytest.mark.parametrize("width", [5, 512, 1100])
def test_half_a_symmetric_sum_mirrors_to_the_whole(width):
    x, total = normal(2, 9, width), None
    for rows in x:
        total = plus_square(total, rows)
    torch.testing.assert_close(mirrored(total), torch.einsum("bti,btj->ij", x, x))
