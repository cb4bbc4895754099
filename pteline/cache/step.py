"""A step: one job of one stage, and the key that names its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python

from pteline.cache.fingerprint import code_digest, library_versions
from pteline.deferred import Job, address_of
from pteline.files import value_digest
from pteline.store.artifacts import Artifact

STAGES = ("calibrate", "quantize", "shard", "lower", "validate", "publish")


class Result:
    """A step with its artifact. In a plan, one that has yet to run has none."""

    __slots__ = ("artifact", "step")  # without a __dict__, Prefect does not walk through it

    def __init__(self, step: "Step", artifact: Artifact | None) -> None:
        self.step, self.artifact = step, artifact

    @property
    def stored(self) -> Artifact:
        assert self.artifact is not None
        return self.artifact


@dataclass(frozen=True, eq=False)
class Step:
    stage: str
    piece: str
    target: str | None  # None if every target shares it
    # A setting with a `digest` goes into the key as that, and a function as its code.
    job: Job
    needs: Mapping[str, Result | list[Result] | None] = field(default_factory=dict)  # the job gets their folders
    unkeyed: Mapping[str, Any] = field(default_factory=dict)  # further arguments
    versions: Mapping[str, str] = field(default_factory=dict)  # of tools; only for the key

    memory_bytes: int = 0
    disk_bytes: int = 0
    uses_all_cores: bool = False
    waiting_seconds: float = 0  # a step that waits for another machine takes no core, and has this much longer
    is_output: bool = True  # False if only its own stage reads the result
    resumes: bool = False  # whether its job takes a folder for unfinished work
    stays_here: bool = False  # it reads this machine's files, or is too small to be worth sending
    still_holds: Callable[[Artifact], bool] = lambda artifact: True
    rejection: Callable[[Artifact], str | None] = lambda artifact: None

    @property
    def label(self) -> str:
        return " ".join(part for part in (self.stage, self.target, self.piece) if part)

    @property
    def inputs(self) -> list[Result]:
        return [result for need in self.needs.values() for result in _as_list(need)]

    @property
    def has_inputs(self) -> bool:
        return all(result.artifact for result in self.inputs)

    @property
    def functions(self) -> list[str]:
        return [address_of(each) for each in (self.job.function, *self.job.settings.values()) if callable(each)]

    @cached_property
    def is_shared(self) -> bool:
        """Whether its result holds on every machine. It does not if it knows of a release store or a device."""
        return not self.unkeyed and all(result.step.is_shared for result in self.inputs)

    @cached_property
    def own_ingredients(self) -> dict[str, str]:
        parts = {name: _content_of(value) for name, value in {**self.job.settings, **self.versions}.items()}
        parts["pteline's code"] = [[function, code_digest(function)] for function in self.functions]
        parts |= {f"{name}'s version": version for f in self.functions for name, version in library_versions(f).items()}
        return {name: value_digest(value) for name, value in parts.items()}

    @property
    def ingredients(self) -> dict[str, str]:
        """Return the parts of the key that are known, by name, so that `plan` can say which one changed."""
        known = {name: _as_list(need) for name, need in self.needs.items() if need}
        return self.own_ingredients | {
            f"{name} input": value_digest([result.stored.digest for result in results])
            for name, results in known.items()
            if all(result.artifact for result in results)
        }

    @property
    def key(self) -> str:
        return value_digest(self.ingredients)

    def each_need(self, convert: Callable[[Artifact], Any]) -> dict[str, Any]:
        return {
            name: [convert(result.stored) for result in need] if isinstance(need, list) else convert(need.stored)
            for name, need in self.needs.items()
            if need
        }

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.job.settings, **self.each_need(lambda artifact: artifact.folder), **self.unkeyed}


def _as_list(need: Result | list[Result] | None) -> list[Result]:
    return need if isinstance(need, list) else [need] if need else []


def _content_of(setting: Any) -> Any:
    return setting.digest if hasattr(setting, "digest") else to_jsonable_python(setting, fallback=address_of)
