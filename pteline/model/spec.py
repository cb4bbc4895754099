"""A decoder's architecture, and the stable names of its parts. Needs no torch."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from pteline.records import Record

EMBEDDING = "embedding"
FINAL_NORM = "norm"
HEAD = "head"
# What quantize may factor out of the two tables: a square matrix for each, and the mean row. No checkpoint has them.
EMBEDDING_MIX = "embedding.mix"
HEAD_MIX = "head.mix"
HEAD_MEAN = "head.mean"
# What rounding lost of the head's first rows, which a tokenizer gives to its commonest tokens. Its last row is zero.
HEAD_COMMON = "head.common"


class Rope(Record):
    """Rotary position settings, under Hugging Face's names."""

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


class ModelSpec(Record):
    """Fields keep Hugging Face's names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    rope: Rope


@dataclass(frozen=True)
class Part:
    """One thing with a weight. Its tensors are `<name>.weight` and, if it has one, `<name>.bias`."""

    name: str
    kind: Literal["embedding", "linear", "norm"]
    shape: tuple[int, ...]
    has_bias: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)


def layer_name(index: int) -> str:
    return f"layers.{index}"


def layer_parts(spec: ModelSpec, index: int) -> list[Part]:
    layer, hidden, inner = layer_name(index), spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
    return [
        Part(f"{layer}.attn.norm", "norm", (hidden,)),
        Part(f"{layer}.attn.q_proj", "linear", (queries, hidden), spec.attention_bias),
        Part(f"{layer}.attn.k_proj", "linear", (keys, hidden), spec.attention_bias),
        Part(f"{layer}.attn.v_proj", "linear", (keys, hidden), spec.attention_bias),
        Part(f"{layer}.attn.o_proj", "linear", (hidden, queries), spec.attention_bias),
        Part(f"{layer}.mlp.norm", "norm", (hidden,)),
        Part(f"{layer}.mlp.gate_proj", "linear", (inner, hidden), spec.mlp_bias),
        Part(f"{layer}.mlp.up_proj", "linear", (inner, hidden), spec.mlp_bias),
        Part(f"{layer}.mlp.down_proj", "linear", (hidden, inner), spec.mlp_bias),
    ]


def blocks(spec: ModelSpec) -> dict[str, list[Part]]:
    """The units that are loaded one at a time: the embedding, each layer, and the head with its norm."""
    table = (spec.vocab_size, spec.hidden_size)
    return {
        EMBEDDING: [Part(EMBEDDING, "embedding", table)],
        **{layer_name(index): layer_parts(spec, index) for index in range(spec.num_hidden_layers)},
        HEAD: [Part(FINAL_NORM, "norm", (spec.hidden_size,)), Part(HEAD, "linear", table)],
    }


def all_parts(spec: ModelSpec) -> list[Part]:
    return [part for parts in blocks(spec).values() for part in parts]


def parameter_count(spec: ModelSpec) -> int:
    return sum(part.size for part in all_parts(spec) if not (spec.tie_word_embeddings and part.name == HEAD))
