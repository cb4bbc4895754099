"""The states of convolutions and of the delta rule, as buffers that a file keeps between calls.

The stock runner's `reset()` clears no buffer, and a new one may hold anything. So a call at position 0 clears its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pteline.ir.graph import Node
from pteline.ir.recurrence import by_head


class Opening:
    """Whether a call stands at position 0."""

    def __init__(self, position: Tensor) -> None:
        self.is_first = position[:1] == 0
        self.as_number: Any = self.is_first.long().item()
        torch._check(self.as_number >= 0)
        torch._check(self.as_number <= 1)


class _State(nn.Module):
    """The cache's kernel writes it in place, where an assignment would be copied twice."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.state = nn.Buffer(torch.empty(1, rows, 1, width))

    def read(self, call: Opening) -> Tensor:
        """A file has no branches. So a first call writes zeros to every row, and any other the first row to itself."""
        row, count = torch.where(call.is_first, 0.0, self.state[:, :1]), 1 + call.as_number * (self.state.shape[1] - 1)
        torch.ops.llama.update_cache(row.repeat(1, count, 1, 1), self.state, 0)
        return self.state

    def write(self, new: Tensor) -> None:
        torch.ops.llama.update_cache(new.view(self.state.shape), self.state, 0)


class LastTokens(_State):
    """The last few tokens of one value, for all the `delay` nodes that read it."""

    def __init__(self, delays: list[Node]) -> None:
        self.steps = max(node.settings["steps"] for node in delays)
        super().__init__(self.steps, delays[0].shape[-1])

    def forward(self, x: Tensor, call: Opening) -> dict[int, Tensor]:
        joined, count = torch.cat([self.read(call).view(1, self.steps, -1), x], 1), x.shape[1]
        self.write(joined[:, -self.steps :])
        return {steps: joined.narrow(1, self.steps - steps, count) for steps in range(1, self.steps + 1)}


class DeltaRule(_State):
    def __init__(self, node: Node, key_size: int) -> None:
        self.gain, (heads, size) = node.settings["gain"], node.shape[2:]
        super().__init__(heads * key_size, size)

    def forward(self, call: Opening, *inputs: Tensor) -> Tensor:
        q, k, v, log_decay, rate = (x.contiguous() for x in by_head(*inputs, gain=self.gain))
        before = self.read(call).view(1, v.shape[1], k.shape[3], v.shape[3])
        result, after = torch.ops.llama.gated_delta_rule(q, k, v, log_decay.exp(), rate, before)
        self.write(after)
        return result.transpose(1, 2).contiguous()
