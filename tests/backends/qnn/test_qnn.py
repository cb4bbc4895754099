"""Qualcomm's real compiler and emulator, called directly."""

import shutil
from pathlib import Path

import pytest
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

from project import NPU_CONFIG, Project, needs_npu
from pteline.backends import BACKENDS
from pteline.backends.qnn.assembly import assemble
from pteline.backends.qnn.audit import audit_encodings
from pteline.backends.qnn.compiler import compile_options
from pteline.backends.qnn.lowering import CONTENTS_FILE, CompiledShard, record_graph, write_shard
from pteline.backends.qnn.simulation import no_rounding
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.contracts import static_runner_objections
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kv_updaters import UPDATERS, SmartMask
from pteline.runtime.program import read_flatbuffer, summarize
from pteline.runtime.session import load_program, static_model
from tiny import edit_tensors, kl, npu_logits, random_tokens, save_tiny, sqnr_db, transformers_logits

pytestmark = needs_npu()

N, TOKENS = 16, random_tokens(96)
UNSHARED = "targets.npu.weight_sharing=false"
MODEL, QUANTIZED = "lower npu assembly", "quantize npu"


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    """Four layers with biases. One inner channel of one MLP is an outlier, as in real models."""
    folder = tmp_path_factory.mktemp("npu")
    save_tiny(folder / "checkpoint", num_hidden_layers=4, attention_bias=True, mlp_bias=True, num_key_value_heads=2)

    def add_outlier(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][7] *= 400
        tensors["model.layers.1.mlp.down_proj.weight"][:, 7] /= 100

    edit_tensors(folder / "checkpoint" / "model.safetensors", add_outlier)
    (folder / "pteline.yaml").write_text(NPU_CONFIG)
    return Project(folder, "npu")


def graphs_of(npu, *overrides):
    return static_model(load_program(npu.build_here(MODEL, UNSHARED, *overrides)[MODEL] / "model.pte"))


def emulated(npu, *overrides):
    return HybridSession(graphs_of(npu, *overrides), SmartMask).feed_all(TOKENS[:40])


def assembled(npu, built, lowered, out):
    checkpoint = npu.request().checkpoint
    out.mkdir()
    assemble(out, checkpoint.spec, checkpoint.tokens, built[QUANTIZED], lowered, "SM8650", 96, False)
    return out / "model.pte"


# The most KL from transformers, and from the simulation. Random weights take 4 bits badly; uniform logits are at 0.7.
LIMITS = {
    "16a8w": (0.01, 1e-4),
    "16a8w_kv8": (0.01, 1e-3),
    "16a4w": (0.4, 1e-3),
    "16a4w_block": (0.3, 1e-3),
    "8a8w": (0.1, 0.1),
    "fp16": (1e-4, 1e-4),
}


@pytest.mark.parametrize("recipe", BACKENDS["qnn"].recipes)
def test_every_recipe_runs_on_the_emulator_as_simulated(recipe, npu):
    chosen, (from_float, from_simulation) = f"targets.npu.quantization={recipe}", LIMITS[recipe]
    built = npu.build_here("validate npu gates", UNSHARED, chosen, f"validation={{max_kl: {from_float}}}")
    verdict = Verdict.read(built["validate npu gates"] / VERDICT_FILE)
    assert verdict.passed, verdict.message
    outliers = QuantizedModel(built[QUANTIZED]).encodings.outliers
    assert recipe == "fp16" or (list(outliers), outliers["layers.1.mlp"][0]) == (["layers.1.mlp"], 7)
    actual = emulated(npu, chosen)
    assert kl(npu_logits(built[QUANTIZED], TOKENS[:40]), actual) < from_simulation
    assert kl(transformers_logits(npu.folder / "checkpoint", TOKENS[:40]), actual) < from_float


def test_the_simulation_loses_as_much_attention_over_a_long_context_as_the_emulators_softmax(tmp_path):
    save_tiny(tmp_path / "checkpoint", max_position_embeddings=4096)
    (tmp_path / "pteline.yaml").write_text(NPU_CONFIG)
    built = Project(tmp_path, "npu").build_here("validate npu gates", UNSHARED, "targets.npu.max_seq_len=4096")
    checks = Verdict.read(built["validate npu gates"] / VERDICT_FILE).measurements.build_checks
    assert next(check for check in checks if check.name == "chunked_prefill").value < 3e-5


def test_an_8_bit_cache_keeps_small_heads_beside_large_ones(tmp_path):
    def like_a_trained_model(tensors):
        for layer in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
            for reader, width, writer, axis in (("k_proj", 16, "q_proj", 0), ("v_proj", 16, "o_proj", 1)):
                tensors[f"{layer}.{reader}.weight"][:width] /= 20
                tensors[f"{layer}.{writer}.weight"].narrow(axis, 0, 2 * width).mul_(20)

    save_tiny(tmp_path / "checkpoint", adds_bos=True)
    edit_tensors(tmp_path / "checkpoint" / "model.safetensors", like_a_trained_model)
    (tmp_path / "pteline.yaml").write_text(NPU_CONFIG)
    project, tokens = Project(tmp_path, "npu"), [0, *TOKENS[:20]]
    quantized = project.build_here(QUANTIZED, "targets.npu.quantization=16a8w_kv8")[QUANTIZED]
    exact, rounded = (npu_logits(quantized, tokens, rounding) for rounding in (no_rounding, None))
    assert sqnr_db(exact, rounded) > 28


def test_a_size_limit_mixes_precisions_and_is_kept(npu):
    recipe = "targets.npu.quantization=16a4w_block"
    limit = f"targets.npu.max_size_mb={npu.request(UNSHARED, recipe).targets[0].file_bytes / 1e6 + 0.06}"
    built = npu.build_here("validate npu gates", UNSHARED, recipe, limit, "validation.max_kl=0.3")
    verdict = Verdict.read(built["validate npu gates"] / VERDICT_FILE)
    assert verdict.passed and "max_size_mb" in verdict.to_json(), verdict.message
    schemes = Encodings.read(built[QUANTIZED] / ENCODINGS_FILE).weights
    assert {scheme.bits for name, scheme in schemes.items() if name.startswith("layers.")} == {4, 8}


def test_hybrid_and_kv_agree_on_the_emulator_with_either_updater(npu):
    graphs = graphs_of(npu)
    expected = HybridSession(graphs, SmartMask, "kv").feed_all(TOKENS[: 3 * N + 3])
    for updater in UPDATERS.values():
        for length in (1, N - 1, N, N + 1, 3 * N + 2):
            session = HybridSession(graphs, updater)
            assert sqnr_db(expected[:length], session.feed_all(TOKENS[:length])) >= 30
            assert sqnr_db(expected[length], session.feed([TOKENS[length]])) >= 30
    assert sqnr_db(expected[:20], HybridSession(graphs, UPDATERS["shift_pointer"], "kv").feed_all(TOKENS[:20])) >= 30


@pytest.mark.parametrize(
    "change", ["num_sharding=1", "num_sharding=4", "model_mode=kv", "prefill_ar_len=96", "soc=SM8850"]
)
def test_another_cut_of_the_same_weights_gives_the_same_logits(change, npu):
    assert sqnr_db(emulated(npu), emulated(npu, f"targets.npu.{change}")) >= 30
    program = summarize(npu.build_here(MODEL, UNSHARED, f"targets.npu.{change}")[MODEL] / "model.pte")
    shards = int(change[-1]) if "sharding" in change else 2
    assert static_runner_objections(program) == []
    assert all(m.delegate_calls == {"QnnBackend": shards} and not m.kernel_calls for m in program.methods.values())
    inputs = {name: len(method.inputs) for name, method in program.methods.items()}
    prefill = {"model_mode=kv": {}, "prefill_ar_len=96": {"prefill_forward": 2}}.get(change, {"prefill_forward": 11})
    assert inputs == {"kv_forward": 11, **prefill}


@pytest.mark.parametrize("recipe", ["16a8w_kv8", "16a4w_block"])
def test_an_older_soc_compiles_and_runs_what_its_entry_allows(recipe, npu):
    chosen = f"targets.npu.quantization={recipe}"
    older = "SM8350" if recipe == "16a8w_kv8" else "SM8450"
    assert sqnr_db(emulated(npu, chosen), emulated(npu, chosen, f"targets.npu.soc={older}")) >= 25


@pytest.mark.real
def test_a_large_vocabulary_is_looked_up_rightly_by_a_long_chunk(tmp_path):
    save_tiny(tmp_path / "checkpoint", vocab_size=49152, hidden_size=576, num_hidden_layers=1, tie_word_embeddings=True)
    (tmp_path / "pteline.yaml").write_text(NPU_CONFIG)
    project, tokens = Project(tmp_path, "npu"), random_tokens(128)
    sizes = [f"targets.npu.{size}" for size in ("max_seq_len=256", "prefill_ar_len=128", "num_sharding=1")]
    simulated = npu_logits(project.build_here(QUANTIZED, *sizes)[QUANTIZED], tokens)
    actual = HybridSession(graphs_of(project, *sizes), SmartMask).feed_all(tokens)
    assert sqnr_db(simulated, actual) > 40


def test_the_file_has_the_signatures_of_the_runners_contract(npu):
    program = summarize(npu.build_here(MODEL, "targets.npu.quantization=16a8w_kv8")[MODEL] / "model.pte")
    prefill = program.methods["prefill_forward"]
    caches = ["uint8 [1, 2, 16, 80]"] * 4 + ["uint8 [1, 2, 80, 16]"] * 4
    assert list(map(str, prefill.inputs)) == ["int32 [1, 16]", "uint16 [1, 1, 16, 96]", "int32 [1, 16]", *caches]
    assert list(map(str, prefill.outputs)) == ["uint16 [1, 16, 512]", *["uint8 [1, 2, 16, 16]"] * 8]
    assert (program.metadata["get_n_layers"], program.metadata["get_kv_io_bit_width"]) == (4, 8)
    prefill.inputs[3], prefill.inputs[-1] = prefill.inputs[-1], prefill.inputs[3]
    assert "prefill_forward has uint8 [1, 2, 80, 16] as input 3" in static_runner_objections(program)[0]


@pytest.mark.parametrize(
    ("tensor", "named"), [("layers.3.attn.k_cache", "the K cache of layer 3"), ("residual.2", "the edge after shard 1")]
)
def test_one_changed_prefill_scale_fails_the_audit_with_both_values(tensor, named, npu, tmp_path):
    built = npu.build_here(MODEL, UNSHARED)
    assert audit_encodings(built[MODEL] / "model.pte").mismatches == []
    parts = QuantizedModel(built[QUANTIZED])
    graphs, right = {"kv_forward": record_graph(parts, range(2, 4), 1, 96)}, parts.encodings.ranges[tensor]
    wrong = parts.encodings.ranges[tensor] = right.model_copy(update={"scale": right.scale * 2})
    graphs["prefill_forward"] = record_graph(parts, range(2, 4), N, 96)
    write_shard(tmp_path, graphs, compile_options("SM8650", False, False))
    (mismatch,) = audit_encodings(
        assembled(npu, built, [built["lower npu part-1"], tmp_path], tmp_path / "out")
    ).mismatches
    assert mismatch.startswith(named) and str(right) in mismatch and str(wrong) in mismatch
    assert "prefill_forward, shard 2" in mismatch


def test_copying_binaries_from_disk_gives_the_file_that_executorch_writes_from_memory(npu, tmp_path, monkeypatch):
    built = npu.build_here("lower npu assembly")
    lowered = [built[f"lower npu part-{number}"] for number in (1, 2)]
    copied = assembled(npu, built, lowered, tmp_path / "copied")
    monkeypatch.setattr("pteline.backends.qnn.assembly.BytesOnDisk", Path.read_bytes)
    assert assembled(npu, built, lowered, tmp_path / "plain").read_bytes() == copied.read_bytes()


def test_the_compilers_traffic_is_kept_for_each_method(npu):
    folder = npu.build_here("lower npu assembly")["lower npu assembly"]
    decode, prefill = (FileTraffic.read(folder / TRAFFIC_FILE).methods[m] for m in ("kv_forward", "prefill_forward"))
    spec = npu.request().checkpoint.spec
    assert decode.read_bytes > spec.vocab_size * spec.hidden_size  # the head, at least
    assert prefill.read_bytes > decode.read_bytes and prefill.written_bytes >= 16 * spec.vocab_size * 2  # its logits


def test_every_shard_of_every_method_gets_shared_buffers_and_the_largest_spill_fill_size(npu, tmp_path):
    built = npu.build_here(MODEL, UNSHARED)
    lowered = [shutil.copytree(built[f"lower npu part-{number}"], tmp_path / str(number)) for number in (1, 2)]
    for folder, size in zip(lowered, (8192, 4096), strict=True):  # so small a model needs none
        shard = CompiledShard.read(folder / CONTENTS_FILE)
        binary = shard.binary.model_copy(update={"spill_fill_bytes": size})
        shard.model_copy(update={"binary": binary}).write(folder / CONTENTS_FILE)
    program, _ = read_flatbuffer(assembled(npu, built, lowered, tmp_path / "out"))
    delegates = [delegate for plan in program.execution_plan for delegate in plan.delegates]
    specs = [flatbuffer_to_option(bytes(d.compile_specs[0].value)) for d in delegates]
    options = [spec.backend_options.htp_options for spec in specs]
    assert [spec.shared_buffer for spec in specs] == [True] * 4
    assert [(htp.use_multi_contexts, htp.max_sf_buf_size) for htp in options] == [(True, 8192)] * 4
    assert len({delegate.processed.index for delegate in delegates}) == 2  # both methods use one copy of each binary
