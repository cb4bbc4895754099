"""The stable names of an encoder's parts. It has no norm weights: they are folded into the linears as they are read."""

from pteline.model.encoder_spec import EncoderSpec
from pteline.model.spec import Part, layer_name

STEM = "stem"
PROJECTOR = "projector"
STEM_FIRST = f"{STEM}.first"  # a convolution, as a linear over its window
STEM_SECOND = f"{STEM}.second"
STEM_MIX = f"{STEM}.mix"  # into the residual, where a norm or an activation comes first
POSITIONS = f"{STEM}.positions"
PROJECTOR_UP = f"{PROJECTOR}.up_proj"
PROJECTOR_OUT = f"{PROJECTOR}.out_proj"
WINDOW = 3  # of Whisper's convolutions


def encoder_blocks(spec: EncoderSpec) -> dict[str, list[Part]]:
    layers = {name: _layer(spec, name) for name in map(layer_name, range(spec.num_hidden_layers))}
    return {STEM: _stem(spec), **layers, PROJECTOR: _projector(spec)}


def encoder_parts(spec: EncoderSpec) -> list[Part]:
    return [part for parts in encoder_blocks(spec).values() for part in parts]


def _linear(name: str, outputs: int, inputs: int) -> Part:
    return Part(name, "linear", (outputs, inputs), has_bias=True)


def _stem(spec: EncoderSpec) -> list[Part]:
    hidden, is_sound = spec.hidden_size, spec.tower == "whisper"
    return [
        _linear(STEM_FIRST, hidden, spec.input_shape[0] * (WINDOW if is_sound else spec.patch_size**2)),
        *[_linear(STEM_SECOND, hidden, WINDOW * hidden)] * is_sound,
        *[_linear(STEM_MIX, hidden, hidden)] * (spec.tower != "siglip"),
        Part(POSITIONS, "constant", (spec.positions, hidden)),
    ]


def _layer(spec: EncoderSpec, layer: str) -> list[Part]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    return [
        *(_linear(f"{layer}.attn.{name}_proj", hidden, hidden) for name in "qkvo"),
        _linear(f"{layer}.mlp.up_proj", inner, hidden),
        _linear(f"{layer}.mlp.down_proj", hidden, inner),
    ]


def _projector(spec: EncoderSpec) -> list[Part]:
    inputs, outputs = spec.merged * spec.hidden_size, spec.output_size
    if spec.projector_activation is None:
        return [_linear(PROJECTOR_OUT, outputs, inputs)]
    return [_linear(PROJECTOR_UP, outputs, inputs), _linear(PROJECTOR_OUT, outputs, outputs)]
