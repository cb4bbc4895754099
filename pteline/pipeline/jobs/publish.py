"""publish: the bundle goes into the release store, and the artifact is a receipt for it."""

import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pteline import __version__
from pteline.checkpoint.chat import TEMPLATE_FILE
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.errors import GateError
from pteline.evaluation.figures import FIGURES_FILE, Figures
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.files import folder_digests, value_digest
from pteline.pipeline.fingerprint import library_versions
from pteline.store.bundle import (
    MANIFEST_FILE,
    MODEL_FILE,
    RECIPE_FILE,
    REPORT_FILE,
    Inputs,
    Manifest,
    Runner,
    identity_of,
)
from pteline.store.releases import ReleaseStore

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
    staging: Path,
    config: dict[str, Any],
    inputs: Inputs,
    tool_versions: dict[str, str],
    quantized: Path | None = None,
    twin: Path | None = None,
) -> None:
    """`staging` is a new folder inside the target's release store, so that one rename publishes it."""
    verdict = Verdict.read(judged / VERDICT_FILE)
    if not verdict.passed:
        raise GateError(verdict.message)
    staging.mkdir(parents=True)
    shutil.copyfile(model / MODEL_FILE, staging / MODEL_FILE)
    for file in (REPORT_FILE, RECIPE_FILE):
        if (judged / file).exists():
            shutil.copyfile(judged / file, staging / file)
    shutil.copyfile(reference / TOKENIZER_FILE, staging / TOKENIZER_FILE)  # the one that validate checked
    if checkpoint.chat_template is not None:
        (staging / TEMPLATE_FILE).write_text(checkpoint.chat_template, encoding="utf-8")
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
        measurements=verdict.model_dump(mode="json", include={"passed", "gates", "rungs", "warnings"}),
        runner=runner,
        stand_ins={
            role: value_digest(folder_digests(folder))
            for role, folder in (("quantized", quantized), ("twin", twin))
            if folder
        },
    )
    manifest.write(staging / MANIFEST_FILE)
    ReleaseStore(staging.parent).publish(staging, manifest.identity).write(out / RECEIPT_FILE)
