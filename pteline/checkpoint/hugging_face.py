"""Hugging Face's `config.json` and tensor names, mapped to ours."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from pteline.documents import describe_problems, read_text, refuse
from pteline.errors import InputError
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec, Rope

_OUTER_NAMES = {EMBEDDING: "model.embed_tokens", FINAL_NORM: "model.norm", HEAD: "lm_head"}
_LAYER_NAMES = {
    "attn.norm": "input_layernorm",
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.o_proj": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    "mlp.gate_proj": "mlp.gate_proj",
    "mlp.up_proj": "mlp.up_proj",
    "mlp.down_proj": "mlp.down_proj",
}


class _LlamaConfig(BaseModel):
    """The fields that shape the function, with the defaults of transformers."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def their_name(part: str) -> str:
    if part in _OUTER_NAMES:
        return _OUTER_NAMES[part]
    _, index, rest = part.split(".", 2)
    return f"model.layers.{index}.{_LAYER_NAMES[rest]}"


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file.")
    return content


def read_spec(path: Path) -> ModelSpec:
    content = read_json(path)
    if content.get("model_type") != "llama":
        raise InputError(f"{path}: model_type is {content.get('model_type')!r}; pteline exports only 'llama' models.")
    if content.get("quantization_config"):
        raise InputError(f"{path}: this checkpoint is already quantized. Use the float checkpoint that it came from.")
    try:
        config = _LlamaConfig.model_validate(content)
    except ValidationError as error:
        raise refuse(path, describe_problems(error, _LlamaConfig)) from None
    heads = config.num_attention_heads
    derived = {
        "model_type": "llama",
        "num_key_value_heads": config.num_key_value_heads or heads,
        "head_dim": config.head_dim or config.hidden_size // heads,
        "rope": _read_rope(config, path),
    }
    spec = ModelSpec.model_validate(config.model_dump() | derived)
    if heads % spec.num_key_value_heads or spec.head_dim % 2:
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    return spec


def _read_rope(config: _LlamaConfig, path: Path) -> Rope:
    given = dict(config.rope_scaling or config.rope_parameters or {})
    defaults = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    try:
        return Rope.model_validate(defaults | given)
    except ValidationError as error:
        raise refuse(path, describe_problems(error, Rope, ["rope_parameters"])) from None
