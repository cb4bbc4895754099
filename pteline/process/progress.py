"""How a job tells its parent what it is doing. Outside a child process these calls do nothing."""

from collections.abc import Callable
from typing import Any

Listener = Callable[[dict[str, Any]], None]
_listeners: list[Listener] = []


def add_listener(listener: Listener) -> None:
    _listeners.append(listener)


def report_progress(done: int, total: int) -> None:
    report({"done": done, "total": total})


def report_text(text: str) -> None:
    report({"text": text})


def report(message: dict[str, Any]) -> None:
    for listener in _listeners:
        listener(message)
