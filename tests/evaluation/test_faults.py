"""No wrong file passes a gate, and no right one fails: through the real compilers and runtimes."""

import shutil

import pytest
import torch

import faults
from project import Project, needs_npu, sampled
from pteline.evaluation.gates import VERDICT_FILE, Verdict, judge
from pteline.evaluation.parity import KL_CEILING
from tiny import edit_tensors, random_tokens, save_tiny, transformers_logits, write_config

CONTEXT = 1024
SIZES = {"max_seq_len": CONTEXT, "prefill_ar_len": 32}
TARGETS = {
    "openvino": {"backend": "openvino", "quantization": "8w", **SIZES},
    "xnnpack": {"backend": "xnnpack", "quantization": "8da8w", "num_sharding": 2, **SIZES},
    "qnn": {"backend": "qnn", "soc": "SM8650", "quantization": "16a8w_kv8", "num_sharding": 2, **SIZES},
}
LOWERED, GATES = "lower it assembly", "validate it gates"
# Each with a check that must be among those that fail, and one that must not.
FAULTS = {
    "uniform_logits": ("simulation_parity", "delegation"),
    "sharper_logits": ("simulation_parity", "delegation"),
    "flatter_logits": ("chunked_prefill", "delegation"),
    "last_shard": ("prefill_parity", "delegation"),
    "only_decode": ("simulation_parity", "chunked_prefill"),
    "only_prefill": ("prefill_parity", "simulation_parity"),
    "far_rope": ("chunked_prefill", "prefill_parity"),
    "far_mask": ("chunked_prefill", "prefill_parity"),
}


def save_model(folder, kind, seed=0):
    """A `massive` model's first token has an activation 2,000 times the others', as trained models' have."""
    save_tiny(folder, adds_bos=True, max_position_embeddings=CONTEXT, seed=seed)
    if kind == "massive":
        edit_tensors(folder / "model.safetensors", lambda t: t["model.embed_tokens.weight"][0, 3].fill_(300))


def verdict_of(project, *overrides):
    return Verdict.read(project.build_here(GATES, *overrides)[GATES] / VERDICT_FILE)


def checks_of(verdict):
    return {check.name: check for rung in verdict.rungs for check in rung.checks}


@pytest.fixture
def project(backend, kind, made_once, tmp_path):
    """A copy of one whose right file has been validated."""
    if backend == "qnn" and needs_npu().args[0]:
        pytest.skip(needs_npu().kwargs["reason"])

    def build(folder):
        save_model(folder / "checkpoint", kind)
        write_config(folder, it=TARGETS[backend] | ({"weight_sharing": False} if backend == "qnn" else {}))
        verdict_of(Project(folder, "it"))

    return Project(shutil.copytree(made_once(f"faults-{backend}-{kind}", build), tmp_path / "copy"), "it")


def plant(project, fault, *overrides):
    """Lower the target again with a fault. Sharpening the logits by the factor that is given to it costs KL 0.05."""
    logits = transformers_logits(project.folder / "checkpoint", [0, *random_tokens(200)])
    weights = logits.softmax(-1)
    variance = ((weights * logits**2).sum(-1) - (weights * logits).sum(-1) ** 2).mean()
    for label, folder in project.build_here(LOWERED, *overrides).items():
        if label.startswith("lower"):
            shutil.rmtree(folder.parent)
    backend = project.request().targets[0].backend.name
    with getattr(faults, fault)(backend, 1 + float(2 * 0.05 / variance) ** 0.5):
        project.build_here(LOWERED, *overrides)


@pytest.mark.parametrize(
    ("backend", "kind"),
    sampled([(b, k) for b in TARGETS for k in ("plain", "massive")], *((b, "massive") for b in TARGETS)),
)
def test_the_right_file_passes_to_the_end_of_its_context_and_each_check_has_its_figures(backend, kind, project):
    checks = checks_of(verdict := verdict_of(project))
    assert verdict.passed, verdict.message
    for name in ("simulation_parity", "prefill_parity", "chunked_prefill"):
        assert checks[name].unit == "kl" and 0 <= checks[name].value <= checks[name].limit <= KL_CEILING
    decode = "simulation_parity" if backend == "qnn" else "decode_parity"
    assert {checks[name].last_position for name in ("float_parity", "context_kl", decode)} == {CONTEXT - 1}
    assert checks["context_kl"].value == pytest.approx(verdict.measurements.on_text.kl, rel=0.5)
    assert checks["chunked_prefill"].last_position >= CONTEXT - 2
    assert checks["delegation"].value is checks["delegation"].last_position is None


@pytest.mark.parametrize(
    ("backend", "kind", "fault"),
    sampled(
        [(b, k, f) for b in TARGETS for k in ("plain", "massive") for f in FAULTS],
        *(("qnn", "massive", fault) for fault in ("uniform_logits", "flatter_logits", "only_decode", "far_mask")),
        *(("xnnpack", "massive", fault) for fault in ("sharper_logits", "far_rope")),
        ("openvino", "massive", "only_decode"),
    ),
)
def test_a_planted_fault_is_rejected_whatever_max_kl_allows(backend, kind, fault, project):
    plant(project, fault)
    checks = checks_of(verdict := verdict_of(project, "validation={max_kl: 100, max_ppl_ratio: 100}"))
    failing, passing = FAULTS[fault]
    assert (verdict.passed, verdict.cause) == (False, "lower")
    assert (checks[failing].passed, checks[passing].passed or backend == "openvino") == (False, True)
    if fault in ("sharper_logits", "flatter_logits"):
        assert checks[failing].value == pytest.approx(0.05, rel=0.3)


@pytest.mark.parametrize(("backend", "kind"), [("qnn", "massive")])
def test_keys_and_values_that_the_emulator_returns_are_checked_too(backend, kind, project):
    with faults.wrapped("pteline.runtime.hybrid:StaticModel.call", _with_keys_of_decode_reversed):
        checks = checks_of(verdict_of(project, "validation.tokens=256"))
    assert (checks["decode_cache"].passed, checks["prefill_cache"].passed) == (False, True)


def _with_keys_of_decode_reversed(original, self, is_prefill, *inputs):
    logits, (first, *others) = original(self, is_prefill, *inputs)
    return logits, [first if is_prefill else first[:, ::-1], *others]


@pytest.mark.parametrize(("backend", "kind"), [("qnn", "massive")])
def test_max_kl_holds_for_what_the_emulator_computes_and_not_only_for_the_simulation(backend, kind, project):
    for label, folder in project.build_here(LOWERED).items():
        shutil.rmtree(folder.parent) if label.startswith("lower") else None
    with faults.scaled("head", 1.05):
        project.build_here(LOWERED)
    measured = (verdict := verdict_of(project)).measurements
    assert verdict.passed, verdict.message
    strict = judge(measured, verdict.gates.model_copy(update={"max_kl": measured.simulation.kl + 0.0005}))
    assert strict.cause == "quantize" and "that the emulator adds" in strict.message


@pytest.mark.parametrize(("backend", "kind"), [("xnnpack", "massive")])
def test_a_fault_that_the_simulation_shares_is_found_against_transformers(backend, kind, project):
    shutil.rmtree(project.build_here("validate it context")["validate it context"].parent)
    with faults.angles_that_stop("pteline.ir.rope"):
        assert verdict_of(project).cause == "checkpoint"


@pytest.mark.parametrize(
    ("backend", "kind", "fault"),
    sampled([("qnn", "massive", f) for f in ("last_shard", "far_rope")], ("qnn", "massive", "last_shard")),
)
def test_a_file_with_shared_weights_must_hold_those_of_its_twin(backend, kind, fault, project):
    plant(project, fault, shared := "targets.it.weight_sharing=true")
    checks = checks_of(verdict := verdict_of(project, shared))
    assert verdict.cause == "lower" and [name for name in checks if not checks[name].passed] == ["twin_weights"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize(
    ("backend", "recipe"),
    [
        *(("openvino", recipe) for recipe in ("4w", "none")),
        *(("xnnpack", recipe) for recipe in ("8da4w", "8da8w")),
        *(pytest.param("qnn", recipe, marks=needs_npu()) for recipe in ("16a8w", "16a4w_block", "8a8w", "fp16")),
    ],
)
def test_right_files_pass_for_any_seed_and_number_of_threads(backend, recipe, seed, tmp_path):
    save_model(tmp_path / "checkpoint", "massive" if seed % 2 and recipe != "8a8w" else "plain", seed)
    write_config(tmp_path, it=TARGETS[backend] | {"quantization": recipe, "max_seq_len": 160 * seed})
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(seed)
        _unsafe_reset_threadpool(5 - seed)
        verdict = verdict_of(Project(tmp_path, "it"), f"calibration.seed={seed}")
    finally:
        torch.set_num_threads(before)
        _unsafe_reset_threadpool(before)
    assert verdict.passed, verdict.message
