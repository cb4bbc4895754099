"""From the public functions' arguments to a config and a workspace."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pteline.addresses import PathLike
from pteline.config import Config, config_from, load_config, setting
from pteline.store.entries import TRIAL

Overrides = Mapping[str, Any] | Sequence[str]


def is_an_experiment() -> bool:
    """Whether `dvc exp run` started this process."""
    return "DVC_EXP_BASELINE_REV" in os.environ


def listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or [])


def as_settings(overrides: Overrides, channel: str | None = None, note: str | None = None) -> list[str]:
    """Return them as `--set` takes them."""
    if isinstance(overrides, Mapping):
        overrides = [(setting(key, value) or [f"{key}=null"])[0] for key, value in overrides.items()]
    channel = TRIAL if channel is None and is_an_experiment() else channel
    return [*listed(overrides), *setting("publish.channel", channel), *setting("publish.note", note)]


def as_json(config: PathLike | Mapping[str, Any]) -> str | dict[str, Any]:
    return json.loads(json.dumps(dict(config), default=str)) if isinstance(config, Mapping) else os.fspath(config)


def configured(config: PathLike | Mapping[str, Any], settings: Sequence[str]) -> Config:
    given = as_json(config)
    if isinstance(given, str):
        return load_config(Path(given), settings)
    return config_from(given, Path.cwd(), "The config", settings)
