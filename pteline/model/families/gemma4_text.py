"""Gemma 4 without its towers: per-layer embeddings, layers that read an earlier one's cache, and two head sizes."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pteline.model.base_config import LayerTypes
from pteline.model.families import gemma

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4TextConfig(gemma.GemmaConfig):
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 131072
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: PositiveInt = 512
    layer_types: LayerTypes = None
    use_bidirectional_attention: Literal["vision", False] | None = None  # among a picture's tokens, and text has none
    enable_moe_block: Literal[False] = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: PositiveInt = 262144
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    attention_k_eq_v: bool = False
    # The heads of the layers without a window are given in one of two forms.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, dict[Literal["head_dim", "num_key_value_heads"], PositiveInt]] | None = None

    def traits(self) -> dict[str, Any]:
        layers, has_inputs = range(self.num_hidden_layers), bool(self.hidden_size_per_layer_input)
        if has_inputs and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError(
                f"the per-layer embeddings have {self.vocab_size_per_layer_input} rows, and the embedding "
                f"{self.vocab_size}. Give every token a row in both."
            )
        widths = [self.intermediate_size * (1 + (self.use_double_wide_mlp and n >= self._owners)) for n in layers]
        return super().traits() | {
            "layer_types": [("attention", "gated_mlp", *["per_layer_input"] * has_inputs) for _ in layers],
            "layer_settings": {"hidden_size_per_layer_input": self.hidden_size_per_layer_input},
            "mlp_widths": widths,
            "intermediate_size": max(widths),
            "norm_offset": 0.0,
            "post_norms": True,
            "qk_norm": True,
            "value_norm": True,
            "layer_scalar": True,
            "attention_multiplier": 1.0,
            "final_logit_softcapping": self.final_logit_softcapping,
        }

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if self._is_local(layer) else None

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        kind = "sliding_attention" if self._is_local(layer) else "full_attention"
        given: dict[str, Any] = self.rope_parameters or _ROPES
        if not isinstance(given.get(kind), dict):
            raise ValueError("rope_parameters must hold one entry for sliding_attention and one for full_attention.")
        return given[kind]

    def heads_of(self, layer: int) -> dict[str, Any]:
        is_local, own = self._is_local(layer), dict[Any, Any]()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, {})
        elif not is_local:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = {"head_dim": self.global_head_dim, "num_key_value_heads": count}
        if layer < self._owners:
            return own | {"values_from_keys": (self.attention_k_eq_v and not is_local) or None}
        if not (alike := [earlier for earlier in range(self._owners) if self._is_local(earlier) == is_local]):
            raise ValueError(f"with num_kv_shared_layers, layer {layer} has no cache to read. Restore the file.")
        return own | {"cache_of": alike[-1]}

    @property
    def _owners(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _is_local(self, layer: int) -> bool:
        """transformers never lets the last layer have a window."""
        return self.slides(layer, (layer + 1) % 6 != 0) and layer < self.num_hidden_layers - 1
