"""From the content of a `config.json` to a model spec. What would change the function unseen is refused."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pteline.documents import describe_problems, refuse
from pteline.errors import InputError
from pteline.model import families
from pteline.model.base_config import BaseConfig
from pteline.model.encoders.config import MEDIA_FAMILIES, has_unexported_encoder, split_config
from pteline.model.rope_config import RopeConfig, read_rope
from pteline.model.spec import Attention, ModelSpec
from pteline.model.trace.loading import is_decoder, traced_spec

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

_EXPERT_FIELDS = ("num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok")
# Fields that shape some model's function, with the value at which each does nothing. A family must declare the others.
_NEUTRAL: dict[str, object] = {
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "parallel_attn": False,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "qk_layernorm": False,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_depth": None,
    "scale_emb": 1,
    "sliding_window": None,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_qk_norm": False,
}


def exported_config(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the config of what pteline exports. Of a model with an encoder that it lacks, that is the text model."""
    if content.get("quantization_config") or content.get("quantization"):
        raise InputError(f"{path}: this checkpoint is already quantized. Use the float checkpoint that it came from.")
    if has_unexported_encoder(content) and (text := split_config(content, path)[0]).get("model_type") in FAMILIES:
        return text
    return content


def spec_of(content: dict[str, Any], path: Path) -> ModelSpec:
    content = exported_config(content, path)
    if content.get("model_type") not in (*FAMILIES, *MEDIA_FAMILIES):
        _check_no_code(content, path, is_known := is_decoder(content.get("model_type")))
        if is_known:
            _check_dense(content, path)
            return traced_spec(content, path)
    if content.get("model_type") not in MEDIA_FAMILIES:
        return _decoder_of(content, path)
    text, encoder = split_config(content, path)
    spec = _decoder_of(text, path)
    if spec.embedding_multiplier != 1 or spec.post_norms or spec.layer_types:
        raise InputError(f"{path}: pteline cannot put an encoder before {spec.model_type}. Use another decoder.")
    return spec.model_copy(update={"encoder": encoder})


def _decoder_of(content: dict[str, Any], path: Path) -> ModelSpec:
    family = _family_of(content, path)
    try:
        config = family.model_validate(content)
    except ValidationError as error:
        raise refuse(path, describe_problems(error, family)) from None
    heads, layers = config.num_attention_heads, range(config.num_hidden_layers)
    head_dim, key_heads = config.head_dim or config.hidden_size // heads, config.num_key_value_heads or heads
    try:
        attention, traits = [_attention_of(config, n, head_dim) for n in layers], config.traits()
    except ValidationError as error:
        raise refuse(path, describe_problems(error, RopeConfig, ["rope_parameters"])) from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
    if any(heads % (layer.num_key_value_heads or key_heads) for layer in attention):
        raise InputError(f"{path}: num_key_value_heads must divide num_attention_heads. Restore the file.")
    if all(kinds[0] != "attention" for kinds in traits.get("layer_types") or [["attention"]]):
        raise InputError(f"{path}: no layer has attention, and the runners need a cache. Use a model that has one.")
    shape = config.model_dump(include=set(BaseConfig.model_fields))
    derived = {"num_key_value_heads": key_heads, "head_dim": head_dim, "attention": attention}
    return ModelSpec.model_validate({"model_type": content["model_type"]} | shape | derived | traits)


def _attention_of(config: BaseConfig, layer: int, head_dim: int) -> Attention:
    given, heads = config.rope_of(layer), config.heads_of(layer)
    rope = read_rope(given, config, heads.get("head_dim") or head_dim) if given else None
    return Attention(rope=rope, window=config.window_of(layer), **heads)


def _family_of(content: dict[str, Any], path: Path) -> type[BaseConfig]:
    model_type = content.get("model_type")
    _check_dense(content, path)
    if model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *MEDIA_FAMILIES])
        raise InputError(
            f"{path}: model_type is {model_type!r}. pteline exports these: {known}; and it traces transformers' other "
            "decoders of text."
        )
    module = import_module(f"{families.__name__}.{model_type}")
    family: type[BaseConfig]
    (family,) = (
        each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__
    )
    for field, value in content.items():
        is_windowed = field == "layer_types" and isinstance(value, list) and any(v != "full_attention" for v in value)
        if field not in family.model_fields and (is_windowed or value not in (None, _NEUTRAL.get(field, value))):
            raise InputError(
                f"{path}: {field} is set, but pteline does not implement it for {model_type}. "
                "Remove it if the model was trained without it."
            )
    _check_no_code(content, path, is_known=True)
    return family


def _check_dense(content: dict[str, Any], path: Path) -> None:
    if field := next((field for field in _EXPERT_FIELDS if content.get(field)), None):
        raise InputError(
            f"{path}: this is a mixture of experts ({field}), which pteline cannot export. Use a dense model."
        )


def _check_no_code(content: dict[str, Any], path: Path, is_known: bool) -> None:
    model_type, named = str(content.get("model_type")), content.get("auto_map")
    if not (own_code := isinstance(named, dict) and named.get("AutoModelForCausalLM")):
        return
    if not (is_known and str(own_code).lower().endswith(f".{model_type.removesuffix('_text')}forcausallm")):
        fix = f"Remove auto_map if transformers' {model_type} computes the same."
        raise InputError(
            f"{path}: auto_map names the model's own code ({own_code}), which pteline never runs. "
            + (fix if is_known else f"{model_type} needs that remote code, so use a model that transformers has.")
        )
