"""Checking a config's examples and lm-eval tasks, before the checkpoint is fetched."""

from importlib.util import find_spec

from pteline.checkpoint.medium import Medium
from pteline.config import ValidationConfig
from pteline.data.samples import Data, read_data
from pteline.deferred import deferred_imports
from pteline.errors import InputError
from pteline.evaluation.examples import check_examples
from pteline.evaluation.task_sets import TaskSet
from pteline.process.isolated import run_isolated

with deferred_imports():
    from pteline.evaluation.harness import describe_tasks


def examples_data(validation: ValidationConfig, medium: Medium | None) -> Data | None:
    if not validation.examples:
        return None
    try:
        data = read_data(validation.examples, "validation", validation.columns, medium, key="examples")
        check_examples(data, validation.match or "exact")
    except InputError as error:
        raise type(error)(f"validation.examples: {error}") from None
    return data


def task_set(validation: ValidationConfig) -> TaskSet | None:
    if not validation.tasks:
        return None
    if not find_spec("lm_eval"):
        raise InputError("validation.tasks needs lm-eval. Install pteline with its `lm-eval` extra.")
    arguments = {"tasks": validation.tasks, "folder": validation.task_folder}
    return TaskSet(tasks=run_isolated("validation.tasks", describe_tasks, arguments), folder=validation.task_folder)
