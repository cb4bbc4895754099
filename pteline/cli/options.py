"""The options that every command takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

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
