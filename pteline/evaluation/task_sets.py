"""The lm-eval tasks that a config gates on. This needs no lm-eval."""

from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from pteline.files import value_digest
from pteline.records import Record, Settings, Stored
from pteline.store.bundle import TaskScore

TASKS_FILE = "tasks.json"


class TaskGate(Settings):
    metric: str | None = None  # None is the task's first
    min: float | None = None
    max: float | None = None
    limit: PositiveInt | None = None  # of its examples

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max. Swap them, or keep one.")
        return self


class Task(Record):
    name: str
    metric: str
    limit: int | None
    higher_is_better: bool
    digest: str  # of its settings and its rows


class TaskSet(Record):
    tasks: list[Task]
    folder: Path | None

    @property
    def digest(self) -> str:
        return value_digest([task.model_dump() for task in self.tasks])


class TaskScores(Stored):
    scores: list[TaskScore]
