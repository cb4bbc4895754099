"""What must run before a model has a graph."""

from pteline.deferred import Job, deferred_imports
from pteline.model.reader import Checkpoint

with deferred_imports():
    from pteline.model.trace.job import trace_model


def describing(checkpoint: Checkpoint, context: int) -> Job | None:
    """Return the job whose result `Checkpoint.model` needs, if there is one."""
    return Job(trace_model, {"checkpoint": checkpoint, "context": context}) if checkpoint.spec.traced else None
