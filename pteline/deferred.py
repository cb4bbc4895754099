"""Naming a function without importing it. A job's imports take seconds, and belong in the child that runs it."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator


class Deferred:
    """Stands for a function or a class, and imports it when it is called."""

    def __init__(self, address: str) -> None:
        self.address = address

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return resolve_name(self.address)(*arguments, **named)


@dataclass(frozen=True)
class Job:
    """A function that fills a folder, with the settings that its result depends on."""

    function: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def with_settings(self, **more: Any) -> "Job":
        return Job(self.function, {**self.settings, **more})


def address_of(function: Callable[..., Any]) -> str:
    """Return `module:name`, by which another process finds it."""
    return function.address if isinstance(function, Deferred) else f"{function.__module__}:{function.__qualname__}"


# A field or an argument that crosses between processes.
Function = Annotated[
    Callable[..., Any],
    PlainValidator(lambda given: Deferred(given) if isinstance(given, str) else given),
    PlainSerializer(address_of),
]


@contextlib.contextmanager
def deferred_imports() -> Iterator[None]:
    """Make each `from module import name` in the block bind a `Deferred`. Static tools see an ordinary import."""
    caller, real = sys._getframe(2).f_globals, builtins.__import__

    def defer(module: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if scope is not caller:  # another thread's import
            return real(module, scope, local, fromlist, level)
        return SimpleNamespace(**{name: Deferred(f"{module}:{name}") for name in fromlist})

    builtins.__import__ = defer  # type: ignore[assignment]
    try:
        yield
    finally:
        builtins.__import__ = real
