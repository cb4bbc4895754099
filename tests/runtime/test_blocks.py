"""The allocator, against a pool in which each slot holds the text that was written up to it."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pteline.runtime.blocks import BlockAllocator, PoolFullError

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=9)
ACTIONS = st.tuples(st.sampled_from(["start", "fork", "extend", "extend", "release"]), st.integers(0, 99), TOKENS)


def write(allocator, pool, held, tokens):
    size, before = allocator.block_size, copy.deepcopy([(h.tokens, h.blocks) for h in allocator.live])
    used, needed = allocator.in_use, allocator.needed(held, len(tokens))
    try:
        copied = allocator.extend(held, tokens)
    except PoolFullError:
        assert needed > allocator.blocks - used == allocator.blocks - allocator.in_use
        assert before == [(h.tokens, h.blocks) for h in allocator.live]
        return
    if copied:
        pool[copied[1]] = pool[copied[0]].copy()
    for at in range(len(held.tokens) - len(tokens), len(held.tokens)):
        pool[held.blocks[at // size]][at % size] = held.tokens[: at + 1]


@given(st.integers(1, 24), st.integers(1, 5), st.lists(ACTIONS, min_size=10, max_size=60))
def test_no_block_is_leaked_and_each_sequence_reads_its_own_text(blocks, size, actions):
    allocator, pool = BlockAllocator(blocks, size), [[None] * size for _ in range(blocks)]
    for action, number, tokens in actions:
        other = allocator.live[number % len(allocator.live)] if allocator.live else None
        if action in ("start", "fork") or not other:
            prompt = (other.tokens[: number % 12] if action == "fork" and other else []) + tokens
            write(allocator, pool, held := allocator.start(prompt), prompt[len(held.tokens) :])
        elif action == "extend":
            write(allocator, pool, other, tokens)
        else:
            allocator.release(other)
        assert allocator.in_use == len({block for held in allocator.live for block in held.blocks})
        for held in allocator.live:
            assert len(held.blocks) == -(-len(held.tokens) // size)
            read = [slot for block in held.blocks for slot in pool[block]][: len(held.tokens)]
            assert read == [held.tokens[: at + 1] for at in range(len(held.tokens))]
    for held in allocator.live.copy():
        allocator.release(held)
    allocator.extend(whole := allocator.start([]), [0] * blocks * size)
    assert sorted(whole.blocks) == list(range(blocks))


def test_a_common_prefix_is_stored_once_and_a_full_pool_names_the_key():
    allocator, prefix = BlockAllocator(9, 4), list(range(18))
    for last in range(5):
        held = allocator.start([*prefix, last])
        allocator.extend(held, [*prefix, last][len(held.tokens) :])
    assert allocator.in_use == 4 + 5
    with pytest.raises(PoolFullError, match=r"5 conversations hold 9 of its 9 blocks .* kv_pool_tokens"):
        allocator.extend(held, [0, 0])
