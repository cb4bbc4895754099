"""Grouped-query attention with RoPE, and optionally norms, a window, a soft cap, a gate or another's cache."""

from pteline.ir.builder import Builder
from pteline.ir.graph import POSITIONS, AttentionShape, Excerpt, Node
from pteline.model.spec import ModelSpec, layer_name


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    layer, heads, size = spec.attention[index], spec.num_attention_heads, spec.head_dim_of(index)
    kv_heads, eps = layer.num_key_value_heads or spec.num_key_value_heads, spec.rms_norm_eps

    def project(kind: str, count: int) -> Node:
        if not spec.attention_gate or kind in "kv":
            source = f"self_attn.{'qkv' if spec.fused_projections else kind}_proj"
            return b.linear(f"{kind}_proj", x, count * size, spec.qkv_bias, source)
        # Each head's gate follows its queries.
        view, half = (count, 2, size, spec.hidden_size), (0, 1) if kind == "q" else (1, 2)
        spans = ((0, count), half, (0, size), (0, spec.hidden_size))
        place = Excerpt(shape=(2 * count * size, spec.hidden_size), view=view, spans=spans)
        return b.linear(f"{kind}_proj", x, count * size, spec.qkv_bias, "self_attn.q_proj", place)

    def split(kind: str, count: int) -> Node:
        return b.reshape(f"{kind}_heads", project(kind, count), 1, -1, count, size)

    def normed(kind: str, x: Node) -> Node:
        return b.rms_norm(f"{kind}_norm", x, eps, f"self_attn.{kind}_norm") if spec.qk_norm else x

    cos, sin = _rotary_tables(b, spec, index)
    q = normed("q", split("q", heads))
    gate = b.op("sigmoid", "sigmoid", project("gate", heads)) if spec.attention_gate else None
    if layer.cache_of is None:
        k = normed("k", plain := split("k", kv_heads))
        v = plain if layer.values_from_keys else split("v", kv_heads)
        v = b.op("rms_norm", "v_norm", v, eps=eps) if spec.value_norm else v
        q, k = b.op("rope", "q", q, cos, sin), b.op("rope", "k", k, cos, sin)
    else:
        q = b.op("rope", "q", q, cos, sin)
        k, v = map(b.earlier, b.earlier(f"{layer_name(layer.cache_of)}.attn.attended").inputs[1:])
    shape = AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        key_size=size,
        value_size=size,
        scale=size**-0.5,  # any other is folded into the queries
        window=layer.window,
        cap=spec.attn_logit_softcapping,
    )
    merged = b.reshape("merged", b.op("attention", "attended", q, k, v, **dict(shape)), 1, -1, heads * size)
    merged = b.op("mul", "gated", merged, gate) if gate else merged
    return b.linear("o_proj", merged, spec.hidden_size, spec.output_bias, "self_attn.o_proj")


def _rotary_tables(b: Builder, spec: ModelSpec, index: int) -> list[Node]:
    """Layers with the same RoPE name these alike, so that a file computes them once."""
    kinds = [(layer.rope, spec.head_dim_of(number)) for number, layer in enumerate(spec.attention)]
    rope, size = kinds[index]
    name, shape = f"rope.{kinds.index((rope, size))}", [1, -1, 1, size]
    settings = {"rope": rope and rope.model_dump(), "size": size}
    b.add(Node(name=name, op="angles", inputs=[POSITIONS], shape=shape, settings=settings))
    return [b.add(Node(name=f"{name}.{op}", op=op, inputs=[name], shape=shape)) for op in ("cos", "sin")]
