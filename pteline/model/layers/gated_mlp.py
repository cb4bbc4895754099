"""SwiGLU and GeGLU (Shazeer, 2020)."""

from pteline.ir.builder import Builder
from pteline.ir.graph import Node
from pteline.model.spec import ModelSpec


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    def project(kind: str) -> Node:
        source = f"mlp.{'gate_up' if spec.fused_projections else kind}_proj"
        return b.linear(f"{kind}_proj", x, spec.intermediate_size, spec.mlp_bias, source)

    gate, up = project("gate"), project("up")
    gated = b.op("mul", "gated", b.op(spec.activation, spec.activation.removesuffix("_tanh"), gate), up)
    return b.linear("down_proj", gated, spec.hidden_size, spec.mlp_bias, "mlp.down_proj")
