"""The figures behind the report's tables and plots. DVC's plots are made from the same ones."""

from collections import Counter
from pathlib import Path

from pteline.errors import PtelineError
from pteline.evaluation.measurements import Score
from pteline.model.graphs import graph_of
from pteline.model.spec import ModelSpec
from pteline.quant.allocation import LOSSES_FILE, Budget, Frontier, StoredLosses, frontier_of
from pteline.quant.encodings import (
    ENCODINGS_FILE,
    LAYER_ERRORS_FILE,
    Encodings,
    LayerErrors,
    Precision,
    precisions_of,
)
from pteline.records import Record, Stored
from pteline.store.bundle import MODEL_FILE, Inputs
from pteline.store.entries import LATEST
from pteline.store.releases import ReleaseStore

FIGURES_FILE = "figures.json"


class BlockFigures(Record):
    name: str
    error: float | None  # of the residual after it, as a share of its size; the head has none
    precision: dict[str, str]  # by the last word of a weight's name
    stored_bytes: dict[str, int]  # by precision


class EarlierRelease(Record):
    version: int
    size_bytes: int
    quality: Score
    changes: list[str]  # in words
    is_comparable: bool  # scored on the same text


class Figures(Stored):
    precision: list[Precision]
    blocks: list[BlockFigures]
    frontier: Frontier
    earlier: EarlierRelease | None


def gather_figures(
    spec: ModelSpec, quantized: Path, budget: Budget, earlier: EarlierRelease | None, encoder: Encodings | None = None
) -> Figures:
    graph, encodings = graph_of(spec), Encodings.read(quantized / ENCODINGS_FILE)
    errors, blocks = LayerErrors.read(quantized / LAYER_ERRORS_FILE).errors, []
    for name, parts in encodings.applied_to(graph).parts_by_block.items():
        precision, sizes = {}, Counter[str]()
        for part in parts:
            if part.kind in ("embedding", "linear"):
                precision[part.name.rpartition(".")[2]] = encodings.describe(part)
            sizes[encodings.describe(part)] += encodings.stored_bytes(part)
        error = errors[name] ** 0.5 if name in errors else None
        blocks.append(BlockFigures(name=name, error=error, precision=precision, stored_bytes=+sizes))
    frontier = frontier_of(graph, encodings, budget, StoredLosses.read(quantized / LOSSES_FILE).losses)
    return Figures(precision=precisions_of(spec, encodings, encoder), blocks=blocks, frontier=frontier, earlier=earlier)


def latest_release(store: ReleaseStore, inputs: Inputs, options: dict[str, object]) -> EarlierRelease | None:
    """None also if it is damaged or out of reach, which is no reason to hold up the next one."""
    try:
        release = store.find(LATEST)
    except PtelineError:
        return None
    before, old_options = release.manifest.inputs, release.manifest.options
    changes = [
        f"another {name.replace('_', ' ')}"
        for name in ("checkpoint", "calibration_text", "validation_text")
        if getattr(before, name) != getattr(inputs, name)
    ]
    changes += [f"{key}: {old_options.get(key)} → {new}" for key, new in options.items() if old_options.get(key) != new]
    return EarlierRelease(
        version=release.version,
        size_bytes=release.files[MODEL_FILE].size,
        quality=Score.model_validate(release.manifest.score),
        changes=changes,
        is_comparable=before.validation_text == inputs.validation_text,
    )
