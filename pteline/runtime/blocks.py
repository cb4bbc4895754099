"""Handing out a pool's blocks. Sequences share those of a common prefix, and one that writes gets a copy first."""

from dataclasses import dataclass, field
from itertools import takewhile
from math import ceil

from pteline.errors import InputError


class PoolFullError(InputError):
    pass


@dataclass(eq=False)
class Held:
    """A sequence's tokens that are in the pool, and where."""

    tokens: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)


class BlockAllocator:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.blocks, self.block_size = blocks, block_size
        self.live: list[Held] = []
        self._free = list(reversed(range(blocks)))
        self._holders = [0] * blocks

    @property
    def in_use(self) -> int:
        return self.blocks - len(self._free)

    def start(self, prompt: list[int]) -> Held:
        """It holds the longest start of the prompt that another sequence has, short of the last token."""
        held = Held()
        for other in self.live:
            same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt[:-1], other.tokens, strict=False))))
            if same > len(held.tokens):
                held = Held(prompt[:same], other.blocks[: ceil(same / self.block_size)])
        for block in held.blocks:
            self._holders[block] += 1
        self.live.append(held)
        return held

    def needed(self, held: Held, count: int) -> int:
        """The free blocks that this many more tokens would take."""
        return ceil((len(held.tokens) + count) / self.block_size) - len(held.blocks) + self._must_copy(held)

    def extend(self, held: Held, tokens: list[int]) -> tuple[int, int] | None:
        """Makes room, or changes nothing. Gives a source and a destination if a block must be copied first."""
        if (needed := self.needed(held, len(tokens))) > len(self._free):
            raise PoolFullError(
                f"The cache's pool is full: {len(self.live)} conversations hold {self.in_use} of its {self.blocks} "
                f"blocks of {self.block_size} tokens, and {needed} more are needed. End a conversation, or export with "
                "a larger kv_pool_tokens."
            )
        new, copy = [self._free.pop() for _ in range(needed)], None
        if self._must_copy(held):
            copy = (held.blocks.pop(), new[0])
            self._holders[copy[0]] -= 1
        for block in new:
            self._holders[block] = 1
        held.blocks += new
        held.tokens += tokens
        return copy

    def release(self, held: Held) -> None:
        self.live.remove(held)
        for block in held.blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                self._free.append(block)

    def _must_copy(self, held: Held) -> bool:
        return len(held.tokens) % self.block_size > 0 and self._holders[held.blocks[-1]] > 1
