"""From what a config's `model` names to files on this machine."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from pteline.errors import InputError, as_named_error
from pteline.records import Settings

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_SMALL_FILES = ["config.json", "generation_config.json", "params.json", "adapter_config.json", "tokenizer*.json",
                "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "chat_template.j*"]  # fmt: skip
# A repository may hold its weights in several forms, and only the first that it has is downloaded.
_WEIGHT_FORMS = [
    ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"],
    ["consolidated.*"],
]


class ModelSource(Settings):
    source: str = Field(min_length=1)
    revision: str | None = None
    adapter: str | None = Field(default=None, min_length=1)
    params: str | None = Field(default=None, min_length=1)
    tokenizer: str | None = Field(default=None, min_length=1)

    @field_validator("source", "adapter", "params", "tokenizer")
    @classmethod
    def _absolute(cls, source: str | None, info: ValidationInfo) -> str | None:
        return source and absolute_source(source, info.context or Path.cwd())


def absolute_source(source: str, base: Path) -> str:
    """A hub id as it is, or an absolute path. A path that exists wins over a hub id spelled the same."""
    path = base / expanded(source)
    is_file_name = path.suffix in (".json", ".model", ".pth", ".pt", ".bin", ".safetensors")
    if "://" in source or (HUB_ID.fullmatch(source) and not path.exists() and not is_file_name):
        return source
    return str(path.resolve() if path.is_dir() else path.absolute())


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
        raise InputError(f"{key}: {source} is an address. Give a hub id such as owner/name, or a local path.")
    path = Path(source)
    if not path.is_absolute():
        folder = _download(source, revision, _SMALL_FILES, key)
        for patterns in _WEIGHT_FORMS if wants_weights(folder) else ():
            _download(source, folder.name, patterns, key)
            if any(any(folder.glob(pattern)) for pattern in patterns):
                break
        return folder
    if not path.exists():
        raise InputError(f"{key}: {path} does not exist. Give a path that does, or a hub id (owner/name).")
    if revision is not None:
        raise InputError(f"model.revision applies to hub models, but {path} is on this machine. Remove the key.")
    return path


def hub_refusal(error: Exception, key: str, repository: str) -> Exception:
    from huggingface_hub.errors import GatedRepoError

    causes: list[Any] = [error, error.__cause__]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return InputError(
            f"{key}: {repository} is gated. Accept its terms on its Hugging Face page, and run `hf auth login`."
        )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return as_named_error(error) or InputError(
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

    quieten_hub()
    try:
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*")
        )
    except Exception as error:  # the hub client lets errors of its HTTP library through
        raise hub_refusal(error, key, repository) from None
