"""Naming what a release is made from, for `plan`, the report and `releases show`."""

from pathlib import Path
from typing import Any

from pteline.checkpoint.source import ModelSource, hub_origin
from pteline.files import value_digest
from pteline.model.reader import Checkpoint
from pteline.store.bundle import AdapterOrigin, Inputs

_SHORT = 12


def adapter_origin(model: ModelSource, checkpoint: Checkpoint, commit: str | None) -> AdapterOrigin | None:
    if not checkpoint.base:
        return None
    base, revision = (model.source, commit) if model.adapter else hub_origin(checkpoint.base)
    digest = value_digest(checkpoint.adapter_files or checkpoint.files)
    return AdapterOrigin(source=model.adapter or model.source, digest=digest, base=base, base_revision=revision)


def describe_origins(inputs: Inputs, config: dict[str, Any], folder: Path | None = None) -> dict[str, str]:
    """Paths inside `folder` start there."""

    def named(places: list[str], version: str | None, word: str = "digest") -> str:
        shown = (f"./{Path(p).relative_to(folder)}" if folder and Path(p).is_relative_to(folder) else p for p in places)
        return (", ".join(shown) or "built-in") + (f" ({word} {version[:_SHORT]})" if version else "")

    if adapter := inputs.adapter:
        origins = {"adapter": named([adapter.source], adapter.digest)}
        origins["base"] = named([adapter.base], adapter.base_revision, "commit")
    else:
        origins = {"source": named([inputs.source], inputs.revision, "commit")}
        if earlier := config.get("model", {}).get("adapter"):  # all that the first release recorded of it
            origins["adapter"] = named([earlier], None)
    origins["calibration"] = named(config["calibration"]["data"], inputs.calibration_text)
    origins["validation"] = named(config["validation"]["data"], inputs.validation_text)
    return origins | ({"examples": named(config["validation"]["examples"], inputs.examples)} if inputs.examples else {})
