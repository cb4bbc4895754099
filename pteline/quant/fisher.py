"""Fisher information says what an error in each weight costs in KL. One backward pass gives it, a block at a time.

The gradient is that of tokens which the model draws itself, so its second moment is the curvature of the KL.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pteline.ir.graph import POSITIONS, Graph, Node
from pteline.ir.interpreter import evaluate
from pteline.ir.model import Model
from pteline.ir.streaming import OnBlock, Values, run_block
from pteline.ir.structure import Structure
from pteline.model.spec import EMBEDDING, HEAD
from pteline.quant.devices import FastOperators
from pteline.quant.forms import EMBEDDING_MIX, HEAD_MIX
from pteline.quant.hessian import Hessian, mirrored, plus_square
from pteline.quant.methods.yaqa import share_left_by_rows
from pteline.quant.statistics import FREQUENCIES, HEAD_INPUTS, frequencies_of
from pteline.quant.windows import CALIBRATION_WINDOW

FISHER_FILE = "sensitivity.safetensors"
# Suffixes to a part's name.
ROWS = ".rows"  # the KL of an error of variance 1 in each weight of a row, after GPTQ
FIRST = ".first"  # how many ordinary tokens a window's first is worth; every later one attends to it
OUTPUTS = ".outputs"  # of queries and keys: the second moment of the gradient, by head
CURVATURE = ".curvature"  # of a table that is looked up: the mean square of the gradient
EMBEDDING_CURVATURE = EMBEDDING + CURVATURE

_USUAL_TOKENS = 16384  # GPTQ is judged at the damping of a default run
_MOST_COLUMNS = 2048  # and on this many of a wide layer's columns
_EMBEDDING_SHARE = 0.2  # of the head's curvature, where no backward pass has measured it


class _GradientSums(FastOperators):
    """Sums, for each linear of a block, what its inputs and its outputs' gradients say."""

    def __init__(self, model: Model, dtype: torch.dtype, head_sizes: dict[str, int]) -> None:
        super().__init__(model, dtype)
        self.sums: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.head_products: Tensor | int = 0
        self._head_sizes, self._tables = head_sizes, defaultdict[str, list[Tensor]](list)
        self._first_readers: dict[str, str] = {}  # of each linear's input
        self._readers: dict[str, str] = {}

    def __call__(self, node: Node, *inputs: Any) -> Tensor:
        y, name = super().__call__(node, *inputs), node.part_name
        if node.op == "embedding" and name != EMBEDDING:
            y.requires_grad_().register_hook(lambda gradient: self._tables[name].append(gradient.square().mean()))
        return y

    def linear(self, node: Node, x: Tensor) -> Tensor:
        name, rows, y = node.part_name, x.detach().flatten(0, -2), super().linear(node, x)
        self._first_readers[name] = self._readers.setdefault(node.inputs[0], name)
        if name == HEAD:
            self.head_products = self.head_products + rows.T @ rows
        else:
            y.requires_grad_().register_hook(lambda gradient: self._observe(name, rows, gradient.flatten(0, -2)))
        return y

    def _observe(self, name: str, x: Tensor, gradient: Tensor) -> None:
        lengths = x[1:].norm(dim=1, keepdim=True).clamp(min=1e-20)
        directions, scaled = x[1:] / lengths, gradient[1:] * lengths
        found = {
            "first": gradient[0].square().sum(),
            "others": gradient[1:].square().sum(1).mean(),
            "rows": scaled.square().sum(0),
        }
        if name in self._head_sizes:
            by_head = scaled.view(len(scaled), -1, self._head_sizes[name]).transpose(0, 1)
            found["outputs"] = by_head.mT @ by_head
        sums = self.sums[name]
        sums |= {key: sums.get(key, 0) + value for key, value in found.items()}
        if self._first_readers[name] == name:
            sums["inputs"] = plus_square(sums.get("inputs"), directions[:, :_MOST_COLUMNS].to(self.dtype))

    def results(self, tokens: int) -> dict[str, Tensor]:
        results = {name + CURVATURE: torch.stack(means).mean() for name, means in self._tables.items()}
        shares = {
            name: Hessian.over(mirrored(sums["inputs"]), _USUAL_TOKENS).share_left()
            for name, sums in self.sums.items()
            if "inputs" in sums
        }
        for name, sums in self.sums.items():
            left = shares[self._first_readers[name]]
            if "outputs" in sums:
                results[name + OUTPUTS] = sums["outputs"] / tokens
                left = left * share_left_by_rows(sums["outputs"])
            results[name + ROWS] = sums["rows"] * left.float() / (2 * tokens)
            results[name + FIRST] = sums["first"] / sums["others"].clamp(min=1e-30)
        return results


def measure_fisher(
    model: Model, inputs: list[Values], seed: int, on_block: OnBlock, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    graph, inputs, device = model.graph, list(inputs), inputs[0][POSITIONS].device
    count, tokens = len(graph.blocks), sum(len(values[POSITIONS]) for values in inputs)
    head_sizes, drawn, results = Structure(graph).queries_and_keys(), _DrawnTokens(seed), dict[str, Tensor]()
    gradients: list[Values] = [{} for _ in inputs]
    with tempfile.TemporaryDirectory() as folder:
        for index in range(count):
            torch.save([{name: x.cpu() for name, x in values.items()} for values in inputs], Path(folder, str(index)))
            if index < count - 1:
                run_block(FastOperators(model, dtype), index, inputs)
            on_block(index + 1, 3 * count)
        for index, block in reversed(list(enumerate(graph.blocks))):
            observer, wanted = _GradientSums(model, dtype, head_sizes), graph.carried_into(index + 1)
            if index == 0:
                later = torch.cat([each[block.result].flatten(0, -2)[1:] for each in gradients])
                results[EMBEDDING_CURVATURE] = later.square().mean()
            for number, values in enumerate(torch.load(Path(folder, str(index)))):
                values = {name: x.to(device).requires_grad_(x.is_floating_point()) for name, x in values.items()}
                for piece in [values] if index < count - 1 else _pieces(graph, values):
                    outputs = evaluate(block.nodes, piece, wanted, observer)
                    given = gradients[number] or {graph.result: drawn.gradient(outputs[graph.result])}
                    names = [name for name in given if outputs[name].requires_grad]
                    torch.autograd.backward([outputs[name] for name in names], [given[name] for name in names])
                gradients[number] = {name: x.grad for name, x in values.items() if x.grad is not None}
            if isinstance(observer.head_products, Tensor):
                results[HEAD_INPUTS] = observer.head_products / tokens
            results |= observer.results(tokens)
            on_block(3 * count - 2 * index, 3 * count)
    results[FREQUENCIES] = frequencies_of(drawn.variances / tokens)
    return {name: tensor.cpu() for name, tensor in results.items()}


def _pieces(graph: Graph, values: Values) -> Iterator[Values]:
    """Yield the head's inputs a window's worth of tokens at a time: a long conversation's logits take gigabytes."""
    axes = {name: graph.by_name[name].token_axis for name in values}
    tokens = max(x.shape[axes[name]] for name, x in values.items())
    count = ceil(tokens / CALIBRATION_WINDOW)
    for number in range(count):
        yield {name: x.tensor_split(count, axes[name])[number] for name, x in values.items()}


class _DrawnTokens:
    def __init__(self, seed: int) -> None:
        self._random = torch.Generator().manual_seed(seed)
        self.variances: Any = 0

    def gradient(self, logits: Tensor) -> Tensor:
        """Return that of the cross-entropy with a token that is drawn from each row."""
        chances = logits.detach().flatten(0, -2).softmax(-1)
        self.variances = self.variances + (chances * (1 - chances)).sum(0)
        # On the CPU, since a GPU's running sums do not repeat exactly.
        drawn = torch.searchsorted(chances.cpu().cumsum(-1), torch.rand(len(chances), 1, generator=self._random))
        drawn = drawn.clamp(max=chances.shape[1] - 1).to(logits.device)
        return chances.scatter(1, drawn, chances.gather(1, drawn) - 1).view(logits.shape)


def table_hessian(model: Model, measured: dict[str, Tensor]) -> Hessian:
    """Return the curvature of the KL along a row of the head's table, per unit of the row's frequency."""
    hessian = measured[HEAD_INPUTS]
    if HEAD_MIX in model.graph.parts:
        hessian = (mix := model.weight(HEAD_MIX)) @ hessian @ mix.T
    if EMBEDDING_MIX in model.graph.parts:
        looked_up = (mix := model.weight(EMBEDDING_MIX)).T @ mix
        if EMBEDDING_CURVATURE in measured:
            worth = measured[EMBEDDING_CURVATURE] / measured[FREQUENCIES].sum().clamp(min=1e-20)
        else:
            worth = _EMBEDDING_SHARE * hessian.diagonal().sum() / looked_up.diagonal().sum()
        hessian = hessian + worth * looked_up
    return Hessian.over(hessian, _USUAL_TOKENS)
