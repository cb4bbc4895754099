"""The end of a run in a DVC project."""

from pteline.errors import PtelineError
from pteline.pipeline.dvc_project import record_releases, recording_root
from pteline.pipeline.execution import Execution
from pteline.pipeline.summary import published_bundles


def is_to_record(execution: Execution) -> bool:
    return bool(recording_root(execution.request.config) and published_bundles(execution))


def record(execution: Execution) -> None:
    try:
        execution.recorded = record_releases(execution.request.config, published_bundles(execution))
    except (PtelineError, OSError) as error:
        execution.recorded = execution.explain(error)
