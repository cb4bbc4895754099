"""A runner or a device is judged on every token that it writes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import faults
from pteline.device.readings import token_bytes, tokens_of
from pteline.evaluation.continuations import Continuation, Vocabulary, judge_continuations
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.evaluation.parity import near_tie

# The last is a stop token. Several spell the same text, and llama_main does not print the lone byte.
PIECES = [b" the", b" there", b"re", b" cat", b" dog", b" c", b"at", b"\xc3", b".", b" ", b""]
STOP = len(PIECES) - 1


def logits_after(tokens):
    """A model whose best token is 0.5 above the second, and at least 3 above the others."""
    order = torch.randperm(STOP, generator=torch.Generator().manual_seed(hash(tuple(tokens)) % 2**32))
    return torch.cat([torch.tensor([0, -0.5, *range(-3, -1 - STOP, -1)])[order], torch.tensor([-20.0])])


def host(windows):
    return lambda n: torch.stack([logits_after(windows[n].tokens[: p + 1]) for p in windows[n].scored])


def judged(ranks, form, count=None):
    """Of a device that takes the token of this rank at each step."""
    tokens = [0]
    for rank in ranks:
        tokens.append(int(logits_after(tokens).argsort(descending=True)[rank]))
    text = b"".join(PIECES[token] for token in tokens[1:])
    written = {"tokens": token_bytes(tokens[1:]), "bytes": text, "printed": text.replace(b"\xc3", b"") + b"\n"}[form]
    answer = Continuation((0,), written, form, count or len(ranks))
    return judge_continuations([answer], host, Vocabulary(PIECES, [STOP]), 1.0)[0]


@given(st.sets(st.integers(0, 23), max_size=3), st.sampled_from(["tokens", "bytes", "printed"]))
def test_a_near_tie_costs_nothing_and_ends_nothing(ties, form):
    found = judged([int(step in ties) for step in range(24)], form)
    assert (found.problem, found.tokens, found.last_position) == (None, 24, 23)
    assert form != "tokens" or (found.same, found.shortfall) == (24 - len(ties), 0.5 * bool(ties))


@pytest.mark.parametrize("form", ["tokens", "bytes", "printed"])
@pytest.mark.parametrize(
    ("ranks", "count"),
    [
        ([0] + [5] * 23, None),  # right for one token
        ([0, 1] + [5] * 22, None),  # wrong only after a near tie
        ([0] * 20 + [5] * 4, None),
        ([1] * 24, None),  # never far from the best, and never the best
        ([0] * 4, 24),  # it stops for no reason
        ([0] * 24, 12),
    ],
)
def test_a_wrong_token_anywhere_is_found(ranks, count, form):
    found = judged(ranks, form, count)
    assert found.problem and found.shortfall > found.limit


def test_an_answer_may_end_at_a_stop_token_that_the_host_nearly_chose():
    for lack, is_sound in ((0.5, True), (2.0, False)):
        rows = torch.full((4, len(PIECES)), -9.0)
        rows[0, 3], rows[1:, 8], rows[1, STOP] = 0, 0, -lack
        answer, vocabulary = Continuation((0,), b" cat", "bytes", 4), Vocabulary(PIECES, [STOP])
        (found,) = judge_continuations([answer], lambda w, r=rows: lambda n: r[w[n].scored], vocabulary, 1.0)
        assert (found.problem is None) == is_sound


def test_a_near_tie_grows_with_the_files_rounding_only_up_to_a_ceiling():
    assert [near_tie(kl) for kl in (0, 0.04, 1e9)] == [1, 2, 3]


@pytest.mark.parametrize(("step", "cause"), [(None, None), (1, "device"), (15, "device")])
def test_a_device_that_goes_wrong_after_right_tokens_is_rejected(step, cause, published):
    def run(original, self, label, prompt):
        tokens = tokens_of(bytes.fromhex((reading := original(self, label, prompt)).answer))
        tokens[step or 16 :] = [(token + 101) % 512 for token in tokens[step or 16 :]]
        return reading.model_copy(update={"answer": token_bytes(tokens).hex()})

    with faults.wrapped("pteline.lab.host:_Host.run", run):
        built = published.build_here("validate cpu gates", "targets.cpu.device=host", "targets.cpu.benchmark.repeats=1")
    verdict = Verdict.read(built["validate cpu gates"] / VERDICT_FILE)
    (check,) = verdict.rungs[-1].checks
    assert (verdict.cause, check.unit, check.value > check.limit) == (cause, "nats", bool(cause))


def test_a_stock_runner_that_writes_something_else_is_rejected(published):
    def answer(original, *arguments):
        right = original(*arguments)
        return right._replace(pieces=[*right.pieces[:-1], b"~"])

    with faults.wrapped("pteline.evaluation.stock_check:text_runner_answer", answer):
        built = published.build_here("validate cpu gates", "validation.tokens=256")
    verdict = Verdict.read(built["validate cpu gates"] / VERDICT_FILE)
    assert verdict.cause == "lower" and "in the stock runner, after a prompt of" in verdict.message
