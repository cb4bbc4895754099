import json
import shutil

import pytest

from bundles import publish
from pteline.errors import InputError
from pteline.store.artifacts import ArtifactStore
from pteline.store.bundle import open_bundle
from pteline.store.garbage import collect_garbage
from pteline.store.releases import ReleaseStore, find_bundle
from pteline.store.workspace import Workspace
from tiny import edit_json


def commit(store, key, scratch):
    (scratch / "files").mkdir(parents=True)
    (scratch / "files" / "a").write_text("content")
    return store.commit(key, scratch)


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


def test_a_release_in_a_folder_is_read_only_and_refused_when_damaged(tmp_path):
    folder = tmp_path / publish(ReleaseStore(tmp_path), "a").folder_name
    assert find_bundle(tmp_path).folder == folder
    assert (folder / "model.pte").stat().st_mode & 0o222 == 0
    (folder / "model.pte").unlink()
    with pytest.raises(InputError, match=r"model\.pte is missing or does not match"):
        open_bundle(folder)


def test_a_manifest_from_a_newer_release_says_so(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        open_bundle(tmp_path)


def test_gc_removes_nothing_while_a_run_is_live(tmp_path):
    workspace = Workspace(tmp_path / "w")
    with workspace.in_use():
        commit(workspace.artifacts, key := "a" * 64, tmp_path / "staged")
        assert collect_garbage(workspace, everything=True, dry_run=False).in_use
        assert workspace.artifacts.find(key)
    assert collect_garbage(workspace, everything=False, dry_run=False).removed_artifacts == 1


def test_a_users_own_folder_is_never_cleaned_as_a_workspace(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "notes").write_text("mine")
    collect_garbage(Workspace(tmp_path), everything=True, dry_run=False)
    with pytest.raises(InputError, match="not a workspace"), Workspace(tmp_path).in_use():
        pass
    assert (tmp_path / "scratch" / "notes").exists()
