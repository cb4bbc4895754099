"""The folder that holds pteline's state, and who is using it."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from pteline.addresses import folder_for
from pteline.errors import InputError, as_named_error
from pteline.records import Stored
from pteline.store.artifacts import ArtifactStore, own_folders
from pteline.store.bundle import Bundle


def default_root() -> Path:
    return Path(os.environ.get("PTELINE_WORKSPACE") or ".pteline")


def root_or_default(given: str | os.PathLike[str] | None) -> Path:
    return default_root() if given is None else Path(given)


class Reference(Stored):
    """The artifact that a step of a pipeline used last, and the parts of its key."""

    key: str
    ingredients: dict[str, str]


class Kept(Stored):
    """The artifacts that one release needs to be run or scored on the host."""

    stand_ins: dict[str, str]


_HELD = contextlib.ExitStack()


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = folder_for("--workspace", root)
        self.artifacts = ArtifactStore(self.root / "artifacts")
        self.references = self.root / "references"
        self.releases = self.root / "releases"
        self.kept = self.root / "kept"
        self.lab_files = self.root / "lab"
        self.scratch = self.root / "scratch"
        self.unfinished = self.root / "unfinished"
        self.logs = self.root / "logs"
        self.prefect = self.root / "prefect"
        self.locks = self.root / "locks"

    @property
    def exists(self) -> bool:
        return (self.locks / "pteline").exists()

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def lock(self, name: str) -> FileLock:
        return FileLock(self.locks / f"{name}.lock")

    def new_log_folder(self) -> Path:
        folder = self.logs / f"{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def reference(self, name: str) -> Reference | None:
        try:
            return Reference.read(self.references / f"{name}.json")
        except (OSError, ValueError):
            return None

    def set_reference(self, name: str, reference: Reference) -> None:
        """Written in place: a torn reference reads as none, where a temporary file could outlive a kill."""
        if self.reference(name) != reference:
            path = self.references / f"{name}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            reference.write(path)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Held for the length of a run. Runs share it."""
        self._create()
        with self.alone() as is_alone:
            if is_alone:
                for folder in own_folders(self.scratch):  # left by a power cut
                    shutil.rmtree(folder, ignore_errors=True)
        with (self.locks / "pteline").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def hold(self) -> None:
        """In use until this process ends."""
        _HELD.enter_context(self.in_use())

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """Yields whether no run is live. If so, none starts until the block ends."""
        with (self.locks / "pteline").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_alone = True
            except BlockingIOError:
                is_alone = False
            yield is_alone

    def _create(self) -> None:
        # Clean-up deletes inside these folders, so they must be ours.
        cleaned = (self.scratch, self.unfinished, self.artifacts.root, self.logs, self.references, self.prefect)
        taken = [folder.name for folder in cleaned if folder.exists()]
        if taken and not self.exists:
            raise InputError(f"{self.root} is not a workspace but has a folder '{taken[0]}'. Pass another --workspace.")
        try:
            is_new = not self.root.exists()
            self.locks.mkdir(parents=True, exist_ok=True)
            (self.locks / "pteline").touch()
            if is_new:
                (self.root / ".gitignore").write_text("*\n")
        except OSError as error:
            raise as_named_error(error) or InputError(
                f"Cannot use {self.root} as the workspace: {error.strerror}. Pass another --workspace."
            ) from None


def find_stand_in(bundle: Bundle, role: str, workspace: Path) -> Path | None:
    """Looks in `workspace`, and in any workspace that the bundle lies in."""
    candidates = (Workspace(root) for root in (workspace, *bundle.folder.parents))
    found = (w.artifacts.find_content(bundle.manifest.stand_ins[role]) for w in candidates if w.exists)
    return next((artifact.folder for artifact in found if artifact), None)
