"""Gated DeltaNet (Yang et al., 2024): each head keeps one matrix in place of a cache, and corrects it at each token."""

from pteline.ir.builder import Builder
from pteline.ir.graph import Node
from pteline.model.layers.short_conv import convolved
from pteline.model.spec import ModelSpec

SCOPE = "delta"
_L2_EPS = 1e-6


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    key_heads, heads = spec.setting("linear_num_key_heads"), spec.setting("linear_num_value_heads")
    key_size, size = spec.setting("linear_key_head_dim"), spec.setting("linear_value_head_dim")
    shapes = {"q": (key_heads, key_size), "k": (key_heads, key_size), "v": (heads, size)}
    flat = [b.linear(f"{kind}_proj", x, n * d, source="linear_attn.in_proj_qkv") for kind, (n, d) in shapes.items()]
    gate = b.op("silu", "gate", b.linear("z_proj", x, heads * size, source="linear_attn.in_proj_z"))
    # These two have one row for each head, and every later token bears their error.
    decay, rate = (b.linear(f"{kind}_proj", x, heads, source=f"linear_attn.in_proj_{kind}") for kind in "ab")
    b.unruled += [decay.name, rate.name]
    rate = b.op("sigmoid", "rate", rate)
    decay = b.op("add", "shifted", decay, b.constant("dt_bias", heads, "linear_attn.dt_bias"))
    mixed = convolved(b, flat, spec.setting("linear_conv_kernel_dim"), "linear_attn.conv1d.weight")
    q, k, v = (
        b.reshape(f"{kind}_heads", b.op("silu", f"{kind}_silu", y), 1, -1, *shape)
        for (kind, shape), y in zip(shapes.items(), mixed, strict=True)
    )
    # An RMS norm leaves a vector √key_size long where the paper has 1. The rule's `gain` makes up for that in the keys,
    # and the last norm, with a larger eps, for the rest.
    q, k = (b.op("rms_norm", kind, y, eps=_L2_EPS / key_size) for kind, y in (("q", q), ("k", k)))
    inputs = (q, k, v, rate, decay, b.constant("a_log", heads, "linear_attn.A_log"))
    read = b.op("delta_rule", "read", *inputs, shape=v.shape, gain=1 / key_size)
    normed = b.rms_norm("output_gain", read, spec.rms_norm_eps * key_size, "linear_attn.norm")
    gated = b.op("mul", "gated", b.reshape("merged", normed, 1, -1, heads * size), gate)
    return b.linear("out_proj", gated, spec.hidden_size, source="linear_attn.out_proj")
