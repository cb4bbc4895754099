"""From what a config's `model` names to files on this machine."""

import posixpath
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from pteline.addresses import is_s3, s3_address
from pteline.errors import InputError, UnreachableError, as_named_error
from pteline.records import Settings, without_blanks

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_GIT_ADDRESS = re.compile(r"[a-z+]+://.*|[\w.-]+@[\w.-]+:.*")

SMALL_FILES = ["config.json", "generation_config.json", "params.json", "adapter_config.json", "tokenizer*.json",
               "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "chat_template.j*",
               "preprocessor_config.json", "processor_config.json", "tekken.json"]  # fmt: skip
# A repository may hold its weights in several forms, and only the first that it has is downloaded.
WEIGHT_FORMS = [
    ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"],
    ["consolidated.*"],
]
LOOSE_WEIGHTS = (".pth", ".pt", ".safetensors", ".gguf")

_PAUSES = (2, 20)  # in seconds

T = TypeVar("T")


class ModelSource(Settings):
    repo: str | None = Field(default=None, min_length=1)  # before `source`, whose meaning it changes
    source: str = Field(min_length=1)
    revision: str | None = None
    adapter: str | None = Field(default=None, min_length=1)
    params: str | None = Field(default=None, min_length=1)
    tokenizer: str | None = Field(default=None, min_length=1)
    template_options: dict[str, JsonValue] = {}

    @field_validator("template_options")
    @classmethod
    def _given_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return without_blanks(options)

    @field_validator("repo")
    @classmethod
    def _located(cls, repo: str | None, info: ValidationInfo) -> str | None:
        if repo is None or _GIT_ADDRESS.fullmatch(repo):
            return repo
        return str(((info.context or Path.cwd()) / expanded(repo)).resolve())

    @field_validator("source", "adapter", "params", "tokenizer")
    @classmethod
    def _absolute(cls, source: str | None, info: ValidationInfo) -> str | None:
        if source and info.field_name == "source" and info.data.get("repo"):
            return posixpath.normpath(f"/{source.lstrip('/')}")
        return source and absolute_source(source, info.context or Path.cwd())


def absolute_source(source: str, base: Path) -> str:
    """A hub id or an address, or else an absolute path. A path that exists wins over a hub id spelled the same."""
    if is_s3(source):
        return s3_address(source)
    path = base / expanded(source)
    is_file_name = path.suffix in (".json", ".model", ".pth", ".pt", ".bin", ".safetensors")
    if "://" in source or (HUB_ID.fullmatch(source) and not (path.exists() or is_file_name or is_unpulled(path))):
        return source
    return str(path.resolve() if path.is_dir() else path.absolute())


def hub_origin(folder: Path) -> tuple[str, str | None]:
    """Return the id and commit of a folder in the hub's cache, which is named after both; or else its path."""
    if folder.parent.name != "snapshots":
        return str(folder), None
    return folder.parents[1].name.removeprefix("models--").replace("--", "/", 1), folder.name


def dvc_root(path: Path) -> Path | None:
    """The DVC project that `path` is in. One outside the path's git repository does not count."""
    root = next((p for p in (path, *path.parents) if (p / ".dvc").is_dir() or (p / ".git").exists()), None)
    return root if root and (root / ".dvc").is_dir() else None


def is_unpulled(path: Path) -> bool:
    """Whether DVC tracks the path, or files in it, that are not in the working tree."""
    if path.exists():
        return any(not stub.with_suffix("").exists() for stub in path.glob("?*.dvc"))
    return is_tracked(path)


def is_tracked(path: Path) -> bool:
    """Whether DVC tracks the path, or a folder that it is in."""
    if not (root := dvc_root(path)):
        return False
    inside = [p for p in (path, *path.parents) if p != root and p.is_relative_to(root)]
    lock = (root / "dvc.lock").read_text(errors="replace") if (root / "dvc.lock").is_file() else ""
    return any(Path(f"{p}.dvc").is_file() or f"path: {p.relative_to(root).as_posix()}\n" in lock for p in inside)


def expanded(path: str) -> Path:
    """With `~` replaced, unless it is followed by no user's name."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)


def fetch(
    source: str,
    revision: str | None = None,
    key: str = "model.source",
    wants_weights: Callable[[Path], bool] = lambda folder: True,
) -> Path:
    """The file or folder that a result of `absolute_source` names, downloaded first if that is a hub id.

    `wants_weights` sees a hub model's small files, and may refuse it before the long download.
    """
    if "://" in source:
        raise InputError(f"{key}: {source} is an address. Give a hub id (owner/name), a path, or s3://bucket/folder.")
    path = Path(source)
    if not path.is_absolute():
        folder = _download(source, revision, SMALL_FILES, key)
        for patterns in WEIGHT_FORMS if wants_weights(folder) else ():
            _download(source, folder.name, patterns, key)
            if any(any(folder.glob(pattern)) for pattern in patterns):
                break
        return folder
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist. Give a path that does, or a hub id (owner/name).")
    if revision is not None:
        raise InputError(f"model.revision applies to the hub and to DVC, but {path} is in neither. Remove the key.")
    return path


def ask_hub(request: Callable[[], T], key: str, repository: str, pauses: Sequence[float] = _PAUSES) -> T:
    """Make a request, and again after each pause while the hub is overloaded or drops the connection."""
    import httpx

    quieten_hub()
    try:
        return request()
    except Exception as error:  # the hub client lets errors of its HTTP library through
        causes = (error, error.__cause__)
        statuses = [getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes]
        was_dropped = any(isinstance(cause, httpx.ReadError | httpx.RemoteProtocolError) for cause in causes)
        if not (pauses and (was_dropped or any(status == 429 or status >= 500 for status in statuses))):
            raise hub_refusal(error, key, repository) from None
    time.sleep(pauses[0])
    return ask_hub(request, key, repository, pauses[1:])


def hub_refusal(error: Exception, key: str, repository: str) -> Exception:
    from huggingface_hub.errors import GatedRepoError

    causes: list[Any] = [error, error.__cause__]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return UnreachableError(
            f"{key}: {repository} is gated. Accept its terms on its Hugging Face page, and run `hf auth login`."
        )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return as_named_error(error) or UnreachableError(
        f"{key}: {repository} is no path here, and the Hugging Face hub did not give it ({reason}). "
        "Check the name, the revision and the network; for a private one run `hf auth login`."
    )


def quieten_hub() -> None:
    from huggingface_hub.utils import logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.set_verbosity_error()
    disable_progress_bars()


def _download(repository: str, revision: str | None, patterns: Sequence[str], key: str) -> Path:
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, repository, revision=revision, allow_patterns=list(patterns))
    return Path(ask_hub(lambda: download(ignore_patterns="*/*"), key, repository))
