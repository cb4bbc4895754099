"""Names of transformers' tensors that every family and release of it shares."""

import re

THEIR_EMBEDDING = "model.embed_tokens.weight"
THEIR_HEAD = "lm_head.weight"
TOWER = "tower."

_RENAMES = (
    (r"^(model\.)?(language_model\.)?lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model|text_model)\.(model\.)?", "model."),
    (r"^(model\.)?(vision_tower|vision_model|audio_tower)\.(vision_model\.)?(encoder\.)?", TOWER),
    (r"^(model\.)?(connector\.modality_projection|multi_modal_projector)\.", "projector."),
)


def shared_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name)
    return name
