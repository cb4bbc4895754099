"""What a forward pass says of the float model: each channel that a method will prepare, and the likely tokens."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from pteline.ir.graph import POSITIONS, Node
from pteline.ir.interpreter import value_of
from pteline.ir.model import Model
from pteline.ir.streaming import OnBlock, Values, run_blocks
from pteline.ir.structure import Structure
from pteline.model.spec import HEAD
from pteline.quant.devices import FastOperators

STATISTICS_FILE = "statistics.safetensors"
# Suffixes to a part's name. The first token can dominate a mean square; it cannot dominate a mean share of the power.
MEAN_SQUARES, SHARES = ".mean_squares", ".shares"  # of a gated linear
MEANS, DEVIATIONS = ".means", ".deviations"  # after the first token, where the residual cannot be rotated
FREQUENCIES = f"{HEAD}.frequencies"  # the mean of p (1 - p) for each token
HEAD_INPUTS = f"{HEAD}.inputs"  # the mean of x xᵀ, in the basis that quantize will use
_UNSEEN_SHARE = 0.2  # other text has other words
_LOGIT_ROWS = 128  # of each input


def frequencies_of(variances: Tensor) -> Tensor:
    return torch.lerp(variances, variances.mean(), _UNSEEN_SHARE)


class _ChannelSums(FastOperators):
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        structure = Structure(model.graph)
        self._gated, self._is_centred = structure.gated_linears(), not structure.residual()
        self.sums: Any = Counter()

    def linear(self, node: Node, x: Tensor) -> Tensor:
        self.observe(node.part_name, x)
        return super().linear(node, x)

    def observe(self, part: str, x: Tensor) -> None:
        if self._is_centred:
            later = x.flatten(0, -2)[1:].double()
            self.sums[part + MEANS] += later.sum(0)
            self.sums[part + DEVIATIONS] += later.square().sum(0)
        elif part == HEAD and self.model.graph.is_tied:
            self.sums[HEAD_INPUTS] += (rows := x.flatten(0, -2)).T @ rows
        elif part in self._gated:
            squares = x.flatten(0, -2).square()
            self.sums[part + MEAN_SQUARES] += squares.sum(0)
            self.sums[part + SHARES] += (squares / squares.sum(1, keepdim=True).clamp(min=1e-20)).sum(0)


@torch.no_grad()
def channel_statistics(
    model: Model, inputs: list[Values], on_block: OnBlock | None = None, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    observer, last = _ChannelSums(model, dtype), model.graph.blocks[-1].nodes
    (head,) = (node for node in last if node.part_name == HEAD)
    graph, plain, variances, rows = model.graph, FastOperators(model, dtype), torch.zeros(()), 0
    for values in run_blocks(observer, inputs, -1, on_block):
        observer.observe(HEAD, value_of(last, values, head.inputs[0], observer))
        ends = {
            name: x.movedim(axis := graph.by_name[name].token_axis, 0)[-_LOGIT_ROWS:].movedim(0, axis)
            for name, x in values.items()
        }
        chances = value_of(last, ends, graph.result, plain).flatten(0, -2).softmax(-1)
        variances, rows = variances + (chances * (1 - chances)).sum(0).cpu(), rows + len(chances)
    tokens = sum(len(values[POSITIONS]) for values in inputs)
    means = {n: x.cpu() / (tokens - len(inputs) * n.endswith((MEANS, DEVIATIONS))) for n, x in observer.sums.items()}
    for part in [name.removesuffix(MEANS) for name in means if name.endswith(MEANS)]:
        means[part + DEVIATIONS] = (means[part + DEVIATIONS] - means[part + MEANS] ** 2).clamp(min=0).sqrt()
    return {name: mean.float() for name, mean in means.items()} | {FREQUENCIES: frequencies_of(variances / rows)}
