"""SmolLM3: some layers have no RoPE."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from pteline.model.base_config import LayerTypes
from pteline.model.families import llama


class SmolLM3Config(llama.LlamaConfig):
    default_theta: ClassVar[float] = 2e6

    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    no_rope_layers: list[bool] | None = None  # true where a layer does have RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: LayerTypes = None

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        by_interval = (layer + 1) % self.no_rope_layer_interval
        has_rope = self.entry("no_rope_layers", layer) if self.no_rope_layers else by_interval
        return super().rope_of(layer) if has_rope else None

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, self.use_sliding_window and not self.rope_of(layer)) else None
