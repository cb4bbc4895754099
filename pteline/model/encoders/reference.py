"""The model's own processor and encoder in transformers, one layer in memory at a time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pteline.checkpoint.names import TOWER, shared_name
from pteline.model.encoders.preprocessing import their_processor
from pteline.model.reader import Checkpoint
from pteline.model.reference import stream
from pteline.model.their_config import transformers_config


@torch.no_grad()
def reference_rows(checkpoint: Checkpoint, media: Iterable[Any]) -> Tensor:
    """Return [tokens, width] for all the media in turn. Each is a picture, or a sound's samples."""
    assert checkpoint.media is not None
    model, processor, rows = _streamed_model(checkpoint), their_processor(checkpoint.media.processor), []
    for medium in media:
        if sound := checkpoint.preprocessing.sound:
            options = {"sampling_rate": sound.sampling_rate, "padding": True, "truncation": False}
            features = processor(medium, return_tensors="pt", **options).input_features[0]
            found = model.get_audio_features(torch.stack(features.split(sound.chunk_frames, 1)))
        else:
            options = {"do_image_splitting": False} if hasattr(processor, "do_image_splitting") else {}
            found = model.get_image_features(processor(medium, return_tensors="pt", **options).pixel_values)
        rows += [each.flatten(0, -2) if each.dim() > 1 else each[None] for each in found.pooler_output]
    return torch.cat(rows)


def _streamed_model(checkpoint: Checkpoint) -> Any:
    from transformers import AutoModel

    config, weights = transformers_config(checkpoint.config), checkpoint.their_weights()
    config.text_config.pad_token_id = None
    if hasattr(config, "vision_config"):
        config.vision_config.vision_use_head = False
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="sdpa").eval()
    layers = f"{TOWER}layers."
    for path, module in model.named_modules():
        if (prefix := shared_name(f"{path}.")).startswith(layers) and prefix.count(".") == layers.count(".") + 1:
            stream(module, weights, prefix)
        if prefix.startswith(TOWER) and hasattr(module, "position_ids"):  # computed, not loaded
            module.position_ids = torch.arange(module.position_ids.shape[1])[None]
    names = {name: shared_name(name) for name in model.state_dict()}
    small = {name: ours for name, ours in names.items() if not ours.startswith((layers, "model."))}
    model.load_state_dict({name: weights[ours].float() for name, ours in small.items()}, assign=True, strict=False)
    return model
