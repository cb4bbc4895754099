"""Gemma 3 without its vision tower: norms on queries and keys, and another RoPE in the layers that have a window."""

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from pteline.model.families import gemma2


class Gemma3TextConfig(gemma2.Gemma2Config):
    default_theta: ClassVar[float] = 1e6

    max_position_embeddings: PositiveInt = 131072
    attn_logit_softcapping: None = None  # transformers has the field, and never applies it
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window_pattern: PositiveInt = 6
    rope_local_base_freq: PositiveFloat = 10000.0

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"qk_norm": True}

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if self._is_local(layer) else None

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        given = self.rope_parameters or {}
        if not given.keys() <= {"sliding_attention", "full_attention"}:
            raise ValueError("rope_parameters must hold one entry for sliding_attention and one for full_attention.")
        if self._is_local(layer):
            return {"rope_theta": self.rope_local_base_freq} | (given.get("sliding_attention") or {})
        theta = {"rope_theta": self.rope_theta or self.default_theta}
        return theta | (given.get("full_attention") or {}) | (self.rope_scaling or {})

    def _is_local(self, layer: int) -> bool:
        return self.slides(layer, (layer + 1) % self.sliding_window_pattern != 0)
