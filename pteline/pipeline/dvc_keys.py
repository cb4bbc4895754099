"""Telling DVC what each stage depends on. DVC refuses a param that the config lacks, so a stage gets a file of keys."""

import json
from pathlib import Path

from pteline.cache.step import STAGES
from pteline.files import value_digest, write_atomically
from pteline.request.dvc_project import KEYS_FOLDER, OUTPUTS
from pteline.request.resolving import Request
from pteline.stages.in_order import list_steps

# The earlier outputs that each stage reads.
NEEDS = {
    "calibrate": [],
    "quantize": ["calibrate/statistics"],
    "shard": ["quantize"],
    "lower": ["quantize", "shard"],
    "validate": ["calibrate", "lower"],
    "publish": ["validate"],
}
_OF_THE_STORE = ("stable", "channel")  # a promotion, or a clone with a store of its own, outdates nothing


def own_keys(request: Request, stage: str | None = None) -> dict[str, str]:
    """Return a digest of each step's settings, code and libraries, without the results that it reads."""
    steps = (result.step for result in list_steps(request))
    return {
        step.label: value_digest(
            {name: part for name, part in step.own_ingredients.items() if name not in _OF_THE_STORE}
        )
        for step in steps
        if stage in (None, step.stage)
    }


def write_keys(request: Request, out: Path) -> None:
    for stage in STAGES:
        write_atomically(out / KEYS_FOLDER / f"{stage}.json", _text(own_keys(request, stage)))


def leave_unpublished(request: Request) -> None:
    """After an experiment `latest` has yet to move. DVC sees that when `plan` restores this file."""
    if (path := Path(OUTPUTS, KEYS_FOLDER) / "publish.json").exists():
        write_atomically(path, _text(own_keys(request, "publish") | {"channel": request.channel}))


def _text(keys: dict[str, str]) -> str:
    return json.dumps({"format_version": 1, "steps": keys}, indent=2, sort_keys=True) + "\n"
