"""Gemma 2: norms after attention and the MLP, soft caps, and a window in every other layer."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from pteline.model.base_config import LayerTypes
from pteline.model.families import gemma


class Gemma2Config(gemma.GemmaConfig):
    num_key_value_heads: PositiveInt | None = 4
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    sliding_window: PositiveInt | None = 4096
    layer_types: LayerTypes = None

    def traits(self) -> dict[str, Any]:
        return super().traits() | {
            "post_norms": True,
            "attention_multiplier": self.query_pre_attn_scalar**-0.5,
            "attn_logit_softcapping": self.attn_logit_softcapping,
            "final_logit_softcapping": self.final_logit_softcapping,
        }

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, layer % 2 == 0) else None
