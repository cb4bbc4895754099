"""The logits of any model at a window's scored positions: transformers', a graph's, or those that a file gave."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Scorer, Window
from pteline.ir.devices import best_device, on_device
from pteline.ir.interpreter import value_of
from pteline.ir.streaming import OnBlock, Values, inputs_of, run_blocks
from pteline.ir.torch_operators import TorchOperators
from pteline.model.reader import Checkpoint
from pteline.model.reference import reference_of

LogitsOf = Callable[[int], Tensor]  # by the index of a window


class Logits:
    """A subclass takes texts to states that are far smaller than logits, and a state to logits."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, ...], Any] = {}

    def states(self, texts: list[list[int]], on_block: OnBlock | None) -> list[Any]:
        raise NotImplementedError

    def head(self, state: Any, positions: list[int]) -> Tensor:
        raise NotImplementedError

    def following(self, pieces: list[list[int]], pasts: list[dict[str, Any]]) -> list[Tensor]:
        """Return the logits after each piece of text. Its past starts empty, and keeps the pieces before it."""
        raise NotImplementedError

    def keep(self, windows: Iterable[Window], states: Iterable[Any]) -> None:
        self._states |= zip((window.fed for window in windows), states, strict=True)

    def forget(self) -> None:
        """Free the weights that the head holds."""

    def prepare(self, windows: Iterable[Window], on_block: OnBlock | None = None) -> None:
        """Run the texts that are new. They go together, since each pass reads every weight."""
        if new := list(dict.fromkeys(window.fed for window in windows if window.fed not in self._states)):
            self._states |= zip(new, self.states(list(map(list, new)), on_block), strict=True)

    def __call__(self, *windows: Window) -> Tensor:
        self.prepare(windows)
        return torch.cat([self.head(self._states[window.fed], window.scored) for window in windows])

    def once(self, windows: list[Window]) -> LogitsOf:
        """Run windows without keeping their states."""
        states = self.states([list(window.fed) for window in windows], None)
        return lambda index: self.head(states[index], windows[index].scored)


class ReferenceLogits(Logits):
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._reference = reference_of(checkpoint, dtype=dtype)

    def states(self, texts: list[list[int]], on_block: OnBlock | None) -> list[Tensor]:
        return self._reference.states(texts, on_block)

    def head(self, state: Tensor, positions: list[int]) -> Tensor:
        return self._reference.head(state[positions])


class GraphLogits(Logits):
    def __init__(self, operators: TorchOperators) -> None:
        super().__init__()
        self._operators, self._graph, self._device = operators, operators.model.graph, best_device()
        operators.model = on_device(operators.model, self._device)

    def states(self, texts: list[list[int]], on_block: OnBlock | None) -> list[Values]:
        return run_blocks(self._operators, inputs_of(texts, self._device), -1, on_block)

    def forget(self) -> None:
        self._operators.forget()

    def head(self, state: Values, positions: list[int]) -> Tensor:
        graph, at = self._graph, torch.tensor(positions, dtype=torch.int64).to(self._device)
        picked = {name: x.index_select(graph.by_name[name].token_axis, at) for name, x in state.items()}
        return value_of(graph.blocks[-1].nodes, picked, graph.result, self._operators).flatten(0, -2).cpu()


class RecordedLogits(Logits):
    def record(self, window: Window, logits: Tensor) -> None:
        self._states.setdefault(window.fed, {}).update(zip(window.scored, logits, strict=False))

    def positions(self, window: Window) -> list[int]:
        """Return all that are recorded for this window's text."""
        return sorted(self._states.get(window.fed, ()))

    def head(self, state: dict[int, Tensor], positions: list[int]) -> Tensor:
        return torch.stack([state[position] for position in positions])


def compare(
    expected: Callable[[Window], Tensor], actual: Callable[[Window], Tensor], windows: Sequence[Window]
) -> Score:
    scorer = Scorer()
    for window in windows:
        scorer.add_window(expected(window), actual(window), window)
    return scorer.score()
