"""`pteline gc`."""

from pathlib import Path

from pteline.cli.terminal import Terminal, size
from pteline.store.garbage import collect_garbage
from pteline.store.workspace import Workspace


def free_space(terminal: Terminal, workspace: Path, everything: bool, dry_run: bool) -> int:
    collected = collect_garbage(Workspace(workspace), everything=everything, dry_run=dry_run)
    terminal.document(collected)
    if collected.in_use:
        terminal.say("A run is using this workspace, so nothing was removed. Try again when it has ended.")
    else:
        terminal.say(
            f"{'Would free' if dry_run else 'Freed'} {size(collected.freed_bytes)}: "
            f"{collected.removed_artifacts} artifacts go, {collected.kept_artifacts} stay."
        )
    return 0
