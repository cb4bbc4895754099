"""A step's key holds the code and libraries that can change its result, and no others."""

import gc
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pteline.cache.fingerprint import library_versions
from pteline.cache.reachability import PACKAGE, _tree, reached_from
from pteline.stages.in_order import list_steps
from pteline.store.artifacts import ArtifactStore

QUANTIZE, LOWER = "pteline.quant.quantizer:quantize", "pteline.backends.xnnpack.lowering:lower_shard"
# These start a job and store what it made.
PLUMBING = ("process", "build", "store.artifacts", "files", "deferred")


def digests_in(folder):
    script = f"from pteline.cache.fingerprint import code_digest as d; print(d({QUANTIZE!r}), d({LOWER!r}))"
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split()


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("quant/methods/gptq.py", "_ROWS = 2048", "_ROWS = (\n    2048  # A remark.\n)", [False, False]),
        ("quant/methods/gptq.py", "Return integers", "Give the integers", [False, False]),
        ("quant/methods/gptq.py", "_ROWS = 2048", "_ROWS = 1024", [True, False]),
        ("quant/kernels.py", "weights[i] * error", "error", [True, False]),  # which numba compiles
        ("quant/effort.py", "return parameters *", "return 2 * parameters *", [False, False]),  # beside what it uses
        ("model/reader.py", "FoldedWeights(self.spec,", "FoldedWeights(None,", [True, False]),
        ("model/reader.py", "FoldedEncoder(self.spec.encoder,", "FoldedEncoder(None,", [False, False]),
        ("model/layers/gated_mlp.py", '"gated"', '"product"', [True, True]),  # which is found by its name
    ],
)
def test_only_code_that_a_job_can_run_is_in_its_key(file, old, new, changes, tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "pteline", ignore=shutil.ignore_patterns("__pycache__"))
    before, source = digests_in(tmp_path), (copy / file).read_text()
    assert old in source
    (copy / file).write_text(source.replace(old, new))
    assert [one != other for one, other in zip(before, digests_in(tmp_path), strict=True)] == changes


def test_a_text_model_depends_on_no_library_for_media(project):
    assert list(library_versions(QUANTIZE)) == ["numba", "safetensors", "torch"]
    assert "executorch" in library_versions(LOWER)
    used = {name for each in list_steps(project.request()) for f in each.step.functions for name in library_versions(f)}
    assert not used & {"pillow", "soundfile", "soxr"}
    assert "pillow" in library_versions("pteline.evaluation.media_reference:gather_media")


def unkeyed_code(project, last, monkeypatch):
    """Return the definitions that the steps up to `last` really ran, and that their keys lack."""
    from pteline.build import build

    missing, root = set(), f"{PACKAGE}/"

    def traced(function, *arguments):
        ran, job = set(), tuple(function.split(":"))
        keyed = reached_from(job) | (
            reached_from(tuple(bench.split(":"))) if (bench := arguments[0].get("bench")) else {}
        )

        def note(frame, *_):
            if frame.f_code.co_filename.startswith(root) and frame.f_code.co_flags & 1:  # no module or class body
                ran.add((frame.f_code.co_filename, frame.f_code.co_qualname))

        sys.settrace(note)
        try:
            build(function, *arguments)
        finally:
            sys.settrace(None)
        assert job[1] in {name for _, name in ran}
        for file, name in ran:
            module = ".".join(Path(file).relative_to(PACKAGE).with_suffix("").parts)
            outer, *inner = name.split(".")
            found = keyed.get((f"pteline.{module}", outer))
            method = ".".join([outer, *inner[:1]])
            is_keyed = found and (method not in found.methods or (f"pteline.{module}", method) in keyed)
            if not (is_keyed or module.startswith(PLUMBING) or inner[:1] == ["watch"] or outer[0] == "<"):
                missing.add((function, module, name))

    def untraced(*arguments, commit=ArtifactStore.commit):
        sys.settrace(None)  # the job has ended, and storing its result cannot change it
        return commit(*arguments)

    monkeypatch.setattr(ArtifactStore, "commit", untraced)
    monkeypatch.setattr("project.build", traced)
    project.build_here(last)
    return missing


def test_all_code_that_a_job_really_runs_is_in_its_key(project, monkeypatch):
    assert unkeyed_code(project, "publish cpu", monkeypatch) == set()


def test_threads_may_parse_at_once():
    def follow(depth):
        return follow(depth - 1) if depth else len(_tree.__wrapped__("pteline.cli.app").body)

    def let_another_thread_in(*_):
        time.sleep(0.0005)

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_another_thread_in)
    gc.set_threshold(200, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(follow, range(20))) == [follow(0)] * 20
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(let_another_thread_in)
