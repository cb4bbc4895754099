"""Mistral: one sliding window for all layers."""

from pydantic import PositiveInt

from pteline.model.base_config import BaseConfig


class MistralConfig(BaseConfig):
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window
