"""Driving a file with a paged cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pteline.runtime.blocks import BlockAllocator, Held
from pteline.runtime.contracts import COPY_METHOD, PAGED_METHOD, check_room
from pteline.runtime.encoding import Encoder


class PagedModel:
    """As a `Session` it has one conversation. Others can share its pool through `allocator` and `feed_each`."""

    encoder: Encoder | None = None
    accepted = 0

    def __init__(self, program: Any) -> None:
        def metadata(name: str) -> int:
            return program.load_method(name).execute([])[0]

        self.chunk, self.context = metadata("get_max_seq_len"), metadata("get_max_context_len")
        self.sequences = metadata("get_max_sequences")
        self.allocator = BlockAllocator(metadata("get_n_blocks"), metadata("get_block_size"))
        self._program = program  # the methods' memory belongs to it
        self._forward, self._copy = program.load_method(PAGED_METHOD), program.load_method(COPY_METHOD)
        self._own: Held | None = None

    def call(self, tokens: Sequence[list[int]], tables: Sequence[list[int]], pasts: Sequence[int]) -> Tensor:
        """The logits [sequences, vocabulary] after each sequence's last token."""
        width = max(map(len, tables))
        inputs = (
            [token for own in tokens for token in own],
            [table + [0] * (width - len(table)) for table in tables],
            pasts,
            [0, *accumulate(map(len, tokens))],
        )
        return self._forward.execute([torch.tensor(each) for each in inputs])[0]

    def feed_each(self, feeds: Sequence[tuple[Held, list[int]]]) -> Tensor:
        """In one call."""
        pasts = [len(held.tokens) for held, _ in feeds]
        for held, tokens in feeds:
            check_room(len(held.tokens) + len(tokens), self.context)
            if copy := self.allocator.extend(held, tokens):
                self._copy.execute([torch.tensor([block]) for block in copy])
        return self.call([tokens for _, tokens in feeds], [held.blocks for held, _ in feeds], pasts)

    def feed_one(self, held: Held, tokens: list[int]) -> Tensor:
        """In chunks."""
        check_room(len(held.tokens) + len(tokens), self.context)
        chunks = (tokens[start : start + self.chunk] for start in range(0, len(tokens), self.chunk))
        return [self.feed_each([(held, chunk)]) for chunk in chunks][-1][0]

    @property
    def position(self) -> int:
        return len(self._own.tokens) if self._own else 0

    @property
    def longest_stock_prompt(self) -> int:
        return self.context - 1

    def feed(self, tokens: list[int]) -> Tensor:
        self._own = self._own or self.allocator.start([])
        return self.feed_one(self._own, tokens)

    def reset(self) -> None:
        if self._own:
            self.allocator.release(self._own)
        self._own = None
