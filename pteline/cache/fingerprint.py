"""The code and the library versions that can change a job's result."""

from functools import cache
from importlib import metadata

from pteline.cache.reachability import PACKAGE, Name, imported_by, reached_from
from pteline.files import file_digest, value_digest

_SOURCES = (".py", ".jinja", ".yaml")
# The libraries that can change a result, by import name. Prefect, pydantic and the like cannot.
_LIBRARIES = (
    "PIL",
    "executorch",
    "jinja2",
    "matplotlib",
    "numba",
    "pytorch_tokenizers",
    "safetensors",
    "soundfile",
    "soxr",
    "tokenizers",
    "torch",
    "torchao",
    "transformers",
)
_SLOW = ("torch", "executorch.exir", "executorch.backends.xnnpack.partition.xnnpack_partitioner")
_DISTRIBUTIONS = {"PIL": "pillow"}
_version = cache(metadata.version)


@cache
def code_digest(job: str) -> str:
    """Return a digest of the definitions that a job, `module:function`, can run. Comments are no part of it."""
    return value_digest({".".join(name): each.code for name, each in reached_from(_named(job)).items() if each.code})


def package_digest() -> str:
    # `glob` follows the links to flows, tasks and configs only where it names a folder's level.
    paths = [path for depth in ("*", "*/*", "*/*/*") for path in PACKAGE.glob(depth) if path.suffix in _SOURCES]
    return value_digest({path.relative_to(PACKAGE).as_posix(): file_digest(path) for path in paths})


@cache
def library_versions(job: str | None = None) -> dict[str, str]:
    """Return the versions of the libraries that a job can run, or of all that matter."""
    reached = {module.partition(".")[0] for module, _ in reached_from(_named(job))} if job else set(_LIBRARIES)
    return {name: _version(name) for name in (_DISTRIBUTIONS.get(name, name) for name in _LIBRARIES if name in reached)}


def slow_imports(functions: list[str]) -> list[str]:
    """Return those that a job makes, of the ones that take seconds and change nothing for other jobs."""
    imported = [module for function in functions for module in imported_by(_named(function)[0])]
    runs_transformers = ("transformers", "AutoModel") in reached_from(_named(functions[0]))
    slow = [slow for slow in _SLOW if any(f"{name}.".startswith(f"{slow}.") for name in imported)]
    return slow + ["transformers.modeling_utils"] * runs_transformers


def _named(job: str) -> Name:
    module, _, function = job.partition(":")
    return module, function
