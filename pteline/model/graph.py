"""A decoder as a list of operations that treat each token alone, and attention between them. Needs no torch."""

from typing import Any, Literal

from pteline.model.spec import ModelSpec
from pteline.records import Record, Stored

GRAPH_FILE = "graph.json"
GRAPH_WEIGHTS = "weights"  # the one block that holds them all

Op = Literal[
    "tokens", "positions", "constant", "embedding", "linear", "attention", "last",
    "reshape", "permute", "slice", "cat", "pad", "gather", "cast",
    "add", "sub", "mul", "div", "pow", "matmul", "mean", "layer_norm", "clamp",
    "neg", "sqrt", "rsqrt", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "silu", "gelu", "gelu_tanh",
]  # fmt: skip


class AttentionShape(Record):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None  # how many tokens a token sees, itself included
    slopes: tuple[float, ...] | None = None  # ALiBi: what each head takes off a score for each position of distance


class Node(Record):
    """A constant, an embedding or a linear is named after its weight, unless its setting `part` names another's.

    `attention` takes and gives [tokens, heads, size]. `last` keeps the rows of each sequence's last token, or all.
    """

    name: str
    op: Op
    inputs: list[str]
    shape: list[int]  # -n is n times the number of tokens
    dtype: str = "float32"
    settings: dict[str, Any] = {}

    @property
    def part(self) -> str:
        return self.settings.get("part", self.name)

    @property
    def attention(self) -> AttentionShape:
        return AttentionShape(**self.settings)


class Graph(Stored):
    nodes: list[Node]  # the last gives the logits, [tokens, vocabulary]

    @property
    def attentions(self) -> list[AttentionShape]:
        return [node.attention for node in self.nodes if node.op == "attention"]

    def last_uses(self) -> dict[str, str]:
        return {name: node.name for node in self.nodes for name in node.inputs}


def own_attentions(spec: ModelSpec, context: int) -> list[AttentionShape]:
    """Of our own decoder, which has any other scale folded into its queries."""
    sizes = {"heads": spec.num_attention_heads, "kv_heads": spec.num_key_value_heads, "scale": spec.head_dim**-0.5}
    sizes |= {"key_size": spec.head_dim, "value_size": spec.head_dim}
    return [AttentionShape(window=layer.window_within(context), **sizes) for layer in spec.attention]
