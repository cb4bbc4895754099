"""`pteline eval`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pteline.backends import BACKENDS, check_runnable
from pteline.checkpoint.source import ModelSource
from pteline.cli.terminal import Terminal, size
from pteline.config import ValidationConfig
from pteline.deferred import deferred_imports
from pteline.documents import describe_problems, read_text
from pteline.errors import InputError
from pteline.evaluation.examples import Examples, Graded, pass_rate, read_examples
from pteline.evaluation.measurements import Score, Simulation, Subject, TaskResult
from pteline.model.reader import Checkpoint
from pteline.process.isolated import run_isolated
from pteline.quant.windows import cut
from pteline.request.task_plans import examples_data
from pteline.runtime.program import check_is_program
from pteline.sources.fetching import read_source
from pteline.sources.float_models import float_model
from pteline.store.bundle import MODEL_FILE, Bundle, TaskScore, task_figures
from pteline.store.releases import find_bundle
from pteline.store.workspace import Workspace, find_stand_in

with deferred_imports():
    from pteline.evaluation.harness import run_tasks
    from pteline.evaluation.replying import grade_examples
    from pteline.evaluation.yardstick import score_text

# No tokenizer averages more characters a token, so the rest of a long file need not be tokenized.
_CHARACTERS_PER_TOKEN = 32
_FAILURES = 10  # shown; JSON has all


@dataclass(frozen=True)
class Exam:
    text: Path | None
    windows: int
    window_tokens: int
    tasks: list[str]
    task_folder: Path | None
    limit: int | None
    examples: list[str]
    match: str | None


def evaluate_bundle(
    terminal: Terminal, workspace: Path, path: Path, source: str | None, adapter: str | None, exam: Exam
) -> int:
    _check(exam)
    wanted = exam.windows * exam.window_tokens
    content = read_text(exam.text)[: wanted * _CHARACTERS_PER_TOKEN] if exam.text else ""
    subject, checkpoint, made_with = _subject(path, source, adapter, workspace)
    examples = _examples(exam, made_with, checkpoint)
    tokens = checkpoint.tokenizer().encode(content)[:wanted]
    if exam.text:
        cut(tokens, exam.window_tokens)  # refuses a text that is too short

    def run(label: str, function: Callable[..., Any], **arguments: object) -> Any:
        with terminal.progress() as bars:
            arguments |= {"subject": subject, "checkpoint": checkpoint}
            return run_isolated("eval", function, arguments, bars.follower(label))

    results, score, graded = [], None, []
    if examples:
        graded = list(map(Graded.model_validate, run("answering", grade_examples, examples=examples)))
    if exam.tasks:  # first, since a task's name or data may be at fault
        folder = exam.task_folder and exam.task_folder.absolute()
        found = run("lm-eval", run_tasks, tasks=exam.tasks, task_folder=folder, limit=exam.limit)
        results = [TaskResult.model_validate(result) for result in found]
    if exam.text:
        score = Score.model_validate(
            run("scoring", score_text, tokens=tokens, window_tokens=exam.window_tokens, count=exam.windows)
        )
    _show(terminal, subject, score, results, pass_rate(examples, graded) if examples else None, graded)
    return 0


def _check(exam: Exam) -> None:
    if not (exam.text or exam.tasks or exam.examples):
        raise InputError("Give --text FILE to score on, --examples FILE to answer, or --task NAME for an lm-eval task.")
    if exam.match and not exam.examples:
        raise InputError("--match is for examples. Add --examples FILE.")
    if not exam.tasks and (exam.task_folder or exam.limit):
        raise InputError("--task-folder and --limit are for lm-eval. Add --task NAME; for a text, use --windows.")
    if exam.task_folder and not exam.task_folder.is_dir():
        raise InputError(f"--task-folder: {exam.task_folder} is not a folder. Give the one with the task's YAML file.")
    if exam.tasks and not find_spec("lm_eval"):
        raise InputError("--task needs lm-eval. Install pteline with its `lm-eval` extra.")


def _examples(exam: Exam, made_with: dict[str, Any], checkpoint: Checkpoint) -> Examples | None:
    """`made_with` is the release's `validation`, which says how its examples were read."""
    settings = {key: made_with.get(key) for key in ("columns", "match", "max_new_tokens")}
    settings |= {"examples": exam.examples, "match": exam.match or settings["match"]}
    try:
        validation = ValidationConfig.model_validate(settings, context=Path.cwd())
    except ValidationError as error:
        raise InputError(f"--examples: {describe_problems(error, ValidationConfig)[0].partition(': ')[2]}") from None
    if not (data := examples_data(validation, checkpoint.spec.medium)):
        return None
    return read_examples(data, checkpoint.tokenizer(), validation.match or "exact", validation.max_new_tokens)


def _subject(
    path: Path, source: str | None, adapter: str | None, workspace: Path
) -> tuple[Subject, Checkpoint, dict[str, Any]]:
    if path.is_file() and source:
        check_is_program(path)
        checkpoint, _ = read_source(ModelSource(source=source, adapter=adapter), Workspace(workspace), to_export=False)
        return Subject(model=path.absolute()), checkpoint, {}
    bundle, simulation = find_bundle(path), None
    checkpoint, options = float_model(bundle, source, adapter, workspace), bundle.manifest.options
    if job := BACKENDS[options["backend"]].simulation:
        quantized = _quantized_weights(bundle, workspace)
        simulation = Simulation(function=job.function, quantized=quantized, context=options["max_seq_len"])
    else:
        check_runnable(bundle.manifest)
    return (
        Subject(model=bundle.folder / MODEL_FILE, simulation=simulation),
        checkpoint,
        bundle.manifest.config["validation"],
    )


def _show(
    terminal: Terminal,
    subject: Subject,
    score: Score | None,
    results: list[TaskResult],
    rate: TaskScore | None,
    graded: list[Graded],
) -> None:
    file_bytes, is_simulated = subject.model.stat().st_size, bool(subject.simulation)
    tasks = [result.model_dump(mode="json") for result in results]
    figures = score.model_dump(mode="json") if score else {}
    failures = [each for each in graded if not each.passed]
    if rate:
        figures |= task_figures([rate]) | {"failures": list(map(_failure, failures))}
    terminal.document(figures | {"size_bytes": file_bytes, "simulated": is_simulated, "tasks": tasks})
    rows = [
        ("scored", "the simulation, since this machine only emulates the file" if is_simulated else "the file itself"),
        ("file", size(file_bytes)),
    ]
    if score:
        perplexity = f"{score.perplexity:.2f} ± {score.perplexity_standard_error:.2f}"
        rows += [
            ("KL to the float model", f"{score.kl:.4f} ± {score.kl_standard_error:.4f} nats a token"),
            ("", f"median {score.kl_median:.4f}, 99th percentile {score.kl_99th_percentile:.3f}"),
            ("perplexity", f"{perplexity}, against {score.reference_perplexity:.2f} in float"),
            ("", f"a ratio of {score.ppl_ratio:.3f} ± {score.ppl_ratio_standard_error:.3f}"),
            ("top-1 agreement", f"{100 * score.top1:.1f} ± {score.top1_standard_error:.1%}"),
            ("tokens scored", str(score.tokens)),
        ]
    if rate:
        rows.append(
            ("pass rate", f"{rate.value:.1%} of {len(graded)} examples, against {rate.float_value:.1%} in float")
        )
        rows += [(each.place, f"expected {each.expected!r}, got {each.answer.text!r}") for each in failures[:_FAILURES]]
    for result in results:
        spread = "" if result.standard_error is None else f" ± {result.standard_error:.4f}"
        rows.append(
            (
                f"{result.task}, {result.metric}",
                f"{result.value:.4f}{spread}, against {result.float_value:.4f} in float",
            )
        )
    terminal.table(["", ""], rows)


def _failure(graded: Graded) -> dict[str, object]:
    answer = graded.answer.model_dump(include={"prompt", "text", "float_text"})
    return graded.model_dump(include={"place", "expected", "float_passed"}) | answer


def _quantized_weights(bundle: Bundle, workspace: Path) -> Path:
    if quantized := find_stand_in(bundle, "quantized", workspace):
        return quantized
    raise InputError(
        f"This bundle is scored in simulation, and its quantized weights are not in {workspace}. "
        "Pass the --workspace that built it, or run `pteline stage quantize` on its config."
    )
