"""The pipeline's config file. Reading it imports neither torch nor Prefect."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pteline.addresses import check_spelling, is_s3, keys_with_secrets, s3_address, without_secrets
from pteline.backends import BACKENDS
from pteline.backends.options import TargetOptions
from pteline.checkpoint.source import ModelSource, expanded
from pteline.data.locations import absolute_location
from pteline.data.rows import Columns
from pteline.device.options import DeviceGates
from pteline.documents import describe_problems, parse_yaml, read_mapping, refuse
from pteline.errors import InputError, suggestion
from pteline.evaluation.matching import Match
from pteline.evaluation.task_sets import TaskGate
from pteline.quant.recipe import FormatVersion, read_recipe
from pteline.records import AnyCase, Settings, Share, without_blanks
from pteline.schedule import Schedule
from pteline.store.entries import MOST_NOTE_CHARACTERS, channel_name
from pteline.store.margins import Margins

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
# In --set, any other value is text as it stands: YAML would end it at a `#`, or take its `*` for an alias.
_YAML_VALUE = re.compile(r"[\w.+~-]*|[\[{\"'].*|\w+: .*", re.DOTALL)
_NAME_RULE = "it names a folder, so use only letters, digits, '.', '_' and '-', and start with a letter or digit."
_NO_SECRETS = (
    "this address holds a credential, which would reach logs and manifests. Take it out, and let AWS's variables or "
    "git's credential helper supply it."
)


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(_NAME_RULE)
    return name


def absolute_remote(remote: str, base: Path) -> str:
    if without_secrets(remote) != remote:
        raise ValueError(_NO_SECRETS)
    if "://" not in remote or is_s3(remote):
        check_spelling(remote, base)
    if is_s3(remote):
        return s3_address(remote)
    if "://" in remote and not remote.startswith("file://"):
        raise ValueError("a store is a folder, or s3://bucket/folder. A server goes in AWS_ENDPOINT_URL.")
    return str(base / expanded(remote.removeprefix("file://")))


def _bytes_in(size: object) -> int:
    with contextlib.suppress(ValidationError):
        if (count := int(TypeAdapter(ByteSize).validate_python(size))) >= 1_000_000:
            return count
    raise ValueError(f"should be a size with its unit, such as 8GB, got {size!r}.")


def _located(given: str, info: ValidationInfo) -> str:
    return absolute_location(given, info.context or Path.cwd())


_DataFiles = Annotated[
    list[Annotated[str, AfterValidator(_located)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value),
]


def _named_tasks(given: Any) -> Any:
    if isinstance(given, dict):
        return {str(name): {} if gate is None else gate for name, gate in given.items()}
    return {str(name): {} for name in (given if isinstance(given, list) else [given])}


def _task_folder(given: str, info: ValidationInfo) -> str:
    if not (folder := (info.context or Path.cwd()) / expanded(given)).is_dir():
        raise ValueError(f"{folder} is not a folder. Give the one with the tasks' YAML files.")
    return str(folder)


class CalibrationConfig(Settings):
    data: _DataFiles = Field(default_factory=list)
    columns: Columns = {}
    tokens: int | None = Field(default=None, ge=16)  # None leaves it to each target's effort
    seed: int = Field(default=0, ge=0, lt=2**63)


class ValidationConfig(DeviceGates):
    data: _DataFiles = Field(default_factory=list)
    columns: Columns = {}
    tokens: int | None = Field(default=None, ge=16, le=131072)  # None is the default, with a warning if there is more
    max_kl: PositiveFloat | None = None
    max_ppl_ratio: PositiveFloat | None = None
    examples: _DataFiles = Field(default_factory=list)
    match: Annotated[Match | None, AnyCase] = None  # None is exact
    min_pass_rate: Share | None = None
    max_new_tokens: PositiveInt | None = None  # of an example's answer
    tasks: Annotated[dict[str, TaskGate], BeforeValidator(_named_tasks)] = {}
    task_folder: Annotated[str, AfterValidator(_task_folder)] | None = None


_Remote = Annotated[
    str, Field(min_length=1), AfterValidator(lambda remote, info: absolute_remote(remote, info.context or Path.cwd()))
]


class CacheConfig(Settings):
    remote: _Remote | None = None


class PublishConfig(Margins):
    remote: _Remote | None = None
    channel: Annotated[str, AfterValidator(channel_name)] | None = None  # None is latest
    note: str | None = Field(default=None, max_length=MOST_NOTE_CHARACTERS)
    all_or_nothing: bool = False
    dvc: bool | None = None  # None is true in a DVC project
    dvc_push: bool = False
    git_commit: bool = False
    git_push: bool = False

    @model_validator(mode="after")
    def _has_something_to_push(self) -> Self:
        if self.git_push and not self.git_commit:
            raise ValueError("git_push needs git_commit: true.")
        if self.dvc is False and (self.dvc_push or self.git_commit):
            raise ValueError("dvc_push and git_commit need releases to be recorded. Remove dvc: false.")
        return self


class Config(Settings):
    format_version: FormatVersion = 1
    name: Annotated[str, AfterValidator(checked_name)]
    model: ModelSource
    calibration: CalibrationConfig = CalibrationConfig()
    validation: ValidationConfig = ValidationConfig()
    targets: dict[str, SerializeAsAny[TargetOptions]]
    publish: PublishConfig = PublishConfig()
    schedule: Schedule | None = None
    step_timeout_minutes: PositiveFloat | None = None
    cache: CacheConfig = CacheConfig()
    dask: str | None = None
    max_memory: Annotated[int, BeforeValidator(_bytes_in)] | None = None

    _folder: Path

    @field_validator("dask")
    @classmethod
    def _has_a_store(cls, address: str | None, info: ValidationInfo) -> str | None:
        if address and not re.fullmatch(r"((tcp|tls)://)?[^\s/]+:\d{1,5}", address):
            raise ValueError(f"should be a Dask scheduler's address, such as tcp://10.0.0.5:8786, got {address!r}.")
        if address and "cache" in info.data and not info.data["cache"].remote:
            raise ValueError("workers need a store to share. Set cache.remote, such as s3://bucket/cache.")
        return address

    def model_post_init(self, context: Path | None) -> None:
        self._folder = context or Path.cwd()

    @property
    def folder(self) -> Path:
        return self._folder

    def min_pass_rate(self, target: str) -> float | None:
        own = self.targets[target].min_pass_rate if target in self.targets else None
        return self.validation.min_pass_rate if own is None else own


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config, with `KEY=VALUE` overrides. Paths come out absolute. All mistakes are raised at once."""
    path = path.expanduser().absolute()
    return config_from(read_mapping(path), path.parent, path, overrides)


def config_from(content: dict[str, Any], base: Path, origin: object, overrides: Sequence[str] = ()) -> Config:
    for override in overrides:
        content = _with_override(content, override)
    content = dict(content)
    if exposed := keys_with_secrets(content):  # first, since other problems quote their values
        raise refuse(origin, [f"{key}: {_NO_SECRETS}" for key in exposed])
    problems: list[str] = []
    if isinstance(content.get("targets"), dict):
        content["targets"] = _read_targets(content["targets"], base, problems)
    try:
        config = Config.model_validate(content, context=base)
    except ValidationError as error:
        raise refuse(origin, describe_problems(error, Config) + problems) from None
    if problems := problems + _idle_keys(config):
        raise refuse(origin, problems)
    return config


def _idle_keys(config: Config) -> list[str]:
    """A gate with nothing to measure would pass in silence."""
    validation, publish = config.validation, config.publish
    on_examples = {
        f"validation.{key}": getattr(validation, key) for key in ("min_pass_rate", "match", "max_new_tokens")
    }
    on_examples |= {f"targets.{name}.min_pass_rate": target.min_pass_rate for name, target in config.targets.items()}
    needs: dict[str, dict[str, object]] = {
        "examples": on_examples | {"publish.max_pass_rate_drop": publish.max_pass_rate_drop},
        "tasks": {"validation.task_folder": validation.task_folder, "publish.max_task_drop": publish.max_task_drop},
    }
    return [
        f"{key}: this needs validation.{needed}. Set that, or remove this key."
        for needed, keys in needs.items()
        for key, value in keys.items()
        if value is not None and not getattr(validation, needed)
    ]


def setting(key: str, value: object) -> list[str]:
    """Return the override that gives a key this very value, or none for None."""
    return [] if value is None else [f"{key}={_as_yaml(value)}"]


def _as_yaml(value: object) -> str:
    """JSON is YAML once the characters that YAML, or our reading of it, would change are escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()
    return re.sub("[\x7f-\xa0\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _with_override(content: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts):
        raise InputError(f"--set {override}: write KEY=VALUE, such as targets.cpu.max_seq_len=512.")
    text = text.strip()
    return _with_value(content, parts, parse_yaml(text, f"--set {key}") if _YAML_VALUE.fullmatch(text) else text)


def _with_value(section: Any, parts: list[str], value: Any) -> Any:
    """A copy, since YAML anchors let several keys share one section."""
    if not parts:
        return value
    section = {str(key): inner for key, inner in section.items()} if isinstance(section, dict) else {}
    # A target's name may have dots in it.
    length = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in section), 1)
    key = ".".join(parts[:length])
    return section | {key: _with_value(section.get(key), parts[length:], value)}


def _read_targets(given: dict[str, Any], base: Path, problems: list[str]) -> dict[str, TargetOptions]:
    if not given:
        problems.append("targets: name at least one.")
    targets = {}
    for name, content in ((str(key), value) for key, value in given.items()):
        where = f"targets.{name}"
        if not _NAME.fullmatch(name):
            problems.append(f"{where}: {_NAME_RULE}")
        chosen = str(content.get("backend", "")).strip().lower() if isinstance(content, dict) else ""
        if chosen not in BACKENDS:
            cause = f"'{chosen}' is not available." if chosen else "this key is required."
            problems.append(f"{where}.backend: {cause} {suggestion(chosen, BACKENDS)}")
            continue
        backend = BACKENDS[chosen]
        content = without_blanks(content) | {"backend": chosen}
        for key in filter(content.get, ("quantization", "encoder_quantization")):
            try:
                content[key] = _find_recipe(content[key], backend.recipes, base)
            except InputError as error:
                problems.append(f"{where}.{key}: {error}")
                content[key] = backend.recipes[0]
        try:
            targets[name] = backend.options.model_validate(content)
        except ValidationError as error:
            problems += describe_problems(error, backend.options, [where])
    return targets


def _find_recipe(given: object, built_in: Sequence[str], base: Path) -> str:
    text = str(given).strip()
    if text.lower() in built_in:
        return text.lower()
    path = base / expanded(text)
    if not path.is_file():
        raise InputError(f"'{text}' is neither a built-in recipe nor a file. {suggestion(text, built_in)}")
    read_recipe(path)
    return str(path)
