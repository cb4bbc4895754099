"""The tensors that transformers stores for a model, and where in them each of ours is."""

from dataclasses import dataclass
from itertools import accumulate

from pteline.checkpoint.encoder_names import encoder_shapes
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec, Part, all_parts

THEIR_EMBEDDING = "model.embed_tokens.weight"
THEIR_HEAD = "lm_head.weight"

_OUTER = {EMBEDDING: "model.embed_tokens", FINAL_NORM: "model.norm", HEAD: "lm_head"}
_INNER = {"attn.norm": "input_layernorm", "mlp.norm": "post_attention_layernorm"}
_WITH_POST_NORMS = {
    "attn.post_norm": "post_attention_layernorm",
    "mlp.norm": "pre_feedforward_layernorm",
    "mlp.post_norm": "post_feedforward_layernorm",
}
_FUSED = {
    **dict.fromkeys(["attn.q_proj", "attn.k_proj", "attn.v_proj"], "self_attn.qkv_proj"),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], "mlp.gate_up_proj"),
}


@dataclass(frozen=True)
class TensorPlace:
    name: str
    rows: slice
    shape: tuple[int, ...]  # of their whole tensor


def places(spec: ModelSpec) -> dict[str, TensorPlace]:
    """By our name of each tensor."""
    modules: dict[str, list[Part]] = {}
    for part in all_parts(spec):
        modules.setdefault(_their_module(part.name, spec), []).append(part)
    result = {}
    for module, parts in modules.items():
        stops = list(accumulate(part.shape[0] for part in parts))
        for part, stop in zip(parts, stops, strict=True):
            rows = slice(stop - part.shape[0], stop)
            result[f"{part.name}.weight"] = TensorPlace(f"{module}.weight", rows, (stops[-1], *part.shape[1:]))
            if part.has_bias:
                result[f"{part.name}.bias"] = TensorPlace(f"{module}.bias", rows, (stops[-1],))
    return result


def their_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes = {place.name: place.shape for place in places(spec).values()}
    return shapes | (encoder_shapes(spec.encoder) if spec.encoder else {})


def _their_module(part: str, spec: ModelSpec) -> str:
    if part in _OUTER:
        return _OUTER[part]
    _, index, rest = part.split(".", 2)
    names = _INNER | (_WITH_POST_NORMS if spec.post_norms else {}) | (_FUSED if spec.fused_projections else {})
    return f"model.layers.{index}.{names.get(rest, rest.replace('attn.', 'self_attn.'))}"
