"""Where quantize keeps its finished blocks, so that a run that was stopped goes on after the last."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map

from pteline.files import damaged_files, file_digest, link_or_copy
from pteline.records import Stored

_PROGRESS_FILE = "progress.json"


class _Progress(Stored):
    errors: dict[str, float]  # of the finished blocks, in order
    files: dict[str, str]  # digests, the state's among them


@dataclass
class FinishedBlocks:
    """With no `folder`, nothing is kept."""

    folder: Path | None
    errors: dict[str, float] = field(default_factory=dict)
    _files: dict[str, str] = field(default_factory=dict)

    def resume(self, out: Path) -> dict[str, Any]:
        """Put the blocks that are there into `out`, and return the state after them. A damaged set counts as none."""
        progress = None
        with contextlib.suppress(OSError, ValueError):
            progress = self.folder and _Progress.read(self.folder / _PROGRESS_FILE)
        if not self.folder or not progress or damaged_files(self.folder, progress.files):
            return {}
        self.errors, self._files = dict(progress.errors), dict(progress.files)
        for name in self.errors:
            link_or_copy(self.folder / block_file(name), out / block_file(name))
        return torch.load(self.folder / self._state_file)

    def add(self, out: Path, block: str, error: float, state: dict[str, Any]) -> None:
        outdated, self.errors[block] = self._state_file, error
        if self.folder is None:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / block_file(block)).unlink(missing_ok=True)
        link_or_copy(out / block_file(block), self.folder / block_file(block))
        with (self.folder / self._state_file).open("wb") as file:  # given a path, torch hides that a disk is full
            torch.save(tree_map(lambda x: x.cpu(), state), file)
        self._files.pop(outdated, None)
        self._files |= {name: file_digest(self.folder / name) for name in (block_file(block), self._state_file)}
        _Progress(errors=self.errors, files=self._files).write(self.folder / _PROGRESS_FILE)
        (self.folder / outdated).unlink(missing_ok=True)

    @property
    def _state_file(self) -> str:
        return f"state-{len(self.errors)}"


def block_file(name: str) -> str:
    return f"{name}.safetensors"
