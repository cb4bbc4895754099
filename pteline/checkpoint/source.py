"""From `model.source` to a folder on this machine."""

import re
from pathlib import Path

from pteline.errors import InputError, as_named_error

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json",
              "chat_template.jinja", "model*.safetensors", "model.safetensors.index.json"]  # fmt: skip


def absolute_source(source: str, base: Path) -> str:
    """A hub id as it is, or an absolute path. A path that exists wins over a hub id spelled the same."""
    path = base / Path(source).expanduser()
    if "://" in source or (_HUB_ID.fullmatch(source) and not path.exists()):
        return source
    return str(path.resolve() if path.is_dir() else path.absolute())


def fetch(source: str, revision: str | None = None) -> Path:
    """The checkpoint's folder, downloaded first if `source`, a result of `absolute_source`, is a hub id."""
    if "://" in source:
        raise InputError(f"model.source: {source} is an address. Give a hub id such as owner/name, or a local folder.")
    path = Path(source)
    if not path.is_absolute():
        return _download(source, revision)
    if not path.exists():
        raise InputError(f"model.source: {path} does not exist. Give a checkpoint's folder, or a hub id (owner/name).")
    if revision is not None:
        raise InputError(f"model.revision applies to hub models, but {path} is on this machine. Remove the key.")
    if path.is_file() and path.name not in ("config.json", "model.safetensors", "model.safetensors.index.json"):
        raise InputError(
            f"model.source: {path} is a single file. Give a folder with config.json and model.safetensors."
        )
    return path.parent if path.is_file() else path


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.set_verbosity_error()
    disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=_HUB_FILES))
    except Exception as error:  # the hub client lets errors of its HTTP library through
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise as_named_error(error) or InputError(
            f"model.source: {repository} is no folder here, and the Hugging Face hub did not give it ({reason}). "
            "Check the name, the revision and the network; for a gated model run `hf auth login`."
        ) from None
