"""A decoder's architecture, and the stable names of its parts. Needs no torch."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, Literal

from pteline.model.encoder_spec import EncoderSpec
from pteline.records import Record, UnlessNone

EMBEDDING = "embedding"
FINAL_NORM = "norm"
HEAD = "head"
# What quantize may factor out of the two tables: a square matrix for each, and the mean row. No checkpoint has them.
EMBEDDING_MIX = "embedding.mix"
HEAD_MIX = "head.mix"
HEAD_MEAN = "head.mean"
# What rounding lost of the head's first rows, which a tokenizer gives to its commonest tokens. Its last row is zero.
HEAD_COMMON = "head.common"
# Rows that an encoder gave. Among tokens, a negative number n stands for row ~n of them.
MEDIA = "media"


class Rope(Record):
    """Rotary position settings, under Hugging Face's names."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"]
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


class Attention(Record):
    """What may differ from layer to layer."""

    rope: Rope | None
    window: int | None  # how many tokens a token sees, itself included

    def window_within(self, context: int) -> int | None:
        return self.window if self.window and self.window < context else None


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


class ModelSpec(Record):
    """Fields keep Hugging Face's names where it has one."""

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
    tie_word_embeddings: bool
    attention: list[Attention]
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    qk_norm: bool = False
    post_norms: bool = False  # on what attention and the MLP add to the residual
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    # The rest is folded into the weights as they are read, and so are a RoPE's rotary_dim and attention_factor.
    fused_projections: bool = False
    norm_offset: float = 0.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float | None = None
    logits_scaling: float = 1.0
    encoder: Annotated[EncoderSpec | None, UnlessNone] = None
    # The blocks of a model that is traced from transformers. The sizes above then serve only for estimates.
    traced: Annotated[dict[str, list[Part]] | None, UnlessNone] = None

    @property
    def longest_context(self) -> int:
        ropes = [layer.rope for layer in self.attention if layer.rope and layer.rope.rope_type == "longrope"]
        return min([self.max_position_embeddings, *(rope.original_max_position_embeddings for rope in ropes)])

    def smallest_window(self, context: int) -> int | None:
        """Of those that hide anything in this context."""
        return min(filter(None, (layer.window_within(context) for layer in self.attention)), default=None)


def feeds_linears(name: str) -> bool:
    """Whether a part is a norm whose weight rotation folds into the linears after it."""
    return name.rpartition(".")[2] == FINAL_NORM


def layer_name(index: int) -> str:
    return f"layers.{index}"


def layer_parts(spec: ModelSpec, index: int) -> list[Part]:
    layer, hidden, inner = layer_name(index), spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_attention_heads * spec.head_dim, spec.num_key_value_heads * spec.head_dim
    return [
        Part(f"{layer}.attn.norm", "norm", (hidden,)),
        Part(f"{layer}.attn.q_proj", "linear", (queries, hidden), spec.qkv_bias),
        Part(f"{layer}.attn.k_proj", "linear", (keys, hidden), spec.qkv_bias),
        Part(f"{layer}.attn.v_proj", "linear", (keys, hidden), spec.qkv_bias),
        Part(f"{layer}.attn.o_proj", "linear", (hidden, queries), spec.output_bias),
        Part(f"{layer}.mlp.norm", "norm", (hidden,)),
        Part(f"{layer}.mlp.gate_proj", "linear", (inner, hidden), spec.mlp_bias),
        Part(f"{layer}.mlp.up_proj", "linear", (inner, hidden), spec.mlp_bias),
        Part(f"{layer}.mlp.down_proj", "linear", (hidden, inner), spec.mlp_bias),
        *(Part(f"{layer}.attn.{name}", "norm", (spec.head_dim,)) for name in ("q_norm", "k_norm") if spec.qk_norm),
        *(Part(f"{layer}.{name}.post_norm", "norm", (hidden,)) for name in ("attn", "mlp") if spec.post_norms),
    ]


def blocks(spec: ModelSpec) -> dict[str, list[Part]]:
    """The units that are loaded one at a time: the embedding, each layer, and the head with its norm."""
    if spec.traced:
        return {name: list(parts) for name, parts in spec.traced.items()}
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
