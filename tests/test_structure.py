"""What import-linter cannot hold the source to."""

import ast
import re
import sys
from collections import Counter

from project import ROOT
from pteline.deferred import Deferred, deferred_imports

SOURCES = {path: path.read_text() for folder in ("pteline", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")}


def files_with(pattern):
    return [str(path.relative_to(ROOT)) for path, source in SOURCES.items() if re.search(pattern, source)]


def test_only_the_model_package_asks_where_a_graph_came_from():
    assert all(name.startswith("pteline/model/") for name in files_with(r"\.traced\b|spec\.encoder\b"))


def test_no_function_is_named_by_a_string():
    assert files_with(r"[\"'](pteline\.|\{\w+\}\.?)[\w.]*:\w+[\"']") == []


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, SOURCES.values())
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


with deferred_imports():
    from colorsys import rgb_to_hls as deferred_function


def test_a_deferred_import_is_made_by_the_first_call(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert isinstance(deferred_function, Deferred) and "colorsys" not in sys.modules
    assert deferred_function(1, 0, 0) == (0, 0.5, 1) and "colorsys" in sys.modules
