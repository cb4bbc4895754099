"""The tensors that transformers stores for an encoder."""

from dataclasses import dataclass

from pteline.checkpoint.names import TOWER
from pteline.model.encoders.graph import WINDOW
from pteline.model.encoders.spec import EncoderSpec

PATCHES = f"{TOWER}embeddings.patch_embedding"
CLASS_TOKEN = f"{TOWER}embeddings.class_embedding"
FIRST_NORM = f"{TOWER}pre_layrnorm"
CONVOLUTIONS = (f"{TOWER}conv1", f"{TOWER}conv2")


@dataclass(frozen=True)
class TheirNames:
    positions: str
    attention_norm: str
    mlp_norm: str
    up_proj: str
    down_proj: str
    final_norm: str


def their_names(spec: EncoderSpec) -> TheirNames:
    if spec.tower == "whisper":
        return TheirNames("embed_positions", "self_attn_layer_norm", "final_layer_norm", "fc1", "fc2", "layer_norm")
    positions = "embeddings.position_embedding"
    return TheirNames(positions, "layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2", "post_layernorm")


def their_projector(spec: EncoderSpec) -> list[str]:
    return ["projector.linear_1", "projector.linear_2"] if spec.projector_activation else ["projector.proj"]


def encoder_shapes(spec: EncoderSpec) -> dict[str, tuple[int, ...]]:
    names, hidden, inner = their_names(spec), spec.hidden_size, spec.intermediate_size
    shapes: dict[str, tuple[int, ...]] = {}

    def add(module: str, *shape: int, has_bias: bool = True) -> None:
        shapes.update({f"{module}.weight": shape} | ({f"{module}.bias": shape[:1]} if has_bias else {}))

    if spec.tower == "whisper":
        add(CONVOLUTIONS[0], hidden, spec.input_shape[0], WINDOW)
        add(CONVOLUTIONS[1], hidden, hidden, WINDOW)
    else:
        add(PATCHES, hidden, 3, spec.patch_size, spec.patch_size, has_bias=spec.tower == "siglip")
    if spec.tower == "clip":
        shapes[CLASS_TOKEN] = (hidden,)
        add(FIRST_NORM, hidden)
    add(TOWER + names.positions, spec.positions, hidden, has_bias=False)
    add(TOWER + names.final_norm, hidden)
    for layer in (f"{TOWER}layers.{index}." for index in range(spec.stored_layers)):
        for name in ("q", "k", "v", "out"):
            add(f"{layer}self_attn.{name}_proj", hidden, hidden, has_bias=name != "k" or spec.tower != "whisper")
        add(layer + names.attention_norm, hidden)
        add(layer + names.mlp_norm, hidden)
        add(layer + names.up_proj, inner, hidden)
        add(layer + names.down_proj, hidden, inner)
    for name, inputs in zip(their_projector(spec), (spec.merged * hidden, spec.output_size), strict=False):
        add(name, spec.output_size, inputs, has_bias=spec.projector_bias)
    return shapes
