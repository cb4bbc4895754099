"""A model as blocks of nodes. Needs no torch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Annotated, Any, Literal

from pteline.records import Record, Stored, UnlessNone

GRAPH_FILE = "graph.json"
TOKENS, POSITIONS = "tokens", "positions"  # a decoder's inputs, [1, tokens] and [tokens]
MEDIA = "media"  # an encoder's input, and the rows that it gave: a negative token n stands for row ~n
STATEFUL = ("delay", "delta_rule")
MIXERS = ("attention", *STATEFUL)  # no other operator mixes tokens


@dataclass(frozen=True)
class Part:
    """One thing with a weight. Its tensors are `<name>.weight` and, if it has one, `<name>.bias`."""

    name: str
    kind: Literal["embedding", "linear", "norm", "constant"]
    shape: tuple[int, ...]
    has_bias: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)


class Excerpt(Record):
    """Where a part lies in a tensor of transformers that has this shape, and what it is multiplied by."""

    shape: tuple[int, ...]
    view: tuple[int, ...] | None = None  # the axes that `spans` cuts, if they are not those of `shape`
    spans: tuple[tuple[int, int], ...]
    factor: float = 1.0


class Rope(Record):
    """Rotary position settings, under Hugging Face's names."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]
    rope_theta: float
    rotary_dim: int
    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    low_freq_factor: float
    high_freq_factor: float
    beta_fast: float
    beta_slow: float
    truncate: bool
    short_factor: tuple[float, ...]


class AttentionShape(Record):
    """The settings of an `attention` node, whose tensors end in [tokens, heads, size]."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None  # how many tokens a token sees, itself included
    slopes: tuple[float, ...] | None = None  # ALiBi: what each head takes off a score for each position of distance
    cap: float | None = None  # a soft cap on the scores
    is_causal: bool = True  # otherwise every position sees all, and there is no cache
    in_float64: bool = False  # how the interpreter computes scores that may be huge

    def within(self, context: int) -> "AttentionShape":
        """Return it without a window that hides nothing in this context."""
        return self.model_copy(update={"window": None}) if self.window and self.window >= context else self

    def slots(self, context: int, chunk: int) -> int:
        """Return how many tokens a cache must hold. A chunk is written before its first token reads its window."""
        return min(context, self.window + chunk) if self.window else context


class Node(Record):
    """One operator's result. `TorchOperators` defines what each operator computes."""

    name: str
    op: str
    inputs: list[str]
    shape: list[int]  # -n is n times the number of tokens, or in an encoder of tiles or chunks
    dtype: str = "float32"
    settings: dict[str, Any] = {}
    part: Part | None = None
    source: str | None = None  # the module of transformers that holds the part; of a constant, its tensor
    excerpt: Annotated[Excerpt | None, UnlessNone] = None

    @cached_property
    def attention(self) -> AttentionShape:
        return AttentionShape(**self.settings)

    @property
    def part_name(self) -> str:
        return self.part.name if self.part else ""

    @property
    def scope(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def token_axis(self) -> int:
        return self.shape.index(-1)

    def changed(self, **fields: Any) -> "Node":
        return Node(**dict(self) | fields)


class Block(Record):
    """What is in memory at one time. Its last node is its result. It may repeat an earlier block's weightless nodes."""

    name: str
    nodes: list[Node]

    @property
    def result(self) -> str:
        return self.nodes[-1].name


class Graph(Stored):
    """The first block embeds the input, the last gives the output, and each one between them is a layer."""

    format_version: int = 2
    blocks: list[Block]
    is_tied: bool = False  # the embedding and the head are one table
    is_rotated: bool = False  # its weights come in a basis that spreads outliers
    unruled: list[str] = []  # parts that no recipe speaks of

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return by_name(self.blocks)

    @property
    def nodes(self) -> list[Node]:
        return list(self.by_name.values())

    @property
    def layers(self) -> list[Block]:
        return self.blocks[1:-1]

    @property
    def result(self) -> str:
        return self.blocks[-1].result

    @property
    def width(self) -> int:
        """Return the size of a row of the result."""
        return self.by_name[self.result].shape[-1]

    @cached_property
    def parts(self) -> dict[str, Part]:
        return {node.part.name: node.part for node in self.nodes if node.part}

    @cached_property
    def parts_by_block(self) -> dict[str, list[Part]]:
        """Return the parts that each block stores. Of several blocks that use a part, the last does."""
        owners = {node.part: block.name for block in self.blocks for node in block.nodes if node.part}
        return {block.name: [part for part, owner in owners.items() if owner == block.name] for block in self.blocks}

    def blocks_around(self, layers: range) -> list[Block]:
        """Return these layers, with the block before the first of all and the one after the last of all."""
        return self.blocks[layers.start + bool(layers.start) : layers.stop + 1 + (layers.stop == len(self.layers))]

    def with_op(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    @cached_property
    def cache_owners(self) -> dict[str, Node]:
        """Return, for each attention by name, the first that reads the same keys. That one keeps the cache."""
        first = {node.inputs[1]: node for node in self.with_op("attention")[::-1]}
        return {node.name: first[node.inputs[1]] for node in self.with_op("attention")}

    @property
    def has_state(self) -> bool:
        return any(node.op in STATEFUL for node in self.nodes)

    def carried_into(self, index: int) -> list[str]:
        """Return the values of earlier blocks that this block or a later one reads. Past the last, the result."""
        wanted = {self.result: None}
        for block in reversed(self.blocks[index:]):
            for node in reversed(block.nodes):
                wanted.pop(node.name, None)
                wanted |= dict.fromkeys(node.inputs)
        return list(wanted)

    def rewritten(self, replace: Callable[[Node], Iterable[Node]]) -> "Graph":
        """Return it with other nodes, or none, in each node's place."""
        blocks = [Block(name=b.name, nodes=[new for node in b.nodes for new in replace(node)]) for b in self.blocks]
        return Graph(**dict(self) | {"blocks": blocks})


def by_name(blocks: Sequence[Block]) -> dict[str, Node]:
    """Return their nodes in order, with each repeated one once."""
    return {node.name: node for block in blocks for node in block.nodes}
