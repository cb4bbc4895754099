"""Failures that a user can act on. Each message names the cause and the fix."""

import difflib
import errno
from collections.abc import Iterable
from typing import Any


class PtelineError(Exception):
    exit_code = 1
    kind = "error"
    summary: Any = None  # of the run that it ended, from `Summary.raise_for_status`

    def __init__(self, message: str, is_passing: bool = False) -> None:
        super().__init__(message)
        self.is_passing = is_passing  # the same call may well succeed a little later


class InputError(PtelineError):
    exit_code = 2
    kind = "bad_input"


class UnreachableError(InputError):
    """A hub, bucket or repository did not give what was asked. That says nothing about the checkpoint."""


class GateError(PtelineError):
    exit_code = 3
    kind = "gate_failed"


class UnavailableError(PtelineError):
    """This machine lacks a backend's tools."""

    kind = "unavailable"


class DiskFullError(PtelineError):
    kind = "disk_full"


class OutOfMemoryError(PtelineError):
    kind = "out_of_memory"


class CrashError(PtelineError):
    kind = "crash"
    is_fault = False  # of native code, and no signal from outside


class DeadlineError(PtelineError):
    kind = "deadline"


class LabError(PtelineError):
    """A device, or what drives it, failed. That says nothing about the model."""

    kind = "lab"


def error_of_kind(kind: str, message: str, is_passing: bool = False) -> PtelineError:
    """Rebuild an error that crossed a process boundary."""
    classes = {cls.kind: cls for cls in PtelineError.__subclasses__()}
    return classes.get(kind, PtelineError)(message, is_passing)


def as_named_error(error: BaseException) -> PtelineError | None:
    """Recognise a full disk or exhausted memory, which native libraries report only in words."""
    if isinstance(error, PtelineError):
        return error
    text = str(error)
    out_of_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if out_of_space or "No space left on device" in text or "disk is full" in text:
        return disk_full(text)
    if "CUDA out of memory" in text:
        return OutOfMemoryError(
            "The GPU ran out of memory. Lower calibration.tokens, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return OutOfMemoryError("Out of memory. Close other programs or raise the target's num_sharding.")
    return None


def disk_full(detail: str) -> DiskFullError:
    return DiskFullError(
        f"The disk is full ({detail}). Finished steps are kept. Free some space, for example with `pteline gc`, "
        "or pass --workspace on another disk, and run again."
    )


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all."""
    spellings = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"Did you mean '{spellings[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(spellings.values())}."
