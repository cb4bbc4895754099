"""A bundle: the folder that ships, and the manifest that says what is in it and where it came from."""

import contextlib
import struct
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pteline.errors import InputError
from pteline.files import damaged_files, value_digest
from pteline.records import NewerFormatError, Record, Stored
from pteline.store.app_folder import AppRelease

MODEL_FILE = "model.pte"
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.html"
RECIPE_FILE = "recipe.yaml"  # only where max_size_mb chose it
MARKDOWN_REPORT_FILE = "report.md"  # for Prefect; it stays in the workspace
PROMPT_FILE = "prompt.bin"  # the token ids of the manifest's prompt, for a runner that takes them
GOLDEN_FILE = "golden.json"
# Digests of the examples and tasks. It is part of the identity, so that passing other ones makes another release.
TASK_DIGESTS_FILE = "tasks.json"
APP_RELEASE_FILE = "release.json"  # in an app's folder, in place of the manifest
# The files that change no behaviour, each with the codec by which a release's entry holds it as text.
DESCRIPTIONS = dict.fromkeys([REPORT_FILE, RECIPE_FILE, GOLDEN_FILE, MANIFEST_FILE], "utf-8") | {PROMPT_FILE: "latin-1"}
EXAMPLES = "validation.examples"  # as the name of a task
DEFAULT_NEW_TOKENS = 128  # of `pteline generate`, and so of the manifest's command
TEXT_RUNNER = "TextLLMRunner"
STATIC_RUNNER = "qnn_llama_runner"
# A file loads only where these are what they were when it was built.
EXACT_TOOLS = ("openvino", "openvino_isa")
OWN_RUNNER = "pteline generate"  # of a file with a paged cache
MULTIMODAL_RUNNER = "MultimodalRunner"
STATIC_MULTIMODAL_RUNNER = "qnn_multimodal_runner"


class AdapterOrigin(Record):
    source: str
    digest: str
    base: str
    base_revision: str | None = None


class TaskScore(Record):
    """The pass rate on the user's examples, or the metric of an lm-eval task."""

    name: str
    metric: str
    value: float
    float_value: float
    higher_is_better: bool = True
    digest: str  # of what was asked; two scores compare if it is the same

    @property
    def title(self) -> str:
        return "the pass rate" if self.name == EXAMPLES else f"the {self.metric} on {self.name}"

    def __str__(self) -> str:
        ours, theirs = (
            format(each, ".1%" if self.name == EXAMPLES else ".4g") for each in (self.value, self.float_value)
        )
        return f"{self.title.removeprefix('the ')} {ours} ({theirs} in float)"


class TaskDigests(Stored):
    digests: dict[str, str]


def task_figures(scores: list[TaskScore]) -> dict[str, Any]:
    """Return them as the keys of `metrics`."""
    figures = {each.name: {each.metric: each.value, f"float_{each.metric}": each.float_value} for each in scores}
    return figures.pop(EXAMPLES, {}) | ({"tasks": figures} if figures else {})


class Inputs(Record):
    source: str
    revision: str | None
    checkpoint: str
    checkpoint_files: dict[str, str]
    calibration_text: str
    validation_text: str
    repo: str | None = None
    adapter: AdapterOrigin | None = None
    examples: str | None = None


class Code(Record):
    pteline: str | None = None  # a digest of its sources, which tells builds of one version apart
    project_commit: str | None = None  # of the git repository that holds the config


class Runner(Record):
    name: str
    release: str
    command: str
    flags: dict[str, str] = {}  # those that depend on the model, for a prompt of plain text
    soc: str | None = None
    architecture: int | None = None  # of its NPU
    prompt_tokens: list[int] = []  # of `command`
    eos_token: str | None = None  # that the tokenizer's config must name, for a runner that ignores get_eos_ids
    temperature_scale: float = 1.0  # what a temperature must be multiplied by
    notes: list[str] = []  # for whoever changes `command`
    warnings: list[str] = []  # where it does not do what `pteline generate` does

    def without_example(self) -> "Runner":
        """The command's prompt may have today's date, which is no reason to repeat a step."""
        return self.model_copy(update={"command": "", "prompt_tokens": [], "notes": []})

    @property
    def digest(self) -> str:
        return value_digest(self.without_example().model_dump())


class Manifest(Stored):
    name: str
    target: str
    identity: str
    created: datetime
    files: dict[str, str]
    inputs: Inputs
    config: dict[str, Any]
    tokens: dict[str, Any]
    versions: dict[str, str]
    precision: list[dict[str, Any]]
    measurements: dict[str, Any]
    runner: Runner
    # Digests of the workspace's artifacts that stand in for a file which the host cannot run or score, and for an
    # adapter that training will overwrite.
    stand_ins: dict[str, str] = {}
    code: Code = Code()
    note: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.config["targets"][self.target]

    @property
    def tasks(self) -> list[TaskScore]:
        return list(map(TaskScore.model_validate, self.measurements.get("tasks", [])))

    @property
    def score(self) -> dict[str, Any]:
        """That of the highest rung that has one."""
        return [rung["score"] for rung in self.measurements["rungs"] if rung["score"]][-1]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest


def identity_of(digests: dict[str, str]) -> str:
    """Return the digest of every file that can change what the model says. The others only describe those."""
    return value_digest({name: digest for name, digest in digests.items() if name not in DESCRIPTIONS})


def prompt_file(tokens: list[int]) -> bytes:
    """Return the content of a file for `--tokenized_prompt`."""
    return struct.pack(f"<{len(tokens)}Q", *tokens)


def is_bare_file(path: Path) -> bool:
    return path.is_file() and not (path.name == MODEL_FILE and path.with_name(MANIFEST_FILE).exists())


def bundle_files(folder: Path) -> set[str]:
    """The names in a folder that belong to a bundle there, or to an app's part of one."""
    listed = set[str]()
    for name, kind in ((MANIFEST_FILE, Manifest), (APP_RELEASE_FILE, AppRelease)):
        with contextlib.suppress(OSError, ValueError):
            listed |= {name, *kind.read(folder / name).files} & {path.name for path in folder.iterdir()}
    return listed


def open_bundle(folder: Path) -> Bundle:
    """Read a bundle, and check each file against the manifest."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} is not a bundle: it has no {MANIFEST_FILE}. Give the folder that `pteline run` printed."
        )
    try:
        manifest = Manifest.read(path)
    except NewerFormatError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    except (OSError, ValueError):
        raise InputError(f"{path} is damaged. Copy the bundle again, or repair it with `pteline run`.") from None
    if damaged := damaged_files(folder, manifest.files):
        raise InputError(
            f"{folder / damaged[0]} is missing or does not match the manifest. "
            "Copy the bundle again, or repair it with `pteline run`."
        )
    return Bundle(folder, manifest)
