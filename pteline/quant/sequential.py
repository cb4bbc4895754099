"""Rounding a model one linear after another, each fitted to what the rounded ones before it really give.

The calibration inputs run through two copies of a block at a time: the float one, and the one being rounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from pteline.ir.graph import Node
from pteline.ir.interpreter import evaluate, needed, value_of
from pteline.ir.model import Model, Overlaid, Weights
from pteline.ir.streaming import Values
from pteline.ir.structure import Structure, Writer
from pteline.model.spec import EMBEDDING, HEAD
from pteline.quant.devices import FastOperators
from pteline.quant.encodings import WeightEncoding
from pteline.quant.fisher import table_hessian
from pteline.quant.fitting import Rounded, fitted_reader, round_weight, round_writer
from pteline.quant.forms import EMBEDDING_MIX, HEAD_COMMON, common_rows
from pteline.quant.hessian import Hessian, Products, WindowRows
from pteline.quant.methods.rtn import round_to_nearest
from pteline.quant.setup import Setup
from pteline.quant.simulation import dequantize
from pteline.quant.statistics import HEAD_INPUTS


@dataclass(frozen=True)
class RoundedBlock:
    name: str
    rounded: dict[str, Rounded]  # by part
    weights: Weights  # for its other tensors
    error: float = 0.0  # of the residual after it, as a share of each token's power
    state: dict[str, Any] = field(default_factory=dict)  # all that the blocks after it need from it


@torch.no_grad()
def round_blocks(
    model: Model, setup: Setup, inputs: list[Values], done: int = 0, state: dict[str, Any] | None = None
) -> Iterator[RoundedBlock]:
    """Yield the blocks after the first `done`, the last of which gave `state`. With no inputs, round to nearest."""
    rounder = _Rounder(model, setup, state or {"exact": list(inputs), "actual": list(inputs), "rounded": {}})
    for index in range(done, len(model.graph.blocks)):
        yield rounder.round_block(index)


class _RoundedOperators(FastOperators):
    def __init__(self, model: Model, exact: FastOperators, rounded: dict[str, Rounded]) -> None:
        super().__init__(model, exact.dtype)
        self._exact, self._rounded = exact, rounded

    def read(self, part: str) -> tuple[Tensor, Tensor | None]:
        if part not in self._rounded:
            return self._exact.read(part)
        if part not in self.held:
            self.held[part] = dequantize(*self._rounded[part]), self.model.bias(part)
        return self.held[part]


@dataclass
class _Stream:
    """Each input's values in one copy of the model. It holds few, and computes the others when they are asked for."""

    operators: FastOperators
    inputs: list[Values]
    nodes: list[Node] = field(default_factory=list)  # of the block
    carried: list[str] = field(default_factory=list)  # out of it

    def each(self, name: str) -> Iterator[Tensor]:
        return (value_of(self.nodes, values, name, self.operators).flatten(0, -2) for values in self.inputs)

    def advance_to(self, *names: str) -> None:
        """Hold these values from now on, and no earlier one that only they needed."""
        for number, values in enumerate(self.inputs):
            values = values | evaluate(self.nodes, values, names, self.operators)
            read = {name for node in needed(self.nodes, self.carried, values) for name in node.inputs}
            self.inputs[number] = {name: x for name, x in values.items() if name in read or name in self.carried}
        self.operators.forget()


class _Rounder:
    def __init__(self, model: Model, setup: Setup, state: dict[str, Any]) -> None:
        self.model, self.graph, self.structure = model, model.graph, Structure(model.graph)
        self.setup, self.schemes, self._biases = setup, setup.encodings.weights, dict[str, Tensor]()
        self.rounded: dict[str, Rounded] = state["rounded"]
        self.exact = _Stream(FastOperators(model, setup.dtype), state["exact"])
        self._feeding_attention = self.structure.keys_and_values()
        self.corrected = Model(model.graph, Overlaid(model.weights, self._biases))
        self.actual = _Stream(_RoundedOperators(self.corrected, self.exact.operators, self.rounded), state["actual"])
        self._products: dict[str, Products] = {}  # of the last input, which the next linear may read too

    def round_block(self, index: int) -> RoundedBlock:
        block, carried = self.graph.blocks[index], self.graph.carried_into(index + 1)
        for stream in (self.exact, self.actual):
            stream.nodes, stream.carried = block.nodes, carried
        for node in block.nodes:
            if (scheme := self.schemes.get(node.part_name)) and node.part_name not in self.rounded:
                self._round_node(node, scheme)
        error, state = 0.0, dict[str, Any]()
        if block is not self.graph.blocks[-1]:  # the logits of all the text would take gigabytes
            for stream in (self.actual, self.exact):
                stream.advance_to(*carried)
            pairs = zip(self.actual.each(block.result), self.exact.each(block.result), strict=True)
            errors = [(_power(x - y) / _power(y)).flatten() for x, y in pairs]
            error = float(torch.cat(errors).mean()) if errors else 0.0
            state = {"exact": self.exact.inputs, "actual": self.actual.inputs, "rounded": self.rounded}
        self._products.clear()
        own = [part.name for part in self.graph.parts_by_block[block.name] if part.name in self.rounded]
        return RoundedBlock(
            block.name, {name: self.rounded.pop(name) for name in own}, self.corrected.weights, error, state
        )

    def _round_node(self, node: Node, scheme: WeightEncoding) -> None:
        part, samples = node.part_name, len(self.actual.inputs) * abs(prod(node.shape[:-1]))
        is_scant = self.setup.methods.needs_full_rank and samples < self.graph.parts[part].shape[1]
        if part == EMBEDDING and EMBEDDING_MIX in self.schemes:
            measured, table = self.setup.statistics | self.setup.fisher, self.model.weight(HEAD)
            self._round(HEAD, table, table_hessian(self.model, measured) if HEAD_INPUTS in measured else None)
            self.rounded[EMBEDDING] = self.rounded[HEAD]
        elif node.op == "embedding" or is_scant or not samples:
            self.rounded[part] = round_to_nearest(self.model.weight(part), scheme)
        elif writer := self.structure.writers.get(node.name):
            self._round_writer(node, writer)
        else:
            self._round_reader(node)

    def _round_reader(self, node: Node) -> None:
        """A linear should give what it gives in the float model."""
        if (name := node.inputs[0]) not in self._products:
            # The text has too few of a table's rows to show what rounding did to the others.
            goals = self.actual if self.structure.before(name, "add").op == "embedding" else self.exact
            pairs = zip(self.actual.each(name), goals.each(name), strict=True)
            examples = (WindowRows(x, y - x, torch.ones_like(x[:, :1])) for x, y in pairs)
            self._products = {name: Products(examples, self.setup.dtype)}
        part, errors, weight = node.part_name, self._products[name], self.exact.operators.read(node.part_name)[0]
        self._round(part, *fitted_reader(part, weight, errors, part in self._feeding_attention, self.setup))
        self._correct_bias(part, errors.mean_x, weight @ (errors.mean_x + errors.mean_y))

    def _round_writer(self, node: Node, writer: Writer) -> None:
        """A linear that adds to the residual should bring it to the float model's; through a norm it cannot."""
        self._products.clear()
        part, (weight, bias) = node.part_name, self.exact.operators.read(node.part_name)
        self.actual.advance_to(node.inputs[0])
        self.exact.advance_to(goal := node.name if writer.is_normed else writer.total)
        triples = zip(
            self.actual.each(node.inputs[0]), self.actual.each(writer.residual), self.exact.each(goal), strict=True
        )
        # The next norm divides a token's error by the token's size.
        examples = [
            WindowRows(x, (y if writer.is_normed else y - start) - (0 if bias is None else bias), 1 / _power(y))
            for x, start, y in triples
        ]
        self.rounded[part], products = round_writer(part, weight, examples, self.setup)
        self._correct_bias(part, products.mean_x, products.mean_y)
        del examples, triples, products  # a wide layer's take hundreds of megabytes
        for stream in (self.actual, self.exact):
            stream.advance_to(writer.total)

    def _correct_bias(self, part: str, mean_x: Tensor, wanted_mean: Tensor) -> None:
        """In a centred graph no input is constant, so only the bias can make up for a drift."""
        if self.setup.encodings.centred and (bias := self.exact.operators.read(part)[1]) is not None:
            self._biases[f"{part}.bias"] = bias + wanted_mean - dequantize(*self.rounded[part]) @ mean_x

    def _round(self, part: str, weight: Tensor, hessian: Hessian | None) -> None:
        self.rounded[part] = round_weight(part, weight, hessian, self.setup)
        if part == HEAD and HEAD_COMMON in self.schemes:
            rows, (codes, scales) = common_rows(self.graph), self.rounded[HEAD]
            lost = weight[:rows] - dequantize(codes[:rows], scales[:rows])
            lost[-1].zero_()
            self.rounded[HEAD_COMMON] = round_to_nearest(lost, self.schemes[HEAD_COMMON])


def _power(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True) + 1e-12
