"""SwiGLU and GeGLU (Shazeer, 2020)."""

from pteline.ir.builder import Builder
from pteline.ir.graph import Node
from pteline.model.spec import ModelSpec


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    width = spec.mlp_widths[index] if spec.mlp_widths else spec.intermediate_size

    def project(kind: str) -> Node:
        source = f"mlp.{'gate_up' if spec.fused_projections else kind}_proj"
        return b.linear(f"{kind}_proj", x, width, spec.mlp_bias, source)

    gate, up = project("gate"), project("up")
    gated = b.op("mul", "gated", b.op(spec.activation, spec.activation.removesuffix("_tanh"), gate), up)
    return b.linear("down_proj", gated, spec.hidden_size, spec.mlp_bias, "mlp.down_proj")
