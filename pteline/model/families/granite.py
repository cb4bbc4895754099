"""Granite: Llama with four multipliers."""

from typing import Any

from pydantic import PositiveFloat

from pteline.model.families import llama


class GraniteConfig(llama.LlamaConfig):
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def traits(self) -> dict[str, Any]:
        multipliers = {"embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"}
        return super().traits() | self.model_dump(include=multipliers)
