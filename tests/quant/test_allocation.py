"""max_size_mb: what is chosen, what it is chosen from, and the recipe that records it."""

import re
import shutil
import sys
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from project import CONFIG, ROOT, Project
from pteline.data.samples import text_source
from pteline.errors import InputError
from pteline.evaluation.figures import gather_figures
from pteline.evaluation.metrics import Scorer
from pteline.model.graphs import graph_of
from pteline.quant.allocation import allocate
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.quant.simulation import QuantizedModel
from tiny import edit_tensors, our_logits, save_tiny, transformers_logits

QUANTIZED, LIMIT = "quantize cpu", "targets.cpu.max_size_mb=0.123"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A tied model whose second layer hardly matters."""
    folder = tmp_path_factory.mktemp("uneven")
    save_tiny(folder / "checkpoint", tie_word_embeddings=True)

    def quieten(tensors):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{name}.weight"] /= 30

    edit_tensors(folder / "checkpoint" / "model.safetensors", quieten)
    (folder / "pteline.yaml").write_text(CONFIG.replace("1024", "4096"))
    return Project(folder)


def measured_kl(project, quantized):
    checkpoint, scorer = project.request().checkpoint, Scorer()
    text = " ".join(sample for sample in text_source([], "validation").samples if isinstance(sample, str))
    tokens = checkpoint.tokenizer().encode(text)[:512]
    scorer.add(transformers_logits(checkpoint.folder, tokens), our_logits(QuantizedModel(quantized), tokens), tokens)
    return scorer.score().kl


def test_the_bytes_go_where_they_remove_kl_and_the_estimate_is_near_the_truth(uneven):
    plain, mixed = (uneven.build_here(QUANTIZED, *limit)[QUANTIZED] for limit in ([], [LIMIT]))
    eight = [name for name, scheme in Encodings.read(mixed / ENCODINGS_FILE).weights.items() if scheme.bits == 8]
    assert any(name.startswith("layers.0.mlp") for name in eight)
    assert not any(name.startswith("layers.1.mlp") for name in eight)
    assert measured_kl(uneven, mixed) < 0.7 * measured_kl(uneven, plain)
    request = uneven.request()
    for folder in (plain, mixed):
        estimate = gather_figures(request.checkpoint.spec, folder, request.targets[0].budget, None).frontier.chosen
        assert 0.5 < estimate.kl / measured_kl(uneven, folder) < 2


def test_the_file_fits_and_its_recipe_makes_the_same_weights(uneven):
    built = uneven.build_here("publish cpu", LIMIT)
    (bundle,) = uneven.releases.glob("0001-*")
    assert 110_000 < (bundle / "model.pte").stat().st_size <= 123_000
    again = uneven.build_here(QUANTIZED, f"targets.cpu.quantization={bundle / 'recipe.yaml'}")[QUANTIZED]
    assert again != built[QUANTIZED]
    for path in built[QUANTIZED].glob("*.safetensors"):
        assert path.read_bytes() == (again / path.name).read_bytes()


def test_a_limit_that_cannot_be_met_is_refused_with_one_that_can(uneven):
    with pytest.raises(InputError, match=r"targets.cpu.max_size_mb: the smallest file .* is [\d.]+ MB") as refused:
        uneven.request("targets.cpu.max_size_mb=0.01")
    offered = str(refused.value).partition(" is ")[2].split()[0]
    assert uneven.request(f"targets.cpu.max_size_mb={offered}").targets[0].file_bytes <= float(offered) * 1e6
    with pytest.raises(InputError, match="no integer weights"):
        uneven.request(LIMIT, "targets.cpu.quantization=none")


def test_no_mix_of_the_same_size_is_better_than_a_point_of_the_frontier(uneven):
    request = uneven.request()
    graph, target = graph_of(request.checkpoint.spec), request.targets[0]
    choices = dict(list(target.budget.choices.items())[3:6])

    @given(st.data(), st.integers(0, 9000))
    def check(data, room):
        losses = {
            name: {scheme: data.draw(st.integers(1, 99)) for scheme in schemes} for name, schemes in choices.items()
        }
        mixes = []
        for schemes in product(*choices.values()):
            mix = dict(zip(choices, schemes, strict=True))
            encodings = target.encodings.model_copy(update={"weights": target.encodings.weights | mix})
            mixes.append((target.budget.file_bytes(graph, encodings), sum(losses[n][g] for n, g in mix.items())))
        budget = target.budget.model_copy(update={"choices": choices, "max_bytes": min(mixes)[0] + room})
        frontier = allocate(graph, target.encodings, budget, losses)[1]
        assert frontier.chosen.size_bytes <= budget.max_bytes
        assert frontier.chosen.kl <= min(point.kl for point in frontier.points if point.size_bytes <= budget.max_bytes)
        for point in frontier.points:
            assert point.kl == min(kl for size, kl in mixes if size <= point.size_bytes)

    check()


def test_on_a_stand_in_for_a_gpu_no_tensor_is_left_behind_and_the_result_is_as_good(uneven, tmp_path):
    remote, npu = Project(tmp_path), "targets.npu={backend: qnn, soc: SM8650, quantization: 16a8w_kv8, max_seq_len: 64}"
    shutil.copytree(uneven.folder / "checkpoint", tmp_path / "checkpoint")
    shutil.copy(uneven.folder / "pteline.yaml", tmp_path)
    script = ROOT / "tests/support/stand_in_gpu.py"
    used = re.findall(r"used by (\w+)", remote.call(script, "quantize npu", LIMIT, npu, program=sys.executable).stdout)
    assert {*used} == {
        *("gather_statistics", "gather_fisher", "score_reference"),
        *("quantize", "quantize_with_ranges", "score_float_graph", "climb"),
    }
    on_gpu, on_cpu = (each.build_here(QUANTIZED, LIMIT)[QUANTIZED] for each in (remote, uneven))
    assert measured_kl(uneven, on_gpu) == pytest.approx(measured_kl(uneven, on_cpu), rel=0.3)
