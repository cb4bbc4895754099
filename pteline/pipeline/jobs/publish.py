"""publish: the bundle goes into the release store, and the artifact is a receipt for it."""

import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pteline import __version__
from pteline.checkpoint.chat import TEMPLATE_FILE
from pteline.checkpoint.preprocessing import PREPROCESSING_FILE
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.errors import GateError
from pteline.evaluation.figures import FIGURES_FILE, Figures
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.files import folder_digests, link_or_copy, value_digest, write_atomically
from pteline.pipeline.fingerprint import library_versions, package_digest
from pteline.store.bundle import (
    MANIFEST_FILE,
    RECIPE_FILE,
    REPORT_FILE,
    Code,
    Inputs,
    Manifest,
    Runner,
    identity_of,
)
from pteline.store.publishing import publish_bundle
from pteline.store.releases import ReleaseStore
from pteline.store.workspace import Kept

RECEIPT_FILE = "release.json"


def publish(
    out: Path,
    name: str,
    target: str,
    checkpoint: Checkpoint,
    runner: Runner,
    model: Path,
    judged: Path,
    reference: Path,
    releases: str,
    kept: Path,
    project: Path,
    config: dict[str, Any],
    inputs: Inputs,
    tool_versions: dict[str, str],
    quantized: Path | None = None,
    twin: Path | None = None,
) -> None:
    """If the store is not a folder, the artifact also holds the bundle."""
    verdict = Verdict.read(judged / VERDICT_FILE)
    if not verdict.passed:
        raise GateError(verdict.message)
    (staging := out / "staging").mkdir()
    for path in model.iterdir():
        link_or_copy(path, staging / path.name)
    for file in (REPORT_FILE, RECIPE_FILE):
        if (judged / file).exists():
            shutil.copyfile(judged / file, staging / file)
    shutil.copyfile(reference / TOKENIZER_FILE, staging / TOKENIZER_FILE)  # the one that validate checked
    if checkpoint.chat_template is not None:
        (staging / TEMPLATE_FILE).write_text(checkpoint.chat_template, encoding="utf-8")
    if checkpoint.media:
        checkpoint.preprocessing.write(staging / PREPROCESSING_FILE)
    checkpoint.check_unchanged()
    files = folder_digests(staging)
    manifest = Manifest(
        name=name,
        target=target,
        identity=identity_of(files),
        created=datetime.now(UTC).replace(microsecond=0),
        files=files,
        inputs=inputs,
        config=config,
        tokens=checkpoint.tokens.model_dump(),
        versions={"pteline": __version__, **library_versions(), **tool_versions},
        precision=[row.model_dump() for row in Figures.read(judged / FIGURES_FILE).precision],
        measurements=verdict.model_dump(
            mode="json", include={"passed", "gates", "rungs", "warnings", "device", "tuning"}
        ),
        runner=runner,
        stand_ins={
            role: value_digest(folder_digests(folder))
            for role, folder in (("quantized", quantized), ("twin", twin))
            if folder
        },
        code=Code(pteline=package_digest(), project_commit=_commit_of(project)),
    )
    manifest.write(staging / MANIFEST_FILE)
    store = ReleaseStore(releases)
    receipt = publish_bundle(store, staging)
    receipt.write(out / RECEIPT_FILE)
    if stand_ins := Manifest.read(staging / MANIFEST_FILE).stand_ins:
        write_atomically(kept / f"{receipt.folder_name}.json", Kept(stand_ins=stand_ins).to_json())
    if store.folder:
        shutil.rmtree(staging)
    else:
        staging.rename(out / receipt.folder_name)


def _commit_of(folder: Path) -> str | None:
    """It ends in `-dirty` if a tracked file differs from it."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout.strip() or None
