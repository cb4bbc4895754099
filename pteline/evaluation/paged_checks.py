"""That a paged file gives a conversation the same logits in company as alone."""

import torch
from torch import Tensor

from pteline.evaluation.metrics import Window, session_logits
from pteline.quant.windows import repeated
from pteline.runtime.paged import PagedModel

_CONVERSATIONS, _LONGEST, _DECODED = 3, 96, 24


def alone_and_batched(model: PagedModel, text: list[list[int]]) -> tuple[list[Window], Tensor, Tensor]:
    """Return conversations of unequal length, whose shared start ends inside a block, and their logits either way."""
    allocator = model.allocator
    count = max(1, min(_CONVERSATIONS, model.sequences, allocator.blocks // 2))
    length = min(_LONGEST, model.context, max(4, (allocator.blocks // count - 1) * allocator.block_size))
    stream, decoded = repeated(text, count * length), max(2, min(_DECODED, length // 4))
    shared = stream[: min(allocator.block_size + 3, length // 4)]
    windows = [
        Window(
            tokens := (shared + stream[number * length + len(shared) :])[: length - number], len(tokens) - decoded - 1
        )
        for number in range(count)
    ]
    alone = torch.cat([session_logits(model, window) for window in windows])
    model.reset()
    held, rows = [], []
    for prompt in (window.tokens[: window.first + 1] for window in windows):
        held.append(allocator.start(prompt))
        rows.append(model.feed_one(held[-1], prompt[len(held[-1].tokens) :]))
    steps = [torch.stack(rows)]
    for step in range(decoded - 1):
        steps.append(model.feed_each([(own, [w.targets[step]]) for own, w in zip(held, windows, strict=True)]))
    for own in held:
        allocator.release(own)
    return windows, alone, torch.stack(steps, 1).flatten(0, 1)
