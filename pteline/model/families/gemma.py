"""Gemma: GELU, a scaled embedding, and norm weights that are stored less one."""

from typing import Any, Literal

from pydantic import PositiveInt

from pteline.model.base_config import BaseConfig


class GemmaConfig(BaseConfig):
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    # The first releases say `gelu`, and mean this too.
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    hidden_activation: Literal["gelu_pytorch_tanh"] | None = None

    def traits(self) -> dict[str, Any]:
        return {
            "activation": "gelu_tanh",
            "norm_offset": 1.0,
            "embedding_multiplier": self.hidden_size**0.5,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
        }
