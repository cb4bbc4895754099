"""The job that puts a bundle into the release store. Its artifact is a receipt."""

import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pteline import __version__
from pteline.cache.fingerprint import library_versions, package_digest
from pteline.checkpoint.templates import TEMPLATE_FILE
from pteline.checkpoint.tokenizer_files import SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, TOKENIZER_FILE, eos_config
from pteline.errors import GateError
from pteline.evaluation.figures import FIGURES_FILE, Figures
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.files import folder_digests, link_or_copy, value_digest, write_atomically
from pteline.model.encoders.preprocessing import PREPROCESSING_FILE
from pteline.model.reader import Checkpoint
from pteline.store.bundle import (
    GOLDEN_FILE,
    MANIFEST_FILE,
    PROMPT_FILE,
    RECIPE_FILE,
    REPORT_FILE,
    STATIC_RUNNER,
    TASK_DIGESTS_FILE,
    Code,
    Inputs,
    Manifest,
    Runner,
    TaskDigests,
    identity_of,
    prompt_file,
)
from pteline.store.publishing import RECEIPT_FILE, publish_bundle
from pteline.store.releases import ReleaseStore
from pteline.store.workspace import Kept


def keep_adapter(out: Path, checkpoint: Checkpoint) -> None:
    """The next training overwrites it, and `eval` needs it for as long as the release stands."""
    for name in checkpoint.adapter_files:
        shutil.copyfile(checkpoint.paths[name], out / checkpoint.paths[name].name)


def publish_release(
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
    channel: str,
    note: str | None,
    adapter: Path | None = None,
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
    validated = [reference / name for name in (TOKENIZER_FILE, TOKENIZER_CONFIG, TEMPLATE_FILE)]
    for path in (judged / REPORT_FILE, judged / RECIPE_FILE, judged / GOLDEN_FILE, *validated):
        if path.exists():
            shutil.copyfile(path, staging / path.name)
    if runner.name == STATIC_RUNNER:
        (staging / PROMPT_FILE).write_bytes(prompt_file(runner.prompt_tokens))
    if runner.eos_token and runner.eos_token != checkpoint.tokens.special_tokens.get("eos_token"):
        (staging / SPECIAL_TOKENS_MAP).write_text(eos_config(runner.eos_token), encoding="utf-8")
    if checkpoint.media:
        checkpoint.preprocessing.write(staging / PREPROCESSING_FILE)
    if verdict.tasks:
        TaskDigests(digests={score.name: score.digest for score in verdict.tasks}).write(staging / TASK_DIGESTS_FILE)
    checkpoint.watch.check()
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
            mode="json",
            include={"passed", "gates", "rungs", "warnings", "device", "tuning", "runs", "what_ran", "tasks"},
        ),
        runner=_with_temperature(runner, verdict.measurements.program.metadata.get("get_logits_scale")),
        stand_ins={
            role: value_digest(folder_digests(folder))
            for role, folder in (("quantized", quantized), ("twin", twin), ("adapter", adapter))
            if folder
        },
        code=Code(pteline=package_digest(), project_commit=_commit_of(project)),
        note=note,
    )
    manifest.write(staging / MANIFEST_FILE)
    store = ReleaseStore(releases)
    receipt = publish_bundle(store, staging, channel, note)
    receipt.write(out / RECEIPT_FILE)
    if stand_ins := Manifest.read(staging / MANIFEST_FILE).stand_ins:
        write_atomically(kept / f"{receipt.folder_name}.json", Kept(stand_ins=stand_ins).to_json())
    if store.folder:
        shutil.rmtree(staging)
    else:
        staging.rename(out / receipt.folder_name)


def _with_temperature(runner: Runner, logits_scale: object) -> Runner:
    """A runner samples from the integers of quantized logits, and so is all but greedy at an ordinary temperature."""
    if not isinstance(logits_scale, float) or logits_scale == 1:
        return runner
    note = (
        f"To sample, multiply the temperature by {1 / logits_scale:.5g}: --temperature {0.8 / logits_scale:.5g} means "
        "0.8. The runner divides integer logits by it, so 0.8 itself is greedy."
    )
    return runner.model_copy(update={"temperature_scale": 1 / logits_scale, "notes": [*runner.notes, note]})


def _commit_of(folder: Path) -> str | None:
    """It ends in `-dirty` if a tracked file differs from it."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout.strip() or None
