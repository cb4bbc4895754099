"""Phi-3 and Phi-4: fused projections, and RoPE on part of a head."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from pteline.model.families import mistral


class Phi3Config(mistral.MistralConfig):
    num_key_value_heads: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)

    def traits(self) -> dict[str, Any]:
        return {"fused_projections": True}

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        rope = {"partial_rotary_factor": self.partial_rotary_factor} | (super().rope_of(layer) or {})
        has_early_name = rope.get("rope_type", rope.get("type")) in ("su", "yarn")
        return rope | {"rope_type": "longrope"} if has_early_name else rope
