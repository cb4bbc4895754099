"""What a stage's function is given first."""

from collections.abc import Callable
from typing import Any, Protocol

from pteline.cache.step import Result, Step
from pteline.request.resolving import Request


class Run(Protocol):
    """A real run builds each step or reuses its artifact. A plan only looks."""

    request: Request
    dispatch: Callable[..., Any] | None  # sends an order to a lab, where there is a server to meet on

    def build(self, step: Step) -> Result: ...
