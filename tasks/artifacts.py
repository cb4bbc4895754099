"""Showing reports and figures in Prefect's UI. One key holds the history of each."""

import contextlib
import re
from collections.abc import Iterator

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact

from pteline.cache.step import Step
from pteline.device.tuning import TUNING_REPORT_FILES
from pteline.pipeline.execution import Execution
from pteline.pipeline.summary import Summary
from pteline.store.bundle import MARKDOWN_REPORT_FILE

_REPORTS = (MARKDOWN_REPORT_FILE, TUNING_REPORT_FILES[1])


def attach_report(execution: Execution, step: Step) -> None:
    if not (outcome := execution.outcomes.get(step.label)):
        return
    for file in (outcome.artifact.folder / name for name in _REPORTS if name in outcome.artifact.files):
        with _attaching(f"{execution.request.config.name}-{step.target}-{file.stem}") as key:
            create_markdown_artifact(file.read_text(encoding="utf-8"), key=key)


def attach_figures(summary: Summary) -> None:
    rows = [
        {
            "target": name,
            "status": target.status,
            "version": target.version,
            "MB": f"{metrics.size_bytes / 1e6:.1f}",
            "KL": f"{metrics.kl:.4f}",
            "perplexity": f"{metrics.perplexity:.2f}",
            "top-1": f"{metrics.top1:.1%}",
            **({} if metrics.pass_rate is None else {"pass rate": f"{metrics.pass_rate:.1%}"}),
            "scored": "in simulation" if metrics.simulated else "on the host",
        }
        for name, target in summary.targets.items()
        if (metrics := target.metrics)
    ]
    if rows:
        with _attaching(f"{summary.name}-figures") as key:
            create_table_artifact(rows, key=key)


def key_from(words: str) -> str:
    return re.sub(r"[^a-z0-9]", "-", words.lower())


@contextlib.contextmanager
def _attaching(words: str) -> Iterator[str]:
    try:
        yield key_from(words)
    except Exception as error:  # a gap in the history must not stop a release
        get_run_logger().warning("%s was not attached: %s", words, error)
