"""Running many inputs through a model, with one block's weights in memory at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pteline.ir.graph import MEDIA, POSITIONS, TOKENS
from pteline.ir.interpreter import evaluate
from pteline.ir.torch_operators import TorchOperators

Values = dict[str, Tensor]  # by node, for one input
OnBlock = Callable[[int, int], None]


def inputs_of(windows: Sequence[list[int]], device: torch.device | str = "cpu") -> list[Values]:
    return [{TOKENS: torch.tensor([w]).to(device), POSITIONS: torch.arange(len(w)).to(device)} for w in windows]


def run_block(operators: TorchOperators, index: int, inputs: list[Values]) -> None:
    """Replace each input's values by those that the block carries on."""
    graph = operators.model.graph
    wanted = graph.carried_into(index + 1)
    for number, values in enumerate(inputs):
        inputs[number] = evaluate(graph.blocks[index].nodes, values, wanted, operators)
    operators.forget()


@torch.no_grad()
def run_blocks(
    operators: TorchOperators, inputs: list[Values], stop: int | None = None, on_block: OnBlock | None = None
) -> list[Values]:
    """Return the values that go into the block at `stop`, or else the graph's result."""
    indices, inputs = range(len(operators.model.graph.blocks))[:stop], list(inputs)
    operators.forget()
    for index in indices:
        run_block(operators, index, inputs)
        if on_block:
            on_block(index + 1, len(indices))
    return inputs


def encoded(operators: TorchOperators, inputs: Tensor) -> Tensor:
    """Return an encoder's rows for normalised tiles or chunks."""
    results = run_blocks(operators, [{MEDIA: x} for x in inputs.split(1)])
    return torch.cat([values[operators.model.graph.result][0] for values in results])
