"""Turns a language-model checkpoint into a verified on-device release.

The names in `__all__` are public, as docs/python.md describes them. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pteline.errors import (
    CrashError,
    DeadlineError,
    DiskFullError,
    GateError,
    InputError,
    LabError,
    OutOfMemoryError,
    PtelineError,
    UnavailableError,
)

if TYPE_CHECKING:
    from pteline import releases
    from pteline.api.exporting import Plan, Progress, Summary, plan, run
    from pteline.api.loading import LoadedModel, Output, load

__version__ = "0.1.0"

__all__ = [
    "CrashError",
    "DeadlineError",
    "DiskFullError",
    "GateError",
    "InputError",
    "LabError",
    "LoadedModel",
    "OutOfMemoryError",
    "Output",
    "Plan",
    "Progress",
    "PtelineError",
    "Summary",
    "UnavailableError",
    "__version__",
    "load",
    "plan",
    "releases",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import pteline` and every child process start at once."""
    if name == "releases":
        return import_module(".releases", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'pteline' has no attribute '{name}'")
    module = "loading" if name in ("LoadedModel", "Output", "load") else "exporting"
    return getattr(import_module(f".api.{module}", __name__), name)


def __dir__() -> list[str]:
    return __all__
