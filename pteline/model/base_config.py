"""What every family's `config.json` has. Fields and their defaults are those of transformers."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None

_MOST_LAYERS = 1024


class BaseConfig(BaseModel):
    default_theta: ClassVar[float] = 10000.0

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=_MOST_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = Field(default="silu", pattern="^(silu|swish)$")
    rope_theta: PositiveFloat | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def traits(self) -> dict[str, Any]:
        """The fields of `ModelSpec` that are not at their defaults."""
        return {}

    def window_of(self, layer: int) -> int | None:
        return None

    def heads_of(self, layer: int) -> dict[str, Any]:
        """The fields of the layer's `Attention` beside its window and its RoPE."""
        return {}

    def rope_of(self, layer: int) -> dict[str, Any] | None:
        """In the layout of `rope_parameters`. None if the layer has no RoPE."""
        rope = {"rope_theta": self.rope_theta or self.default_theta} | (self.rope_scaling or self.rope_parameters or {})
        if (self.rope_parameters or {}).get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
            raise ValueError(
                "rope_scaling replaces rope_parameters, whose rope_theta would be lost. Put both in rope_parameters."
            )
        return rope

    def entry(self, field: str, layer: int) -> Any:
        """Of a list with a value for each layer."""
        if len(values := getattr(self, field)) < self.num_hidden_layers:
            raise ValueError(f"{field} has {len(values)} entries for {self.num_hidden_layers} layers. Restore it.")
        return values[layer]

    def slides(self, layer: int, otherwise: bool) -> bool:
        """For families with `layer_types`."""
        is_listed = getattr(self, "layer_types", None)
        return self.entry("layer_types", layer) == "sliding_attention" if is_listed else otherwise
