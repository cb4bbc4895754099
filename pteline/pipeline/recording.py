"""The end of a run in a DVC project."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from pteline.errors import PtelineError
from pteline.pipeline.execution import Execution
from pteline.pipeline.summary import summarize
from pteline.request.dvc_project import record_releases, recording_root
from pteline.store.channels import standing_version
from pteline.store.entries import LATEST
from pteline.store.pulling import pull


def is_to_record(execution: Execution) -> bool:
    """Only `latest` is recorded, so that a trial reaches nobody through DVC."""
    is_wanted = execution.request.channel == LATEST and recording_root(execution.request.config)
    return bool(is_wanted) and any(target.bundle for target in summarize(execution).targets.values())


def record(execution: Execution) -> None:
    try:
        with standing_bundles(execution) as bundles:
            execution.recorded = record_releases(execution.request.config, bundles)
    except (PtelineError, OSError) as error:
        execution.recorded = execution.explain(error)


@contextlib.contextmanager
def standing_bundles(execution: Execution) -> Iterator[dict[str, Path]]:
    """Yield each published target's bundle or, if that was withdrawn or only repaired, the one that stands instead."""
    summaries, bundles = summarize(execution).targets, {}
    scratch = execution.request.workspace.scratch / uuid.uuid4().hex
    try:
        for target in execution.request.targets:
            if (built := summaries[target.name]).bundle and built.version:
                bundles[target.name] = built.bundle
                is_latest = execution.request.channel == LATEST
                if is_latest and (version := standing_version(target.releases, built.version)) != built.version:
                    entry = target.releases.find(version)
                    bundles[target.name] = scratch / target.name / entry.folder_name
                    pull(target.releases, entry, bundles[target.name])
        yield bundles
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
