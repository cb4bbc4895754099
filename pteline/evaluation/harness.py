"""Running lm-eval's tasks on a bundle, and on its float model beside it. lm-eval is an optional extra."""

from collections.abc import Callable
from difflib import get_close_matches
from itertools import groupby
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.errors import InputError, suggestion
from pteline.evaluation.logits import LogitsOf, ReferenceLogits
from pteline.evaluation.measurements import Subject, TaskResult
from pteline.evaluation.metrics import Window
from pteline.evaluation.subject import open_subject
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of
from pteline.process.progress import report_progress
from pteline.runtime.generation import Sampling, generate

_BATCH = 16  # requests for each pass over the weights
_NEW_TOKENS = 256

Continue = Callable[[list[list[int]], int, list[str]], list[str]]


class _HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self, tokenizer: Tokenizer, context: int, logits: Callable[[list[Window]], LogitsOf], continued: Continue
    ) -> None:
        super().__init__()
        self._tokenizer, self._context, self._logits, self._continued = tokenizer, context, logits, continued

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
            for start in range(0, len(prompts), _BATCH):
                report_progress(start, len(prompts))
                for text in self._continued(prompts[start : start + _BATCH], count, stops):
                    answers.append(text[: min((text.index(stop) for stop in stops if stop in text), default=None)])
        return answers


@torch.no_grad()
def run_tasks(
    subject: Subject, checkpoint: Checkpoint, tasks: list[str], task_folder: Path | None, limit: int | None
) -> list[TaskResult]:
    manager, tokenizer = _manager_with(tasks, task_folder), checkpoint.tokenizer()
    opened = open_subject(subject, checkpoint)

    def ours(prompts: list[list[int]], count: int, stops: list[str]) -> list[str]:
        if opened.session is None:
            raise InputError("This bundle is scored in simulation, which cannot generate. Pick a task with choices.")
        sampling = Sampling(max_new_tokens=count, stop_texts=stops)
        return [generate(opened.session, tokenizer, prompt, sampling).text for prompt in prompts]

    def theirs(prompts: list[list[int]], count: int, stops: list[str]) -> list[str]:
        return [tokenizer.decode(tokens) for tokens in reference_of(checkpoint).answers(prompts, count, stops)]

    def results_of(logits: Callable[[list[Window]], LogitsOf], continued: Continue) -> dict[str, dict[str, Any]]:
        model = _HarnessModel(tokenizer, opened.context, logits, continued)
        try:
            return simple_evaluate(model, tasks=tasks, task_manager=manager, limit=limit, log_samples=False)["results"]
        except OSError as error:  # what `datasets` raises, in several kinds
            raise InputError(
                f"lm-eval could not load a task's data: {error}. Check the task and the network."
            ) from None

    measured = results_of(opened.logits, ours)
    reference = results_of(ReferenceLogits(checkpoint).once, theirs)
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


def _number(value: object) -> float | None:
    return value if isinstance(value, float) and isfinite(value) else None


def _manager_with(tasks: list[str], folder: Path | None) -> Any:
    # Reading lm-eval's thousands of own tasks is slow, so the user's folder is tried alone first.
    for with_defaults in (False, True):
        manager = TaskManager(include_path=folder and str(folder), include_defaults=with_defaults)
        if not (missing := [name for name in tasks if name not in manager.all_tasks]):
            return manager
    near = get_close_matches(missing[0], manager.all_tasks, n=3)
    advice = suggestion(missing[0], near) if near else "`lm-eval ls tasks` lists them, and --task-folder adds your own."
    raise InputError(f"--task {missing[0]}: lm-eval has no such task. {advice}")
