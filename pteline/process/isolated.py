"""Running a command's native work in a child process, away from the terminal."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pteline.errors import InputError
from pteline.process.child import Call, run_in_child
from pteline.process.progress import Listener

_DEADLINE_SECONDS = 24 * 3600  # the user is watching, and asked for this much work


def run_isolated(
    label: str, function: Callable[..., Any], arguments: dict[str, Any], listener: Listener | None = None
) -> Any:
    """Its log is kept only if a failure points to it."""
    folder = Path(tempfile.mkdtemp(prefix="pteline-"))
    try:
        finished = run_in_child(Call(label, function, arguments, folder / "log", _DEADLINE_SECONDS), listener)
    except (InputError, KeyboardInterrupt):
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)
    return finished.result
