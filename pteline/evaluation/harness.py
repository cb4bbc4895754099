"""Running lm-eval's tasks on a bundle, and on its float model beside it. lm-eval is an optional extra."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from itertools import groupby, islice
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pteline.deferred import Function
from pteline.errors import InputError, UnreachableError, suggestion
from pteline.evaluation.greedy import Answering, in_batches
from pteline.evaluation.logits import LogitsOf, ReferenceLogits
from pteline.evaluation.measurements import Subject, TaskResult
from pteline.evaluation.metrics import Window
from pteline.evaluation.subject import open_subject
from pteline.evaluation.task_sets import TASKS_FILE, Task, TaskGate, TaskScores, TaskSet
from pteline.files import value_digest
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress
from pteline.store.bundle import TaskScore

_BATCH = 16  # requests for each pass over the weights
_NEW_TOKENS = 256


class _HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self, checkpoint: Checkpoint, context: int, logits: Callable[[list[Window]], LogitsOf], answering: Answering
    ) -> None:
        super().__init__()
        self._spec, self._tokenizer = checkpoint.spec, checkpoint.tokenizer()
        self._context, self._logits, self._answering = context, logits, answering

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._tokenizer.settings.stop_ids), 0)

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.settings.bos_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return ([] if add_special_tokens is False else self._tokenizer.text_prefix) + self._tokenizer.encode(string)

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        windows, results = [], []
        for _, context, ending in requests:
            if not 0 < len(ending) <= self._context:
                raise InputError(f"A task's answer has {len(ending)} tokens, and must have 1 to {self._context}.")
            tokens = (context + ending)[-self._context - 1 :]
            windows.append(Window(tokens, first=len(tokens) - len(ending) - 1))
        for start in range(0, len(windows), _BATCH):
            report_progress(start, len(windows))
            logits_of = self._logits(batch := windows[start : start + _BATCH])
            for index, window in enumerate(batch):
                scores = logits_of(index).log_softmax(-1)
                chance = float(scores[range(len(scores)), window.targets].sum())
                results.append((chance, scores.argmax(-1).tolist() == window.targets))
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals: list[float] = []
        for request in requests:
            windows = get_rolling_token_windows(self.tok_encode(*request.args), self.prefix_token_id, self._context, 1)
            pieces = [(None, context, ending) for context, ending in map(make_disjoint_window, windows)]
            totals.append(sum(chance for chance, _ in self._loglikelihood_tokens(pieces)))
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Greedy, whatever the task asks for, so that the two models differ only in their weights."""
        answers = []
        for options, alike in groupby(requests, key=lambda request: request.args[1]):
            count, stops = min(options.get("max_gen_toks", _NEW_TOKENS), self._context // 2), options.get("until") or []
            stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
            prompts = [self.tok_encode(request.args[0])[count - self._context :] for request in alike]
            found = in_batches(self._answering, self._spec, prompts, [count] * len(prompts), stops, report_progress)
            for text in map(self._tokenizer.decode, found):
                answers.append(text[: min((text.index(stop) for stop in stops if stop in text), default=None)])
        return answers


@torch.no_grad()
def run_tasks(
    subject: Subject, checkpoint: Checkpoint, tasks: list[str], task_folder: Path | None, limit: int | None
) -> list[TaskResult]:
    manager, opened = _manager_with(tasks, task_folder), open_subject(subject, checkpoint)

    def results_of(logits: Callable[[list[Window]], LogitsOf], answering: Answering) -> dict[str, dict[str, Any]]:
        model = _HarnessModel(checkpoint, opened.context, logits, answering)
        with _loading_data():
            return simple_evaluate(model, tasks=tasks, task_manager=manager, limit=limit, log_samples=False)["results"]

    measured = results_of(opened.logits, opened.answers)
    reference = results_of(ReferenceLogits(checkpoint).once, reference_of(checkpoint).answers)
    return [
        TaskResult(
            task=task,
            metric=key.removesuffix(",none"),
            value=value,
            standard_error=_number(figures.get(key.replace(",", "_stderr,", 1))),
            float_value=reference[task][key],
        )
        for task, figures in measured.items()
        for key, value in figures.items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    ]


def describe_tasks(tasks: dict[str, TaskGate], folder: Path | None) -> list[Task]:
    """Load each task and its data, so that a mistake is found before the long work."""
    manager, described = _manager_with(list(tasks), folder), []
    for name, gate in tasks.items():
        with _loading_data():
            loaded = manager.load([name])
        leaves, group = loaded["tasks"], loaded["groups"].get(name)
        directions = {metric: up for task in leaves.values() for metric, up in task.higher_is_better().items()}
        own = (
            [each.metric for each in group.aggregate_metric_list or []]
            if group
            else list(directions) * (name in leaves)
        )
        if not own:
            raise InputError(f"{name} has no score of its own. Name its tasks instead: {', '.join(list(leaves)[:6])}.")
        if (metric := gate.metric or own[0]).partition(",")[0] not in own:
            raise InputError(f"{name} has no metric '{metric}'. {suggestion(metric, own)}")
        is_rising = directions.get(metric.partition(",")[0]) is not False
        digest = value_digest([metric, [_content_of(task, gate.limit) for _, task in sorted(leaves.items())]])
        described.append(Task(name=name, metric=metric, limit=gate.limit, higher_is_better=is_rising, digest=digest))
    return described


def score_tasks(
    out: Path,
    checkpoint: Checkpoint,
    tasks: TaskSet,
    context: int,
    model: Path,
    quantized: Path,
    simulation: Function | None,
) -> None:
    subject, scores = Subject.of(model, simulation, quantized, context), []
    for task in tasks.tasks:
        results = [
            r for r in run_tasks(subject, checkpoint, [task.name], tasks.folder, task.limit) if r.task == task.name
        ]
        # After a comma stands the filter that picked the answer out of the text.
        if not (result := next((r for r in results if task.metric in (r.metric, r.metric.partition(",")[0])), None)):
            advice = suggestion(task.metric, (r.metric for r in results))
            raise InputError(f"validation.tasks.{task.name}.metric: lm-eval gave no '{task.metric}'. {advice}")
        scores.append(TaskScore(**task.model_dump(), value=result.value, float_value=result.float_value))
    TaskScores(scores=scores).write(out / TASKS_FILE)


def _content_of(task: Any, limit: int | None) -> str:
    """Return a task's settings and rows, without the paths that they came from."""
    settings = {key: value for key, value in task.dump_config().items() if key not in ("dataset_kwargs", "metadata")}
    text = json.dumps([settings, list(islice(task.eval_docs, limit))], sort_keys=True, default=str)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


@contextlib.contextmanager
def _loading_data() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # what `datasets` raises, in several kinds
        raise UnreachableError(
            f"lm-eval could not load a task's data: {error}. Check the task and the network."
        ) from None


def _number(value: object) -> float | None:
    return value if isinstance(value, float) and isfinite(value) else None


def _manager_with(tasks: list[str], folder: Path | None) -> Any:
    # Reading lm-eval's thousands of own tasks is slow, so the user's folder is tried alone first.
    for with_defaults in (False, True):
        manager = TaskManager(include_path=folder and str(folder), include_defaults=with_defaults)
        if not (missing := [name for name in tasks if name not in manager.all_tasks]):
            return manager
    near = get_close_matches(missing[0], manager.all_tasks, n=3)
    advice = suggestion(missing[0], near) if near else "`lm-eval ls tasks` lists them, and a task folder adds more."
    raise InputError(f"lm-eval has no such task as '{missing[0]}'. {advice}")
