"""The prompt processor, the token generator and both KV updaters, with no compiler."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pteline.errors import InputError
from pteline.ir.lookahead import LOOKAHEAD_KEYS, Lookahead
from pteline.model.reader import read_checkpoint
from pteline.quant.methods.quarot import rotated, rotation_matrix
from pteline.runtime.hybrid import HybridSession, StaticModel, attention_mask
from pteline.runtime.kv_updaters import UPDATERS, ShiftPointer
from tiny import float_npu_model, our_logits, random_tokens, save_tiny, transformers_logits

N = 8


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased")
    return read_checkpoint(save_tiny(folder, attention_bias=True, mlp_bias=True, head_dim=24, tie_word_embeddings=True))


def test_rotation_leaves_the_function_as_it_is_and_spreads_an_outlier(biased):
    logits = our_logits(rotated(biased.model()), tokens := random_tokens(30))
    assert (logits - transformers_logits(biased.folder, tokens)).abs().max() < 1e-4
    assert rotation_matrix(576, seed=0).abs().max() < 0.06


@pytest.mark.parametrize("updater", UPDATERS.values())
@pytest.mark.parametrize("context", [N, 4 * N, 6 * N])
def test_hybrid_and_kv_both_give_the_logits_of_transformers(context, updater, biased):
    tokens, model = random_tokens(context), float_npu_model(biased, N, context)
    expected = transformers_logits(biased.folder, tokens)
    hybrid, kv = HybridSession(model, updater), HybridSession(model, updater, "kv")
    for length in [length for length in (1, N - 1, N, N + 1, 3 * N + 2, context) if length <= context]:
        results = []
        for session in (hybrid, kv):
            session.reset()
            rows = [*session.feed_all(tokens[:length]), *(session.feed([token]) for token in tokens[length:][:3])]
            results.append(torch.stack(rows))
            assert (results[-1] - expected[: len(rows)]).abs().max() < 1e-4
        assert (results[0] - results[1]).abs().max() < 1e-4
    with pytest.raises(InputError, match=f"context holds {context}"):
        hybrid.feed([0])


@pytest.mark.parametrize("updater", UPDATERS.values())
@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 2, 2), (5, 3, 2)])
def test_lookahead_writes_what_transformers_writes_in_fewer_calls_until_the_context_is_full(shape, updater, biased):
    lookahead = Lookahead(**dict(zip(LOOKAHEAD_KEYS, shape, strict=True)))
    session = HybridSession(float_npu_model(biased, N, 96, lookahead), updater)
    tokens = random_tokens(11)
    rows = [session.feed(tokens)]
    while session.position < session.context:
        # A second turn, in the middle of whatever was guessed.
        tokens += (new := [int(rows[-1].argmax()), *[7, 8] * (session.position == 50)])
        rows += session.feed_all(new)
    assert (torch.stack(rows) - transformers_logits(biased.folder, tokens)[10:]).abs().max() < 1e-4
    assert len(tokens) == 97 - lookahead.length and session.accepted > 0


def test_the_tree_is_the_one_in_the_stock_runners_source():
    assert Lookahead(ngram=4, window=3, gcap=2).parents == [-1, 0, 1, 0, 1, 2, 3, 4, 5, 0, 9, 10, 0, 12, 13]


@given(st.integers(2, 40), st.sampled_from(list(UPDATERS.values())), st.data())
def test_every_token_sees_exactly_those_before_it_whatever_the_turns(context, updater, data):
    """Each key and value is its token, tagged with its row, so what the mask opens can be read off."""
    length, calls = data.draw(st.integers(1, context)), []
    tags = 100 * torch.arange(12.0).view(2, 1, 2, 3, 1)  # layers, batch, heads, channels, tokens

    def method(inputs):
        tokens, mask, *rest = inputs
        width = tokens.shape[1]
        calls.append(width)
        positions, *caches = rest or [torch.arange(width)[None]]
        assert mask.shape == (1, 1, width, context) and positions.max() < context
        assert all(cache.is_contiguous() for cache in caches)
        new = tags + tokens[0]
        seen = (
            [new]
            if not caches
            else [torch.cat([p, new], -1) for p in (torch.stack(caches[:2]), torch.stack(caches[2:]).mT)]
        )
        for row in range(int((tokens > 0).sum())):
            assert positions[0, row] == tokens[0, row] - 1
            for cache in seen:
                assert torch.equal(cache[..., mask[0, 0, row] == 0], tags + torch.arange(1, tokens[0, row] + 1))
        return [tokens[..., None].float(), *new, *new.mT]

    session = HybridSession(StaticModel(method, method, length, context, 2, [3, 3]), updater)
    while session.position < context:
        start, count = session.position, data.draw(st.integers(1, context - session.position))
        tokens = list(range(start + 1, start + count + 1))
        calls.clear()
        assert session.feed_all(tokens)[:, 0].tolist() == tokens
        if start == 0 and count <= context - length:
            assert calls == [length] * -(-count // length)


@pytest.mark.parametrize(
    ("dtype", "shown", "hidden"), [("uint16", 65535, 0), ("uint8", 255, 0), ("float32", 0, -65535)]
)
def test_the_mask_is_the_stock_runners(dtype, shown, hidden):
    expected = [[shown, hidden, hidden, shown, hidden], [shown, hidden, hidden, shown, shown]]
    mask = attention_mask([-1, 0], 5, slice(0, 1), dtype)
    assert (mask.dtype, mask.tolist()) == (dtype, [[expected]])


def test_shift_pointer_leaves_the_past_where_it_is():
    cache = ShiftPointer((2, 6, 3), "uint8", -2)
    cache.append(numpy.ones((2, 2, 3)))
    address = cache.contents.ctypes.data
    cache.append(numpy.full((2, 3, 3), 2))
    assert cache.contents.ctypes.data == address
    assert cache.window[1, 1:, 0].tolist() == [1, 1, 2, 2, 2]
    with pytest.raises(ValueError, match="do not fit"):
        cache.append(numpy.ones((2, 2, 3)))
