"""Grouped-query attention with RoPE, and optionally a norm on queries and keys, a window and a soft cap."""

from pteline.ir.builder import Builder
from pteline.ir.graph import POSITIONS, AttentionShape, Node
from pteline.model.spec import ModelSpec


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    heads, kv_heads, size = spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim

    def project(kind: str, count: int) -> Node:
        source = f"self_attn.{'qkv' if spec.fused_projections else kind}_proj"
        flat = b.linear(f"{kind}_proj", x, count * size, spec.qkv_bias, source)
        split = b.reshape(f"{kind}_heads", flat, 1, -1, count, size)
        is_normed = spec.qk_norm and kind != "v"
        return b.rms_norm(f"{kind}_norm", split, spec.rms_norm_eps, f"self_attn.{kind}_norm") if is_normed else split

    cos, sin = _rotary_tables(b, spec, index)
    q, k, v = project("q", heads), project("k", kv_heads), project("v", kv_heads)
    shape = AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        key_size=size,
        value_size=size,
        scale=size**-0.5,  # any other is folded into the queries
        window=spec.attention[index].window,
        cap=spec.attn_logit_softcapping,
    )
    attended = b.op(
        "attention", "attended", b.op("rope", "q", q, cos, sin), b.op("rope", "k", k, cos, sin), v, **dict(shape)
    )
    merged = b.reshape("merged", attended, 1, -1, heads * size)
    return b.linear("o_proj", merged, spec.hidden_size, spec.output_bias, "self_attn.o_proj")


def _rotary_tables(b: Builder, spec: ModelSpec, index: int) -> list[Node]:
    """Layers with the same RoPE name these alike, so that a file computes them once."""
    ropes, size = [layer.rope for layer in spec.attention], spec.head_dim
    name, shape = f"rope.{ropes.index(rope := ropes[index])}", [1, -1, 1, size]
    settings = {"rope": rope and rope.model_dump(), "size": size}
    b.add(Node(name=name, op="angles", inputs=[POSITIONS], shape=shape, settings=settings))
    return [b.add(Node(name=f"{name}.{op}", op=op, inputs=[name], shape=shape)) for op in ("cos", "sin")]
