"""Our own decoder as a `Graph`, for a backend that builds from one."""

import torch
from torch import Tensor, nn

from pteline.model.decoder import AfterAttention, BeforeAttention, Head, Linear, Parts, Weights
from pteline.model.graph import Graph, own_attentions
from pteline.model.rope import Angles
from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, HEAD_COMMON, ModelSpec
from pteline.passes.flattening import Names, flatten
from pteline.passes.paged_operator import PAGED_ATTENTION


class _Unread(Parts):
    """Its linears and tables have their shapes and take no memory. It remembers what each is called."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        super().__init__(spec, weights)
        self.names: dict[int, str] = {}

    def blank(self, name: str) -> Tensor:
        tensor = torch.zeros(1).expand(self.weights[f"{name}.weight"].shape)
        self.names[tensor.data_ptr()] = name
        return tensor

    def linear(self, name: str) -> nn.Module:
        return Linear(self.blank(name))


class _TraceableDecoder(nn.Module):
    def __init__(self, parts: _Unread, context: int) -> None:
        super().__init__()
        layers = range(parts.spec.num_hidden_layers)
        self.table, self.mix = nn.Buffer(parts.blank(EMBEDDING)), parts.mix(EMBEDDING_MIX)
        self.common = (
            nn.Buffer(parts.blank(HEAD_COMMON)) if parts.has(EMBEDDING_MIX) and parts.has(HEAD_COMMON) else None
        )
        self.before = nn.ModuleList(BeforeAttention(parts, index) for index in layers)
        self.after = nn.ModuleList(AfterAttention(parts, index) for index in layers)
        self.angles, self.head, self.layers = Angles(parts.spec), Head(parts), own_attentions(parts.spec, context)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = torch.embedding(self.table, tokens := tokens.view(1, -1))
        if self.common is not None:
            x = x + torch.embedding(self.common, tokens.clamp(max=len(self.common) - 1))
        x, unused = self.mix(x), [torch.zeros(1) for _ in range(5)]
        for before, after, layer, angles in zip(
            self.before, self.after, self.layers, self.angles(positions), strict=True
        ):
            q, k, v = (each.squeeze(0) for each in before(x, *angles))
            x = after(x, PAGED_ATTENTION(q, k, v, *unused, layer.scale, layer.window, None).unsqueeze(0))
        return self.head(x)


def graph_of_decoder(spec: ModelSpec, weights: Weights, context: int) -> tuple[Graph, dict[str, Tensor]]:
    """Also gives its constants. Its linears and tables are those of `weights`, by name."""
    parts, inputs = _Unread(spec, weights), tuple(torch.zeros(5, 1, dtype=torch.int64) for _ in range(2))
    module = torch.export.export(_TraceableDecoder(parts, context), inputs).module(check_guards=False)
    graph, tensors = flatten(module, Names(parts.names, parts.names))
    constants = {f"{node.name}.weight" for node in graph.nodes if node.op == "constant"}
    return graph, {name: tensors[name] for name in constants}
