"""Finding the definitions that a function can run, by following names through the source. Nothing is imported."""

import ast
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]

Name = tuple[str, str]  # a module, and a name in it; EVERYTHING for the whole module

EVERYTHING, ON_IMPORT = "*", "_"
_RECORDS = {"Record", "Stored", "Settings"}
_CALLED_BY_NAME = {"property", "cached_property", "classmethod", "staticmethod"}
_PARSING = threading.Lock()  # Python 3.11 raises SystemError if two threads parse at once


@dataclass
class Definition:
    code: str = ""  # with no comment or docstring
    uses: list[Name] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    methods: list[str] = field(default_factory=list)  # of a record; each counts only where something names it


@cache
def reached_from(function: Name) -> dict[Name, Definition]:
    """Return what it can run. A name in another package has an empty definition.

    Every job takes a Checkpoint, so a record's methods are followed one by one. Any other class counts whole, since a
    library may call its methods.
    """
    found, pending = dict[Name, Definition](), [function]
    attributes, unnamed = set[str](), list[Name]()
    while pending:
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = definition = definitions_in(name[0]).get(name[1]) or Definition()
                pending += [*definition.uses, (name[0], ON_IMPORT)]
                attributes |= definition.attributes
                unnamed += [(name[0], method) for method in definition.methods]
        pending = [name for name in unnamed if name[1].partition(".")[2] in attributes and name not in found]
    return found


@cache
def imported_by(module: str) -> frozenset[str]:
    """Return the modules that importing this one imports at once."""
    seen, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            bound = [origin for node in _tree(name).body for _, origin in _bindings(node)]
            pending += [each for origin in bound for each in (origin[0], ".".join(origin))]
    return frozenset(seen)


@cache
def definitions_in(module: str) -> dict[str, Definition]:
    found: dict[str, Definition] = defaultdict(Definition)

    def define(name: str, node: ast.AST) -> None:
        found[name].code += ast.unparse(node) + "\n"
        for inner in ast.walk(node):
            found[name].uses += [origin for _, origin in _bindings(inner)]
            if isinstance(inner, ast.Name):
                found[name].uses.append((module, inner.id))
            elif isinstance(inner, ast.Attribute):
                found[name].attributes.add(inner.attr)
            elif isinstance(inner, ast.Constant) and isinstance(text := inner.value, str) and text.isidentifier():
                found[name].uses.append((module, text))  # a type that is defined later
                found[name].attributes.add(text)  # or an argument of getattr
            elif isinstance(inner, ast.Call) and getattr(inner.func, "id", None) == "import_module":
                found[name].uses += [(str(a.value), EVERYTHING) for a in inner.args if isinstance(a, ast.Constant)]

    for node in _top_level(_tree(module)):
        if bindings := _bindings(node):
            for name, origin in bindings:
                found[name].uses.append(origin)
        elif isinstance(node, ast.ClassDef) and _RECORDS & {ast.unparse(base) for base in node.bases}:
            methods = [inner for inner in node.body if isinstance(inner, ast.FunctionDef) and _is_called_by_name(inner)]
            found[node.name].methods = [f"{node.name}.{method.name}" for method in methods]
            for name, method in zip(found[node.name].methods, methods, strict=True):
                define(name, method)
            (rest := copy(node)).body = [inner for inner in node.body if inner not in methods] or [ast.Pass()]
            define(node.name, rest)
        else:
            for name in _names_bound(node) or [ON_IMPORT]:
                define(name, node)
    source = _source(module)
    for template in sorted(source.parent.glob(f"{source.stem}.*.jinja")) if source else ():
        found[ON_IMPORT].code += (text := re.sub(r"(?s)\{#.*?#\}", "", template.read_text(encoding="utf-8")))
        found[ON_IMPORT].attributes.update(re.findall(r"\.(\w+)", text))
    found[EVERYTHING].uses = [(module, name) for name in found if "." not in name]
    if source and source.stem == "__init__" and source.parent != PACKAGE:  # its modules are found by their names
        found[EVERYTHING].uses += [(f"{module}.{path.stem}", EVERYTHING) for path in source.parent.glob("[!_]*.py")]
    return dict(found)


def _bindings(node: ast.AST) -> list[tuple[str, Name]]:
    """Return the names that an import binds, each with what it stands for."""
    if isinstance(node, ast.Import):
        return [(alias.asname or alias.name.partition(".")[0], (alias.name, EVERYTHING)) for alias in node.names]
    if not (isinstance(node, ast.ImportFrom) and node.module):
        return []
    return [
        (
            a.asname or a.name,
            (inner, EVERYTHING) if _source(inner := f"{node.module}.{a.name}") else (node.module, a.name),
        )
        for a in node.names
    ]


def _top_level(tree: ast.Module) -> Iterator[ast.stmt]:
    for node in tree.body:
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        yield from (
            node.body
            if isinstance(node, ast.If | ast.With) and (is_for_types or isinstance(node, ast.With))
            else [node]
        )


def _names_bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        is_registered = any("register" in ast.unparse(decorator) for decorator in node.decorator_list)
        return [node.name, *[ON_IMPORT] * is_registered]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    names = (inner for target in targets for inner in ast.walk(target) if isinstance(inner, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _is_called_by_name(method: ast.FunctionDef) -> bool:
    """Whether only our own code calls it. pydantic calls validators and hooks."""
    is_hook = method.name.startswith(("__", "model_"))
    return not is_hook and all(ast.unparse(decorator) in _CALLED_BY_NAME for decorator in method.decorator_list)


@cache
def _tree(module: str) -> ast.Module:
    with _PARSING:
        tree = ast.parse(source.read_bytes() if (source := _source(module)) else "")
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node, False) is not None:
            node.body = node.body[1:] or ([] if node is tree else [ast.Pass()])
    return tree


@cache
def _source(module: str) -> Path | None:
    package, *rest = module.split(".")
    path = PACKAGE.joinpath(*rest)
    candidates = (path / "__init__.py", path.with_suffix(".py")) if package == "pteline" else ()
    return next((candidate for candidate in candidates if candidate.is_file()), None)
