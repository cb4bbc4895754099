"""That a paged file gives a conversation the same logits in company as alone."""

import torch

from pteline.evaluation.ladder import repeated
from pteline.evaluation.measurements import Score
from pteline.evaluation.metrics import Window, difference, session_logits
from pteline.runtime.paged import PagedModel

_CONVERSATIONS, _LONGEST, _DECODED = 3, 96, 24


def batched_against_alone(model: PagedModel, text: list[list[int]]) -> Score:
    """The conversations are of unequal length, and share a start that ends inside a block."""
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
    return difference(alone, torch.stack(steps, 1).flatten(0, 1))
