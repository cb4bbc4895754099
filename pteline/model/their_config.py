"""A config as transformers reads it, with its defaults filled in and none of the checkpoint's code."""

import contextlib
import copy
import logging
import re
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def quiet_imports() -> Iterator[None]:
    """Transformers' models and processors import torchao, which complains of kernels for GPUs."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def transformers_config(content: dict[str, Any]) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.AutoConfig.for_model(**_without_code(copy.deepcopy(content)))


def _without_code(content: dict[str, Any]) -> dict[str, Any]:
    """These keys can name code to fetch and run."""
    return {
        key: _without_code(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in content.items()
        if not re.search("^_|auto_map|implementation", key)
    }
