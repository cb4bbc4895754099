"""LFM2's mixer: a short causal convolution on each channel, between two gates."""

from pteline.ir.builder import Builder
from pteline.ir.graph import Excerpt, Node
from pteline.model.spec import ModelSpec

SCOPE = "conv"


def describe(b: Builder, x: Node, spec: ModelSpec, index: int) -> Node:
    width, taps, has_bias = spec.hidden_size, spec.setting("conv_L_cache"), bool(spec.setting("conv_bias"))
    before, after, inner = (b.linear(f"{kind}_proj", x, width, has_bias, "conv.in_proj") for kind in "bcx")
    (y,) = convolved(b, [b.op("mul", "gated", before, inner)], taps, "conv.conv.weight")
    if has_bias:
        y = b.op("add", "biased", y, b.constant("bias", width, "conv.conv.bias"))
    return b.linear("out_proj", b.op("mul", "result", y, after), width, has_bias, "conv.out_proj")


def convolved(b: Builder, inputs: list[Node], taps: int, source: str) -> list[Node]:
    """Return the sum of each input's last few tokens, times a weight for each channel and distance.

    `source` is one depthwise kernel [channels, 1, taps] for all the inputs' channels in turn.
    """
    shape, stop, results = (sum(x.shape[-1] for x in inputs), 1, taps), 0, []
    named = {x.name.rpartition(".")[2]: x for x in inputs}
    delayed = {
        name: [x, *(b.op("delay", f"{name}_{steps}_ago", x, steps=steps) for steps in range(1, taps))]
        for name, x in named.items()
    }
    for name, x in named.items():
        channels, terms = (stop, stop := stop + x.shape[-1]), list[Node]()
        for steps, earlier in enumerate(delayed[name]):
            place = Excerpt(shape=shape, spans=(channels, (0, 1), (taps - 1 - steps, taps - steps)))
            tap = b.constant(f"{name}_tap_{steps}", x.shape[-1], source, place)
            term = b.op("mul", f"{name}_term_{steps}", earlier, tap)
            terms.append(b.op("add", f"{name}_sum_{steps}", terms[-1], term) if terms else term)
        results.append(terms[-1])
    return results
