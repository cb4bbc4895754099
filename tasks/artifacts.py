"""Showing a target's report in Prefect's UI."""

import re

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from pteline.store.bundle import MARKDOWN_REPORT_FILE
from pteline.tasks.stages import Piece


def attach_report(piece: Piece) -> None:
    """Called from the flow, since a reused task has no body to do it in. One key holds a target's history."""
    artifact = piece.outcome.artifact
    if MARKDOWN_REPORT_FILE not in artifact.files:
        return
    key = re.sub(r"[^a-z0-9]", "-", f"{piece.execution.request.config.name}-{piece.step.target}-report".lower())
    try:
        create_markdown_artifact((artifact.folder / MARKDOWN_REPORT_FILE).read_text(encoding="utf-8"), key=key)
    except Exception as error:  # a gap in the history must not stop a release
        get_run_logger().warning("The report was not attached: %s", error)
