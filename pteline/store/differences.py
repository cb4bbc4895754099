"""What sets two releases apart."""

from typing import Any

from pteline.records import Record
from pteline.store.bundle import DESCRIPTIONS, MODEL_FILE, task_figures
from pteline.store.entries import Entry

_FIGURES = ("kl", "perplexity", "ppl_ratio", "top1")


class Difference(Record):
    key: str
    old: Any
    new: Any


def figures_of(entry: Entry) -> dict[str, Any]:
    figures = {name: entry.manifest.score[name] for name in _FIGURES}
    return figures | {"size_bytes": entry.files[MODEL_FILE].size} | task_figures(entry.manifest.tasks)


def differences(old: Entry, new: Entry) -> list[Difference]:
    before, after = _flat(_facts(old)), _flat(_facts(new))
    keys = (key for key in before | after if before.get(key) != after.get(key))
    return [Difference(key=key, old=before.get(key), new=after.get(key)) for key in keys]


def _facts(entry: Entry) -> dict[str, Any]:
    files = {name: facts.sha256 for name, facts in entry.files.items() if name not in DESCRIPTIONS}
    described = entry.manifest.model_dump(mode="json", include={"inputs", "config", "tokens", "versions", "code"})
    return {"metrics": figures_of(entry), "files": files, **described}


def _flat(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
