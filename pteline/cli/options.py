"""The options that every command takes."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from pteline.cli.terminal import Terminal

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
WorkspacePath = Annotated[
    Path | None, typer.Option("--workspace", help="Where state is kept. Default: $PTELINE_WORKSPACE or ./.pteline")
]


@dataclass
class Shared:
    """`--json` and `--workspace` may stand before the command or after it."""

    terminal: Terminal
    workspace: Path

    def given(self, as_json: bool, workspace: Path | None) -> "Shared":
        self.terminal.as_json |= as_json
        self.workspace = workspace or self.workspace
        return self


def command(app: typer.Typer, name: str | None = None) -> Callable[[Callable[..., int]], None]:
    """Register a function that takes a `Shared` first, as a command that also has those two options."""

    def register(function: Callable[..., int]) -> None:
        def run(context: typer.Context, as_json: Json = False, workspace: WorkspacePath = None, **own: Any) -> int:
            return function(context.obj.given(as_json, workspace), **own)

        context, *common, _ = signature(run).parameters.values()
        _, *own = signature(function).parameters.values()
        run.__signature__ = Signature([context, *own, *common])  # type: ignore[attr-defined]
        run.__annotations__ |= function.__annotations__
        app.command(name or function.__name__, help=function.__doc__)(run)

    return register
