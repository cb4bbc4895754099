"""From the `config.json` of a model with an encoder to the decoder's own config and the encoder's spec.

These files leave out whatever equals a default, so transformers fills them in.
"""

from pathlib import Path
from typing import Any

from pteline.checkpoint.frontend import MediumToken
from pteline.checkpoint.templates import VOXTRAL_TEMPLATE
from pteline.errors import InputError
from pteline.model.encoders.spec import Activation, EncoderSpec
from pteline.model.their_config import transformers_config

MEDIA_FAMILIES = ("idefics3", "llava", "voxtral")

_NOT_CAUSAL = ("paligemma",)  # it attends to its prompt in both directions, so its decoder alone is another function
_TOWERS = {
    "clip_vision_model": "clip",
    "siglip_vision_model": "siglip",
    "idefics3": "siglip",
    "idefics3_vision": "siglip",
    "voxtral_encoder": "whisper",
}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
}
_WHISPER_STRIDE, _WHISPER_EPS = 2, 1e-5


def has_unexported_encoder(content: dict[str, Any]) -> bool:
    """Return whether this is a decoder of text behind an encoder of pictures that pteline does not export."""
    if "vision_config" not in content or content.get("model_type") in (*MEDIA_FAMILIES, *_NOT_CAUSAL):
        return False
    from transformers.models.auto import modeling_auto as auto

    return content.get("model_type") in list(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


def split_config(content: dict[str, Any], path: Path) -> tuple[dict[str, Any], EncoderSpec | None]:
    """Return the decoder's own config, and the encoder if pteline exports it."""
    try:
        config = transformers_config(content)
        text = config.text_config.to_dict() | {"tie_word_embeddings": bool(getattr(config, "tie_word_embeddings", 0))}
        return text, _encoder(config, path) if config.model_type in MEDIA_FAMILIES else None
    except InputError:
        raise
    except Exception as error:  # each config class has its own checks
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path}: transformers cannot read this config ({reason}). Restore the file.") from None


def medium_token(content: dict[str, Any], spec: EncoderSpec) -> MediumToken:
    config = transformers_config(content)
    if spec.family == "voxtral":
        return MediumToken(medium=spec.medium, id=config.audio_token_id, template=VOXTRAL_TEMPLATE)
    return MediumToken(medium=spec.medium, id=config.image_token_id)


def _encoder(config: Any, path: Path) -> EncoderSpec:
    family = config.model_type
    tower = config.audio_config if family == "voxtral" else config.vision_config
    if tower.model_type not in _TOWERS:
        raise InputError(f"{path}: the encoder is a {tower.model_type}. pteline exports CLIP, SigLIP and Whisper.")

    def activation(name: str) -> Activation:
        if name not in _ACTIVATIONS:
            raise InputError(f"{path}: the encoder uses {name}. pteline has these: {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    shared = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    fields = {name: getattr(tower, name) for name in shared}
    fields |= {"family": family, "tower": _TOWERS[tower.model_type], "stored_layers": tower.num_hidden_layers}
    fields["output_size"] = config.text_config.hidden_size
    if family == "voxtral":
        fields["input_shape"] = (tower.num_mel_bins, _WHISPER_STRIDE * tower.max_source_positions)
        fields |= {"patch_size": _WHISPER_STRIDE, "layer_norm_eps": _WHISPER_EPS}
        fields["merge"] = tower.intermediate_size // tower.hidden_size
    else:
        fields["input_shape"] = (3, tower.image_size, tower.image_size)
        fields |= {"patch_size": tower.patch_size, "layer_norm_eps": tower.layer_norm_eps}
    fields["activation"] = activation(tower.activation_function if family == "voxtral" else tower.hidden_act)
    if family == "idefics3":
        fields["merge"] = config.scale_factor
    else:
        fields["projector_activation"] = activation(config.projector_hidden_act)
    spec = EncoderSpec.model_validate(fields | (_llava(config, path) if family == "llava" else {}))
    if spec.hidden_size % spec.num_attention_heads or not spec.merge or spec.side % spec.merge:
        raise InputError(f"{path}: the encoder's sizes do not divide one another as they must. Restore the file.")
    return spec


def _llava(config: Any, path: Path) -> dict[str, Any]:
    layer, count = config.vision_feature_layer, config.vision_config.num_hidden_layers
    if not isinstance(layer, int) or not -count - 1 <= layer <= count:
        raise InputError(
            f"{path}: vision_feature_layer is {layer}, and pteline takes the features of one of the {count} layers. "
            "Use a model that does."
        )
    return {
        "num_hidden_layers": layer % (count + 1),
        "final_norm": False,
        "drops_first": config.vision_feature_select_strategy == "default",
        "projector_bias": config.multimodal_projector_bias,
    }
