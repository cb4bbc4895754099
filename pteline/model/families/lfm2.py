"""LFM2 and LFM2.5: short convolutions in place of attention in most layers, and names of their own."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from pteline.model.base_config import BaseConfig

_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "model.norm": "model.embedding_norm",
}


class Lfm2Config(BaseConfig):
    default_theta: ClassVar[float] = 1e6

    intermediate_size: PositiveInt = Field(validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128000
    rms_norm_eps: PositiveFloat = Field(default=1e-5, validation_alias="norm_eps")
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    conv_bias: bool = False
    conv_L_cache: int = Field(default=3, ge=2, le=16)
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["full_attention", "conv"]] | None = None

    def traits(self) -> dict[str, Any]:
        return {
            "layer_types": [(self._mixer_of(layer), "gated_mlp") for layer in range(self.num_hidden_layers)],
            "layer_settings": {"conv_L_cache": self.conv_L_cache, "conv_bias": int(self.conv_bias)},
            "intermediate_size": self._mlp_width(),
            "module_names": _NAMES,
            "qk_norm": True,
        }

    def _mixer_of(self, layer: int) -> str:
        attends = self.full_attn_idxs is None or layer in self.full_attn_idxs
        attends = self.entry("layer_types", layer) != "conv" if self.layer_types else attends
        return "attention" if attends else "short_conv"

    def _mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        if self.block_ffn_dim_multiplier is None:
            return 2 * self.intermediate_size // 3
        width = int(self.block_ffn_dim_multiplier * (2 * self.intermediate_size // 3))
        return width + -width % self.block_multiple_of
