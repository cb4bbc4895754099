"""Finding the patterns in a graph that quantization methods use. Needs no torch."""

from collections import defaultdict
from dataclasses import dataclass, field

from pteline.ir.graph import Graph, Node


@dataclass(frozen=True)
class Writer:
    """A linear whose result is added to the residual."""

    residual: str  # before it
    total: str  # and after it
    is_normed: bool  # a norm stands between the linear and the sum


@dataclass
class Residual:
    """Every part that touches the residual, by name."""

    readers: dict[str, str] = field(default_factory=dict)  # each linear, with any norm before it
    writers: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)  # whose rows are the first residual
    is_normed: bool = False  # norms scale each channel of what is added


class Structure:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._nodes = graph, graph.by_name
        self._places = {name: place for place, name in enumerate(graph.by_name)}
        self._users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._users[name].append(node)
        self.writers: dict[str, Writer] = {}  # by node
        self._residuals = [block.result for block in graph.blocks[:-1]]
        for node in graph.with_op("add"):
            self._follow_residual(node)

    def before(self, name: str, *through: str) -> Node:
        """Return what computes a value, looking through reshapes and these operators."""
        node = self._nodes[name]
        return self.before(node.inputs[0], *through) if node.op in ("reshape", *through) else node

    def after(self, node: Node) -> Node | None:
        """Return the only user of a node, looking through reshapes."""
        if len(users := self._users[node.name]) != 1:
            return None
        return self.after(users[0]) if users[0].op == "reshape" else users[0]

    def _follow_residual(self, total: Node) -> None:
        for residual, added in (total.inputs, total.inputs[::-1]):
            if residual in self._residuals or self.before(residual).name in self._residuals:
                self._residuals.append(total.name)
                last, linear = self.before(added), self.before(added, "rms_norm")
                is_alone = self.after(last) is total and (linear is last or self.after(linear) is last)
                is_later = self._places[linear.name] > self._places[residual]
                if linear.op == "linear" and is_alone and is_later and linear.shape[-1] == total.shape[-1]:
                    self.writers[linear.name] = Writer(residual, total.name, linear is not last)

    def residual(self) -> Residual | None:
        """Return the residual if only linears write it, and only linears read it, through an RMS norm or bare."""
        start, found = self.before(self.graph.blocks[0].result, "media"), Residual()
        if start.op not in ("embedding", "linear") or self.graph.is_rotated:
            return None
        (found.tables if start.op == "embedding" else found.writers).add(start.part_name)
        found.writers.update(self._nodes[name].part_name for name in self.writers)
        found.is_normed = any(writer.is_normed for writer in self.writers.values())
        totals = {writer.total for writer in self.writers.values()}
        for user in (user for name in self._residuals for user in self._users[name] if user.name not in totals):
            if user.op == "mul" and user.name in self._residuals and self._nodes[user.inputs[1]].shape == [1]:
                continue  # one factor for all channels
            norm, linears = ("", [user]) if user.op == "linear" else (user.part_name, self._users[user.name])
            if user.op not in ("rms_norm", "linear") or any(linear.op != "linear" for linear in linears):
                return None
            found.readers |= {linear.part_name: norm for linear in linears}
        return found if found.readers else None

    def values_and_outputs(self) -> list[tuple[str, str, int]]:
        """Return the parts that give and take each attention's values, and the size of a head's."""
        found = []
        for name in dict.fromkeys(node.inputs[2] for node in self.graph.with_op("attention")):
            values, readers = self.before(name), self._users[name]
            if values.op == "rms_norm" and not values.part:  # a rotation leaves a head's length alone
                values, is_alone = self.before(values.inputs[0]), self.after(self.before(values.inputs[0])) is values
            else:
                is_alone = self.after(values) is readers[0]
            outputs = [self.after(node) if node.op == "attention" else None for node in readers]
            if values.op == "linear" and is_alone and all(each and each.op == "linear" for each in outputs):
                found += [
                    (values.part_name, each.part_name, readers[0].attention.value_size) for each in outputs if each
                ]
        return found

    def queries_and_keys(self) -> dict[str, int]:
        """Return the parts that give them, each with the size of a head."""
        sizes = {name: n.attention.key_size for n in self.graph.with_op("attention") for name in n.inputs[:2]}
        linears = {name: self.before(name, "rope", "rms_norm") for name in sizes}
        return {linear.part_name: sizes[name] for name, linear in linears.items() if linear.op == "linear"}

    def keys_and_values(self) -> set[str]:
        """Return the parts that give them."""
        names = (name for node in self.graph.with_op("attention") for name in node.inputs[1:])
        return {self.before(name, "rope", "rms_norm").part_name for name in names}

    def gated_linears(self) -> dict[str, str]:
        """Return each part that takes a gated product, with the part that gives the product's second factor."""
        products = ((n, self.before(n.inputs[0])) for n in self.graph.with_op("linear") if n.inputs)
        found = ((n, product, self.before(product.inputs[1])) for n, product in products if product.op == "mul")
        return {
            down.part_name: up.part_name
            for down, product, up in found
            if up.op == "linear" and self.after(up) is product and self.after(product) is down
        }
