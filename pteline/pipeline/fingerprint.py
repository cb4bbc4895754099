"""The code and the library versions that a job's result depends on, found by following its imports."""

import ast
import threading
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

import pteline
from pteline.files import file_digest, value_digest

_PACKAGE = Path(pteline.__file__).parent
_SOURCES = (".py", ".jinja", ".yaml")
# The libraries that can change a result, by import name. Prefect, pydantic and the like cannot.
_LIBRARIES = (
    "PIL",
    "executorch",
    "jinja2",
    "matplotlib",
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
_PARSING = threading.Lock()  # Python 3.11 raises SystemError if two threads parse at once


def code_digest(module: str) -> str:
    """A digest of `module`, of every pteline module that it reaches, and of the templates named after them."""
    sources = [_source(name) for name in _reached(module)]
    paths = [path for source in sources if source for path in (source, *source.parent.glob(f"{source.stem}.*.jinja"))]
    return value_digest({path.relative_to(_PACKAGE).as_posix(): _cached_digest(path) for path in paths})


def package_digest() -> str:
    # `glob` follows the links to flows, tasks and configs only where it names a folder's level.
    paths = [path for depth in ("*", "*/*", "*/*/*") for path in _PACKAGE.glob(depth) if path.suffix in _SOURCES]
    return value_digest({path.relative_to(_PACKAGE).as_posix(): _cached_digest(path) for path in paths})


def library_versions(module: str | None = None) -> dict[str, str]:
    """Versions of the libraries that `module` reaches, or of all that matter."""
    reached = {name.partition(".")[0] for name in _reached(module)} if module else set(_LIBRARIES)
    return {name: _version(name) for name in (_DISTRIBUTIONS.get(name, name) for name in _LIBRARIES if name in reached)}


def slow_imports(module: str) -> list[str]:
    """Those that importing `module` makes, of the ones that take seconds and change nothing for other jobs."""
    reached = _reached(module, at_once=True)
    return [slow for slow in _SLOW if any(f"{name}.".startswith(f"{slow}.") for name in reached)]


@cache
def _reached(module: str, at_once: bool = False) -> frozenset[str]:
    seen, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += _imports(name, at_once)
    return frozenset(seen)


@cache
def _imports(module: str, at_once: bool) -> list[str]:
    source, names = _source(module), []
    with _PARSING:
        tree = ast.parse(source.read_bytes() if source else "")
    for node in tree.body if at_once else _statements(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements(child)


@cache
def _source(module: str) -> Path | None:
    package, *rest = module.split(".")
    path = _PACKAGE.joinpath(*rest)
    candidates = (path / "__init__.py", path.with_suffix(".py")) if package == "pteline" else ()
    return next((candidate for candidate in candidates if candidate.is_file()), None)


_cached_digest = cache(file_digest)
_version = cache(metadata.version)
