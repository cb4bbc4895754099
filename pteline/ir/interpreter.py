"""The one walk through a graph. Its operators decide what a value is: a tensor, or a node of some compiler's graph."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pteline.ir.graph import Node

T = TypeVar("T")


class Operators:
    """A subclass has a method for each operator. It takes the node, and then the values of its inputs."""

    def __call__(self, node: Node, *inputs: Any) -> Any:
        return getattr(self, node.op)(node, *inputs)


def needed(nodes: Iterable[Node], wanted: Iterable[str], given: Collection[str] = ()) -> list[Node]:
    """Return the nodes between the given values and the wanted ones, in order."""
    missing, found = set(wanted), []
    for node in reversed(list(nodes)):
        if node.name in missing and node.name not in given:
            missing.update(node.inputs)
            found.append(node)
    return found[::-1]


def evaluate(
    nodes: Iterable[Node], given: Mapping[str, T], wanted: Sequence[str], operators: Callable[..., T]
) -> dict[str, T]:
    """Return the wanted values. Each other one is dropped after its last use."""
    values, todo = dict(given), needed(nodes, wanted, given)
    last_uses = {name: node for node in todo for name in node.inputs if name not in wanted}
    for node in todo:
        values[node.name] = operators(node, *(values[name] for name in node.inputs))
        for name in {name for name in node.inputs if last_uses.get(name) is node}:
            del values[name]
    return {name: values[name] for name in wanted}


def value_of(nodes: Iterable[Node], given: Mapping[str, T], name: str, operators: Callable[..., T]) -> T:
    return evaluate(nodes, given, [name], operators)[name]
