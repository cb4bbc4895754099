"""An encoder's graph, from normalised tiles or chunks to the decoder's embeddings. Needs no torch.

It has no norm weights, which are folded into the linears as they are read. The residual is in a basis whose first
channel holds the mean, so a layer norm is an RMS norm over the other channels.
"""

from pteline.ir.builder import Builder
from pteline.ir.graph import MEDIA, AttentionShape, Graph, Node, Part
from pteline.model.encoders.spec import EncoderSpec
from pteline.model.spec import layer_name, residual_name

STEM = "stem"
PROJECTOR = "projector"
STEM_FIRST = f"{STEM}.first"  # a convolution, as a linear over its window
STEM_SECOND = f"{STEM}.second"
STEM_MIX = f"{STEM}.mix"  # into the residual, where a norm or an activation comes first
STEM_POSITIONS = f"{STEM}.positions"
PROJECTOR_OUT = f"{PROJECTOR}.out_proj"
WINDOW = 3  # of Whisper's convolutions


def encoder_graph(spec: EncoderSpec) -> Graph:
    b = Builder()
    b.start_block(STEM)
    given, b.scope = b.input(MEDIA, [-1, *spec.input_shape]), STEM
    x = b.named(residual_name(0), (_hear if spec.medium == "audio" else _see)(b, given, spec))
    for index in range(spec.num_hidden_layers):
        b.start_block(layer_name(index))
        x = b.named(residual_name(index + 1), _layer(b, x, spec, layer_name(index)))
    b.start_block(PROJECTOR)
    _project(b, x, spec)
    return Graph(blocks=b.blocks, is_rotated=True, unruled=[STEM_FIRST, STEM_SECOND, STEM_MIX])


def _see(b: Builder, x: Node, spec: EncoderSpec) -> Node:
    if (used := spec.side * spec.patch_size) < x.shape[-1]:  # a convolution leaves out a margin that fills no patch
        x = _slice(b, "columns", _slice(b, "rows", x, 2, range(used)), 3, range(used))
    x = _squares(b, _permute(b, "pixels", x, 0, 2, 3, 1), spec.side, spec.patch_size)
    if spec.tower != "clip":
        return _placed(b, b.linear("first", x, spec.hidden_size, True))
    # CLIP's class token is an empty patch, with its embedding added to that of its position.
    x = _placed(b, b.linear("first", _pad_positions(b, "padded", x, 1, 0), spec.hidden_size, True))
    return b.linear("mix", _norm(b, x, spec), spec.hidden_size, True)


def _hear(b: Builder, x: Node, spec: EncoderSpec) -> Node:
    x, frames = _permute(b, "frames", x, 0, 2, 1), spec.input_shape[1]
    for name, stride in (("first", 1), ("second", spec.patch_size)):
        x = _pad_positions(b, f"{name}.padded", x, 1, 1)
        taps = [_slice(b, f"{name}.{start}", x, 1, range(start, start + frames, stride)) for start in range(WINDOW)]
        x = b.op("cat", f"{name}.window", *taps, shape=[*taps[0].shape[:2], WINDOW * x.shape[2]], axis=2)
        x = b.op("gelu", f"{name}.gelu", b.linear(name, x, spec.hidden_size, True))
    return _placed(b, b.linear("mix", x, spec.hidden_size, True))


def _layer(b: Builder, x: Node, spec: EncoderSpec, name: str) -> Node:
    b.scope, hidden, heads, size = f"{name}.attn", spec.hidden_size, spec.num_attention_heads, spec.head_dim
    normed = _norm(b, x, spec)
    flat = {kind: b.linear(f"{kind}_proj", normed, hidden, True) for kind in "qkv"}
    qkv = [b.reshape(kind, each, -1, spec.positions, heads, size) for kind, each in flat.items()]
    shape = AttentionShape(
        heads=heads, kv_heads=heads, key_size=size, value_size=size, scale=size**-0.5, is_causal=False
    )
    merged = b.reshape("merged", b.op("attention", "attended", *qkv, **dict(shape)), *x.shape)
    x, b.scope = b.op("add", "residual", x, b.linear("o_proj", merged, hidden, True)), f"{name}.mlp"
    inner = b.op(spec.activation, "activation", b.linear("up_proj", _norm(b, x, spec), spec.intermediate_size, True))
    return b.op("add", "residual", x, b.linear("down_proj", inner, hidden, True))


def _project(b: Builder, x: Node, spec: EncoderSpec) -> Node:
    b.scope = PROJECTOR
    x = _norm(b, x, spec) if spec.final_norm else x
    if spec.medium == "audio":
        x = b.reshape("runs", x, -1, spec.tokens, spec.merged * spec.hidden_size)
    elif spec.merge > 1:
        x = _squares(b, x, spec.side // spec.merge, spec.merge)
    x = _slice(b, "patches", x, 1, range(1, x.shape[1])) if spec.drops_first else x
    if kind := spec.projector_activation:
        x = b.op(kind, "activation", b.linear("up_proj", x, spec.output_size, True))
    return b.linear("out_proj", x, spec.output_size, True)


def _squares(b: Builder, x: Node, count: int, size: int) -> Node:
    """Make one position of each square of `size` a side, in a grid of `count` squares a side."""
    grid = b.reshape("grid", x, -1, size, count, size * x.shape[-1])
    return b.reshape("squares", _permute(b, "gathered", grid, 0, 2, 1, 3), -1, count**2, size**2 * x.shape[-1])


def _norm(b: Builder, x: Node, spec: EncoderSpec) -> Node:
    return b.op("rms_norm", "norm", x, eps=spec.layer_norm_eps, skips_first=True)


def _placed(b: Builder, x: Node) -> Node:
    table = b.weighted("constant", Part(STEM_POSITIONS, "constant", tuple(x.shape[1:])), [], x.shape[1:])
    return b.op("add", "placed", x, table)


def _permute(b: Builder, name: str, x: Node, *order: int) -> Node:
    return b.op("permute", name, x, shape=[x.shape[axis] for axis in order], order=order)


def _slice(b: Builder, name: str, x: Node, axis: int, taken: range) -> Node:
    shape = [*x.shape[:axis], len(taken), *x.shape[axis + 1 :]]
    return b.op("slice", name, x, shape=shape, axis=axis, start=taken.start, stop=taken.stop, step=taken.step)


def _pad_positions(b: Builder, name: str, x: Node, before: int, after: int) -> Node:
    return b.op("pad", name, x, shape=[-1, before + x.shape[1] + after, x.shape[2]], widths=[0, 0, before, after])
