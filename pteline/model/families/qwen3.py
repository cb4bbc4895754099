"""Qwen3: a norm on each head's queries and keys."""

from typing import Any

from pydantic import PositiveInt

from pteline.model.families import qwen2


class Qwen3Config(qwen2.Qwen2Config):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def traits(self) -> dict[str, Any]:
        return {"qk_norm": True, "qkv_bias": self.attention_bias, "output_bias": self.attention_bias}
