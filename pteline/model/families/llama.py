"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from pteline.model.base_config import BaseConfig


class LlamaConfig(BaseConfig):
    attention_bias: bool = False
    mlp_bias: bool = False

    def traits(self) -> dict[str, Any]:
        return {"qkv_bias": self.attention_bias, "output_bias": self.attention_bias, "mlp_bias": self.mlp_bias}
