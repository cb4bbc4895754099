"""A layer's `rope_parameters`, with what transformers derives from them filled in."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from pteline.ir.graph import Rope
from pteline.model.base_config import BaseConfig


class RopeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    finetuned: bool = False  # a remark in early YaRN configs


def read_rope(given: dict[str, Any], config: BaseConfig, head_dim: int) -> Rope:
    given = {key: value for key, value in given.items() if value is not None}
    rope = RopeConfig.model_validate({"rope_type": given.pop("type", "default")} | given)
    kind, rotary_dim = rope.rope_type, int(head_dim * rope.partial_rotary_factor)
    if kind == "proportional":  # the first of a whole head's pairs turn, and the others stand still
        rotary_dim -= rotary_dim % 2
        theta = rope.rope_theta ** (rotary_dim / head_dim)
        rope = rope.model_copy(update={"rope_theta": theta, "factor": rope.factor or 1.0})
    elif rotary_dim != head_dim and not hasattr(config, "partial_rotary_factor"):
        raise ValueError("partial_rotary_factor is set, but this model_type rotates whole heads. Restore the file.")
    if rotary_dim % 2 or head_dim % 2:
        raise ValueError(f"RoPE turns pairs of channels, but here covers {rotary_dim} of {head_dim}. Restore the file.")
    if kind in ("linear", "llama3") and not rope.factor:
        raise ValueError(f"{kind} RoPE needs a factor. Restore the file.")
    if kind == "longrope" and len(rope.short_factor) != rotary_dim // 2:
        raise ValueError(f"short_factor must have {rotary_dim // 2} entries. Restore the file.")
    longest = config.max_position_embeddings
    original = config.original_max_position_embeddings or rope.original_max_position_embeddings or longest
    factor = rope.factor or longest / original
    derived = {
        "rotary_dim": rotary_dim,
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": _attention_factor(rope, factor, original),
    }
    return Rope.model_validate(rope.model_dump() | derived)


def _attention_factor(rope: RopeConfig, factor: float, original: int) -> float:
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor or factor <= 1:
        return rope.attention_factor or 1.0
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(factor) / math.log(original))
    above, below = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1.0, 0.0)
    return (1 + 0.1 * above * math.log(factor)) / (1 + 0.1 * below * math.log(factor))
