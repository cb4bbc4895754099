"""A step: one job of one stage, and the key that names its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python

from pteline.files import value_digest
from pteline.pipeline.fingerprint import code_digest, library_versions
from pteline.store.artifacts import Artifact

STAGES = ("calibrate", "quantize", "shard", "lower", "validate", "publish")
JOBS = "pteline.pipeline.jobs"

Artifacts = Mapping["Step", Artifact]


@dataclass(frozen=True, eq=False)
class Step:
    stage: str
    piece: str
    target: str | None  # None if every target shares it
    function: str
    # The job's arguments come in three kinds. A setting with a `digest` goes into the key as that, not as its paths.
    settings: Mapping[str, Any] = field(default_factory=dict)
    needs: Mapping[str, "Step | list[Step]"] = field(default_factory=dict)
    unkeyed: Mapping[str, Any] = field(default_factory=dict)

    uses_all_cores: bool = False
    waiting_seconds: float = 0  # a step that waits for another machine takes no core, and has this much longer
    is_output: bool = True  # False if only its own stage reads the result
    disk_bytes: int = 0
    resumes: bool = False  # whether its job takes a folder for unfinished work
    stays_here: bool = False  # it reads this machine's files, or is too small to be worth sending
    after: tuple["Step", ...] = ()  # must have succeeded too, though their results are not read
    # One of several alternatives. It is dropped once that step's result says that it is not the one.
    only_if: "tuple[Step, Callable[[Artifact], bool]] | None" = None
    still_holds: Callable[[Artifact], bool] = lambda artifact: True
    rejection: Callable[[Artifact], str | None] = lambda artifact: None

    @property
    def label(self) -> str:
        return " ".join(part for part in (self.stage, self.target, self.piece) if part)

    @property
    def parents(self) -> list["Step"]:
        deciding = [self.only_if[0]] if self.only_if else []
        return [step for need in self.needs.values() for step in _as_list(need)] + [*self.after, *deciding]

    @cached_property
    def is_shared(self) -> bool:
        """Whether its result holds on every machine. It does not if it knows of a release store or a device."""
        return not self.unkeyed and all(step.is_shared for need in self.needs.values() for step in _as_list(need))

    def is_dropped(self, artifacts: Artifacts) -> bool:
        return bool(self.only_if and self.only_if[0] in artifacts and not self.only_if[1](artifacts[self.only_if[0]]))

    def ingredients(self, artifacts: Artifacts) -> dict[str, str]:
        """The parts of the key, by name, so that `plan` can say which one changed."""
        parts = {name: _content_of(value) for name, value in self.settings.items()}
        for name, need in self.needs.items():
            if all(step in artifacts for step in _as_list(need)):
                parts[f"{name} input"] = [artifacts[step].digest for step in _as_list(need)]
        parts["pteline's code"] = [self.function, code_digest(self.function)]
        parts |= {f"{name}'s version": version for name, version in library_versions(self.function).items()}
        return {name: value_digest(value) for name, value in parts.items()}

    def key(self, artifacts: Artifacts) -> str:
        return value_digest(self.ingredients(artifacts))

    def arguments(self, artifacts: Artifacts) -> dict[str, Any]:
        folders = {
            name: [artifacts[step].folder for step in need] if isinstance(need, list) else artifacts[need].folder
            for name, need in self.needs.items()
        }
        return {**self.settings, **folders, **self.unkeyed}


def with_ancestors(steps: list[Step]) -> list[Step]:
    """A step can wait for one of a later stage: which shards are cut depends on tuning."""
    found = dict.fromkeys(steps)
    while missing := [parent for step in found for parent in step.parents if parent not in found]:
        found |= dict.fromkeys(missing)
    return list(found)


def _as_list(need: Step | list[Step]) -> list[Step]:
    return need if isinstance(need, list) else [need]


def _content_of(setting: Any) -> Any:
    return setting.digest if hasattr(setting, "digest") else to_jsonable_python(setting)
