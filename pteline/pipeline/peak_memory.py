"""The memory that a run's processes take together."""

from collections.abc import Sequence

from pteline.cache.slots import machine_memory
from pteline.cache.step import Step
from pteline.errors import InputError
from pteline.request.resolving import Request

# The command, Prefect's server, and the libraries that the steps' processes share.
RESIDENT_BYTES = 650_000_000
JOB_BYTES = 150_000_000  # beside a step's tensors


def peak_bytes(request: Request, steps: Sequence[Step], jobs: int) -> int:
    alone = [JOB_BYTES + step.memory_bytes for step in steps if not _lowers_a_shard(step)]
    together = sorted((JOB_BYTES + step.memory_bytes for step in steps if _lowers_a_shard(step)), reverse=True)[:jobs]
    while together[1:] and RESIDENT_BYTES + sum(together) > (request.config.max_memory or float("inf")):
        together.pop()
    return RESIDENT_BYTES + max([sum(together), *alone])


def check_memory(request: Request, steps: Sequence[Step]) -> None:
    """Refuse a step that is past max_memory or, without that key, past all that this machine has."""
    largest, given = max(steps, key=lambda step: step.memory_bytes, default=None), request.config.max_memory
    limit = given or machine_memory()
    if largest and (needed := RESIDENT_BYTES + JOB_BYTES + largest.memory_bytes) > limit:
        fix = "Raise max_memory or --max-memory" if given else "Use a larger machine, or set max_memory to try anyway"
        fix += ", or use more shards" * _lowers_a_shard(largest)
        fix += ", or lower the effort or calibration.tokens" * (largest.stage == "quantize")
        fix += ", or lower max_seq_len or validation.tokens" * (largest.stage == "validate")
        raise InputError(
            f"max_memory: {largest.label} alone needs about {needed / 1e9:.1f} GB, and "
            f"{'the limit is' if given else 'this machine has'} {limit / 1e9:.1f} GB. {fix}."
        )


def _lowers_a_shard(step: Step) -> bool:
    return "shard" in step.needs
