"""The rung that asks whether the file does its job: the user's examples, and lm-eval's tasks."""

from collections.abc import Mapping

from pteline.device.tables import Table
from pteline.evaluation.checks import at_least, at_most
from pteline.evaluation.measurements import Check, Rung
from pteline.evaluation.task_sets import TaskGate
from pteline.store.bundle import EXAMPLES, TaskScore


def task_rung(
    scores: list[TaskScore], gates: Mapping[str, TaskGate], beside_stable: list[Check], on_host: bool
) -> Rung:
    """`gates` has those of the examples under EXAMPLES."""
    checks = [check for score in scores for check in _checks(score, gates[score.name])] + beside_stable
    title = (
        f"{'the .pte' if on_host else 'the simulation'} on your {'examples' if scores[0].name == EXAMPLES else 'tasks'}"
    )
    return Rung(
        name="tasks", title=title, status="passed" if all(c.passed for c in checks) else "failed", checks=checks
    )


def ungated(scores: list[TaskScore], gates: Mapping[str, TaskGate]) -> list[str]:
    keys = {s.name: "min_pass_rate" if s.name == EXAMPLES else f"tasks.{s.name}.min" for s in scores}
    return [
        f"Nothing gates {score.title}, which is {score.value:.4g}. Set validation.{keys[score.name]}."
        for score in scores
        if not _checks(score, gates[score.name])
    ]


def task_table(scores: list[TaskScore]) -> Table:
    def row(score: TaskScore) -> list[str]:
        name, form = (
            ("examples, pass rate", ".1%") if score.name == EXAMPLES else (f"{score.name}, {score.metric}", ".4g")
        )
        return [name, format(score.value, form), format(score.float_value, form)]

    return Table(["task", "this file", "float model"], list(map(row, scores)))


def _checks(score: TaskScore, gate: TaskGate) -> list[Check]:
    checks, cause = [], "examples" if score.name == EXAMPLES else "tasks"
    for key, within, limit in (("min", at_least, gate.min), ("max", at_most, gate.max)):
        if limit is not None:
            name = "min_pass_rate" if score.name == EXAMPLES else f"tasks.{score.name}.{key}"
            ours, theirs = (
                within(name, f"{score.title} ({name})", value, limit, "score", cause)
                for value in (score.value, score.float_value)
            )
            fault = "quantization" if theirs.passed else "the checkpoint or its training"
            detail = f"{ours.detail}. The float model has {score.float_value:.4g}"
            checks.append(ours.model_copy(update={"detail": detail + f", so {fault} is at fault" * (not ours.passed)}))
    return checks
