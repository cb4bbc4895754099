"""Recording releases in the DVC project that holds the config, after the work and in a few short calls."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from pteline.addresses import without_secrets
from pteline.cache.step import STAGES
from pteline.checkpoint.source import dvc_root
from pteline.config import Config
from pteline.documents import read_mapping
from pteline.errors import InputError, PtelineError
from pteline.files import folder_digests, move_into_place, partial_name, write_atomically
from pteline.store.bundle import bundle_files

KEYS_FOLDER = "keys"

_BUNDLES = "bundles"
OUTPUTS = "outputs"
_DVC = [sys.executable, "-P", "-m", "dvc", "--wait-for-lock"]


def recording_root(config: Config) -> Path | None:
    return None if config.publish.dvc is False else dvc_root(config.folder)


def check_recordable(config: Config, targets: list[str]) -> None:
    publish, root = config.publish, recording_root(config)
    asked = [key for key in ("dvc", "dvc_push", "git_commit") if getattr(publish, key)]
    if asked and not root:
        raise InputError(
            f"publish.{asked[0]}: {config.folder} is in no DVC project. Run `dvc init`, or remove the key."
        )
    for place in (_place(config, target) for target in targets if root):
        if place.is_file() or {path.name for path in place.glob("[!.]*")} - bundle_files(place):
            raise InputError(
                f"{place} holds files that pteline did not put there. Move them, or set publish.dvc: false."
            )


def record_releases(config: Config, bundles: Mapping[str, Path]) -> list[Path]:
    """Gives the files that git should have."""
    root, folder = recording_root(config), config.folder
    assert root is not None
    (root / ".dvc" / "tmp").mkdir(exist_ok=True)
    with FileLock(root / ".dvc" / "tmp" / "pteline.lock"):
        places = [_copy(bundle, _place(config, target), root) for target, bundle in bundles.items()]
        _call([*_DVC, "add", "--", *places], folder)
        tracked = [*map(_dvc_file, places), *_lock_unrun_pipeline(folder), *_link_from_outputs(config)]
        files = [path for path in (*tracked, places[0].with_name(".gitignore")) if path.exists()]
        files += [path for path in (folder / OUTPUTS / ".gitignore",) if folder / "dvc.lock" in files and path.exists()]
        if config.publish.dvc_push:
            stages = STAGES if folder / "dvc.lock" in files else ()
            _call([*_DVC, "push", "--", *map(_dvc_file, places), *stages], folder)
        if config.publish.git_commit:
            versions = ", ".join(f"{target} {bundle.name}" for target, bundle in bundles.items())
            _commit(files, f"Release {config.name}: {versions}", folder)
        if config.publish.git_push:
            _call(["git", "push"], folder)
    return files


def is_up_to_date(stage: str) -> bool:
    command = [*_DVC, "status", "--quiet", "--with-deps", "--", stage]
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode


def _place(config: Config, target: str) -> Path:
    return config.folder / _BUNDLES / config.name / target


def _dvc_file(place: Path) -> Path:
    return place.with_name(f"{place.name}.dvc")


def _copy(bundle: Path, place: Path, root: Path) -> Path:
    if folder_digests(place) != folder_digests(bundle):
        staged = root / ".dvc" / "tmp" / "pteline" / partial_name()  # where neither git nor DVC looks
        shutil.rmtree(staged.parent, ignore_errors=True)
        shutil.copytree(bundle, staged, copy_function=shutil.copyfile)
        move_into_place(staged, place)
    return place


def _lock_unrun_pipeline(folder: Path) -> list[Path]:
    """`dvc pull` and `dvc checkout` fail while a stage has never run, so those that `init` wrote get empty outputs.

    `dvc repro` still runs them all, since its first stage replaces the empty keys on which the rest depend.
    """
    outputs, stages = folder / OUTPUTS, _stages_in(folder)
    commands = [str(stages.get(stage, {}).get("cmd")) for stage in STAGES]
    copying = [stage for stage, cmd in zip(STAGES, commands, strict=True) if cmd.endswith(f"--out {OUTPUTS}")]
    is_inits = all(cmd.startswith("pteline stage") for cmd in commands) and {*STAGES[:-1]} <= {*copying}
    has_results = any(path.is_file() and path.stat().st_size > 3 for path in outputs.rglob("*.json"))
    if not is_inits or has_results or (folder / "dvc.lock").exists():
        return []
    keys = [f"{KEYS_FOLDER}/{stage}.json" for stage in STAGES] if "plan" in stages else ["fingerprint.json"]
    for name in (*copying, "calibrate/statistics", "plots/error", "plots/bytes", "plots/size"):
        (outputs / name).mkdir(parents=True, exist_ok=True)
    for name in (*keys, "metrics.json"):
        write_atomically(outputs / name, "{}\n")
    _call([*_DVC, "commit", "--force", *STAGES], folder)
    return [folder / "dvc.lock", outputs / "metrics.json"]


def _link_from_outputs(config: Config) -> list[Path]:
    """Scripts look for the bundles in outputs/publish, where a publish stage with --out copies them."""
    stage, link = _stages_in(config.folder).get("publish", {}), config.folder / OUTPUTS / "publish"
    is_ours = str(stage.get("cmd")).startswith("pteline stage publish") and not stage.get("outs")
    if not (is_ours and link.parent.is_dir()) or (link.exists() and not link.is_symlink()):
        return []
    link.unlink(missing_ok=True)
    link.symlink_to(Path("..", _BUNDLES, config.name))
    return [link]


def _stages_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(InputError):
        return read_mapping(folder / "dvc.yaml").get("stages") or {}
    return {}


def _commit(files: list[Path], message: str, folder: Path) -> None:
    """Only these files, whatever else is staged."""
    git = ["git", "--literal-pathspecs"]
    _call([*git, "add", "--", *files], folder)
    if _call([*git, "diff", "--cached", "--name-only", "--", *files], folder):
        _call([*git, "commit", "--only", "--message", message, "--", *files], folder)


def _call(command: list[str | Path], folder: Path) -> str:
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0", "DVC_NO_ANALYTICS": "1"}
    finished = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if finished.returncode:
        words = list(map(str, command))
        shown = shlex.join(words[words.index("dvc") :] if words[0] != "git" else words)
        reason = without_secrets(" ".join((finished.stderr or finished.stdout).split()))[:500]
        raise PtelineError(f"The release is published, but `{shown}` failed: {reason} Fix that, and run again.")
    return finished.stdout
