"""A decoder's architecture, and the stable names of its parts. Needs no torch."""

from typing import Annotated, Literal

from pteline.checkpoint.medium import Medium
from pteline.ir.graph import Part, Rope
from pteline.model.encoders.spec import EncoderSpec
from pteline.records import Record, UnlessNone

EMBEDDING = "embedding"
FINAL_NORM = "norm"
HEAD = "head"
LOGITS = "logits"


class Attention(Record):
    """What may differ from layer to layer."""

    rope: Rope | None
    window: int | None  # how many tokens a token sees, itself included
    # These two where they are not the model's.
    head_dim: Annotated[int | None, UnlessNone] = None
    num_key_value_heads: Annotated[int | None, UnlessNone] = None
    cache_of: Annotated[int | None, UnlessNone] = None  # the earlier layer whose keys and values it reads
    values_from_keys: Annotated[bool | None, UnlessNone] = None  # one projection gives both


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
    # For each layer, the modules of `layers` that add to the residual in turn. None is attention and a gated MLP.
    layer_types: Annotated[list[tuple[str, ...]] | None, UnlessNone] = None
    layer_settings: Annotated[dict[str, int] | None, UnlessNone] = None  # what only one layer type reads
    module_names: Annotated[dict[str, str] | None, UnlessNone] = None  # where transformers' differ from Llama's
    mlp_widths: Annotated[list[int] | None, UnlessNone] = None  # if they differ; intermediate_size is then the largest
    attention_gate: Annotated[bool | None, UnlessNone] = None
    value_norm: Annotated[bool | None, UnlessNone] = None
    layer_scalar: Annotated[bool | None, UnlessNone] = None  # each layer ends by scaling the residual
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

    @property
    def medium(self) -> Medium | None:
        """Return what it takes beside text."""
        return self.encoder.medium if self.encoder else None

    @property
    def media_family(self) -> str | None:
        """Return the family by which stock runners know how it takes its medium."""
        return self.encoder.family if self.encoder else None

    def layer_types_of(self, index: int) -> tuple[str, ...]:
        return self.layer_types[index] if self.layer_types else ("attention", "gated_mlp")

    def setting(self, name: str) -> int:
        return (self.layer_settings or {})[name]

    def head_dim_of(self, index: int) -> int:
        return self.attention[index].head_dim or self.head_dim

    def smallest_window(self, context: int) -> int | None:
        """Return the smallest of those that hide anything in this context."""
        return min((layer.window for layer in self.attention if layer.window and layer.window < context), default=None)


def layer_name(index: int) -> str:
    return f"layers.{index}"


def residual_name(index: int) -> str:
    """Return the name of a layer's input, which is also the edge between two shards."""
    return f"residual.{index}"
