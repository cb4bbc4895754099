"""Qwen3.5 without its vision tower: Gated DeltaNet in most layers, and attention with a gate in the others."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from pteline.model.base_config import BaseConfig


class Qwen35TextConfig(BaseConfig):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    partial_rotary_factor: float = Field(default=0.25, gt=0, le=1)
    linear_conv_kernel_dim: int = Field(default=4, ge=2, le=16)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    # transformers ignores these two, and computes what they say here.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"

    def traits(self) -> dict[str, Any]:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads. Restore the file.")
        return {
            "layer_types": [(self._mixer_of(layer), "gated_mlp") for layer in range(self.num_hidden_layers)],
            "layer_settings": {key: value for key, value in self if key.startswith("linear_")},
            "attention_gate": True,
            "qk_norm": True,
            "norm_offset": 1.0,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
        }

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        """Text stands at the same position on each of multimodal RoPE's three axes, which makes it the usual one."""
        given = {key: value for key, value in (super().rope_of(layer) or {}).items() if not key.startswith("mrope_")}
        return {"partial_rotary_factor": self.partial_rotary_factor} | given

    def _mixer_of(self, layer: int) -> str:
        attends = (layer + 1) % self.full_attention_interval == 0
        attends = self.entry("layer_types", layer) == "full_attention" if self.layer_types else attends
        return "attention" if attends else "gated_delta_net"
