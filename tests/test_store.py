import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pteline.errors import InputError
from pteline.files import folder_digests
from pteline.pipeline.fingerprint import _reached, library_versions
from pteline.store.artifacts import ArtifactStore
from pteline.store.bundle import Inputs, Manifest, Runner, identity_of, open_bundle
from pteline.store.garbage import collect_garbage
from pteline.store.releases import ReleaseStore, find_bundle
from pteline.store.workspace import Workspace
from tiny import edit_json


def commit(store, key, scratch):
    (scratch / "files").mkdir(parents=True)
    (scratch / "files" / "a").write_text("content")
    return store.commit(key, scratch)


def publish(store, model, report="report"):
    staged = store.folder / f".partial-{model}-{report}"
    staged.mkdir(parents=True)
    (staged / "model.pte").write_text(model)
    (staged / "report.html").write_text(report)
    files = folder_digests(staged)
    inputs = Inputs(
        source="", revision=None, checkpoint="", checkpoint_files={}, calibration_text="", validation_text=""
    )
    empty = {"config": {}, "tokens": {}, "versions": {}, "precision": [], "measurements": {}}
    runner = Runner(name="", release="", command="")
    Manifest(
        name="n", target="t", identity=identity_of(files), created=0, files=files, inputs=inputs, runner=runner, **empty
    ).write(staged / "manifest.json")
    return store.publish(staged, identity_of(files))


@pytest.mark.parametrize(
    "damage",
    [
        lambda home: (home / "files" / "a").write_text("contenT"),
        lambda home: (home / "files" / "a").unlink(),
        lambda home: (home / "files" / "b").write_text("extra"),
        lambda home: (home / "artifact.json").write_bytes(b"\xff{"),
        lambda home: edit_json(home / "artifact.json", key="another"),
        shutil.rmtree,
    ],
)
def test_a_damaged_artifact_is_not_found_and_can_be_replaced(damage, tmp_path):
    store = ArtifactStore(tmp_path / "store")
    stored = commit(store, "key", tmp_path / "one")
    assert store.find("key") == stored
    damage(store.root / "key")
    assert store.find("key") is None
    commit(store, "key", tmp_path / "two")
    assert store.find("key") == stored


def test_releases_are_numbered_and_the_same_content_changes_nothing(tmp_path):
    store = ReleaseStore(tmp_path)
    first, second, again = publish(store, "a"), publish(store, "b"), publish(store, "a", report="newer")
    assert (first.version, second.version, again, store.latest()) == (1, 2, first, first)
    assert (store.path_of(first) / "report.html").read_text() == "report"
    assert (store.path_of(first) / "model.pte").stat().st_mode & 0o222 == 0
    assert find_bundle(tmp_path).folder == store.path_of(first)
    assert not list(tmp_path.glob(".partial-*"))


def test_publishers_at_once_each_get_a_number(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        releases = list(pool.map(lambda model: publish(ReleaseStore(tmp_path), model), "abcdef"))
    assert sorted(release.version for release in releases) == [1, 2, 3, 4, 5, 6]


def test_a_damaged_release_is_refused_and_then_repaired(tmp_path):
    store = ReleaseStore(tmp_path)
    release = publish(store, "a")
    (store.path_of(release) / "model.pte").unlink()
    with pytest.raises(InputError, match=r"model\.pte is missing or does not match"):
        open_bundle(store.path_of(release))
    assert publish(store, "a") == release
    assert store.is_intact(release)


def test_a_manifest_from_a_newer_release_says_so(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        open_bundle(tmp_path)


def test_gc_removes_nothing_while_a_run_is_live(tmp_path):
    workspace = Workspace(tmp_path / "w")
    with workspace.in_use():
        commit(workspace.artifacts, "key", tmp_path / "staged")
        assert collect_garbage(workspace, everything=True, dry_run=False).in_use
        assert workspace.artifacts.find("key")
    assert collect_garbage(workspace, everything=False, dry_run=False).removed_artifacts == 1


def test_a_users_own_folder_is_never_cleaned_as_a_workspace(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "notes").write_text("mine")
    collect_garbage(Workspace(tmp_path), everything=True, dry_run=False)
    with pytest.raises(InputError, match="not a workspace"), Workspace(tmp_path).in_use():
        pass
    assert (tmp_path / "scratch" / "notes").exists()


def test_a_key_covers_the_code_and_libraries_of_its_own_job_only():
    quantize, lower = "pteline.quant.quantizer", "pteline.backends.xnnpack.lowering"
    assert "pteline.quant.rounding" in _reached(quantize)
    assert "pteline.backends.xnnpack.delegates" in _reached(lower) - _reached(quantize)
    assert "executorch" in library_versions(lower).keys() - library_versions(quantize).keys()
