"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional window in the later layers."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from pteline.model.base_config import BaseConfig, LayerTypes


class Qwen2Config(BaseConfig):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: LayerTypes = None

    def traits(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def window_of(self, layer: int) -> int | None:
        slides = self.use_sliding_window and self.slides(layer, layer >= self.max_window_layers)
        return self.sliding_window if slides else None
