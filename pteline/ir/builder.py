"""Writing a `Graph` node by node. Needs no torch."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from pteline.ir.graph import Block, Excerpt, Node, Part


class Builder:
    """Names are relative to `scope`, and those of transformers' modules to `source_scope` unless they start with /."""

    def __init__(self, module_names: Mapping[str, str] | None = None) -> None:
        self.scope = self.source_scope = ""
        self.unruled: list[str] = []
        self._module_names = module_names or {}
        self._blocks: dict[str, dict[str, Node]] = {}
        self._nodes: dict[str, Node] = {}

    @property
    def blocks(self) -> list[Block]:
        return [Block(name=name, nodes=list(nodes.values())) for name, nodes in self._blocks.items()]

    def start_block(self, name: str) -> None:
        self._nodes = self._blocks[name] = {}
        self.scope = self.source_scope = ""

    def add(self, node: Node) -> Node:
        self._nodes[node.name] = node
        return node

    def earlier(self, name: str) -> Node:
        """Return a node of any block."""
        return next(nodes[name] for nodes in self._blocks.values() if name in nodes)

    def named(self, name: str, node: Node) -> Node:
        """Give the newest node another whole name. Its part keeps its own."""
        del self._nodes[node.name]
        return self.add(node.changed(name=name))

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Node:
        return self.add(Node(name=name, op="input", inputs=[], shape=shape, dtype=dtype))

    def op(self, op: str, name: str, *inputs: Node, shape: Sequence[int] | None = None, **settings: Any) -> Node:
        """Add a node without a weight. By default it is shaped like its first input."""
        names, shape = [each.name for each in inputs], shape or inputs[0].shape
        return self.add(Node(name=self._whole(name), op=op, inputs=names, shape=shape, settings=settings))

    def reshape(self, name: str, x: Node, *shape: int) -> Node:
        """The one size that is -1 is worked out."""
        dynamic = prod(x.shape) // -prod(shape)
        return self.op("reshape", name, x, shape=[dynamic if size == -1 else size for size in shape])

    def linear(
        self,
        name: str,
        x: Node,
        width: int,
        has_bias: bool = False,
        source: str | None = None,
        excerpt: Excerpt | None = None,
    ) -> Node:
        part = Part(self._whole(name), "linear", (width, x.shape[-1]), has_bias)
        return self.weighted("linear", part, [x], [*x.shape[:-1], width], source, excerpt)

    def rms_norm(
        self, name: str, x: Node, eps: float, source: str | None = None, excerpt: Excerpt | None = None
    ) -> Node:
        part = Part(self._whole(name), "norm", (x.shape[-1],))
        return self.weighted("rms_norm", part, [x], x.shape, source, excerpt, eps=eps)

    def embedding(
        self, name: str, tokens: Node, rows: int, width: int, source: str, excerpt: Excerpt | None = None
    ) -> Node:
        part = Part(self._whole(name), "embedding", (rows, width))
        return self.weighted("embedding", part, [tokens], [*tokens.shape, width], source, excerpt)

    def constant(self, name: str, width: int, source: str, excerpt: Excerpt | None = None) -> Node:
        return self.weighted("constant", Part(self._whole(name), "constant", (width,)), [], [width], source, excerpt)

    def weighted(
        self,
        op: str,
        part: Part,
        inputs: list[Node],
        shape: Sequence[int],
        source: str | None = None,
        excerpt: Excerpt | None = None,
        **settings: Any,
    ) -> Node:
        source = source and self._module_names.get(source, source)
        source = source and (source[1:] if source.startswith("/") else self.source_scope + source)
        fields = {"shape": shape, "settings": settings, "part": part, "source": source, "excerpt": excerpt}
        return self.add(Node(name=part.name, op=op, inputs=[each.name for each in inputs], **fields))

    def _whole(self, name: str) -> str:
        return f"{self.scope}.{name}" if self.scope else name
