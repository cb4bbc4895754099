"""Greedy answers to many prompts, from a file, a simulation or transformers alike."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.sampling import batches
from pteline.model.spec import ModelSpec
from pteline.runtime.generation import GrowingAnswer, Output, Sampling, generate

if TYPE_CHECKING:
    from pteline.evaluation.logits import Logits
    from pteline.runtime.session import Session

# From prompts, the most tokens for each, and texts that end an answer, to each answer's tokens without its stop token.
Answering = Callable[[list[list[int]], list[int], Sequence[str]], list[list[int]]]
BATCH_BYTES = 500_000_000


def token_bytes(spec: ModelSpec) -> int:
    """Return what each token of a batch takes in float: its keys and values, and one layer's activations."""
    cache = 2 * spec.num_hidden_layers * spec.num_key_value_heads * spec.head_dim
    return 4 * (cache + 3 * spec.intermediate_size + 4 * spec.hidden_size)


def in_batches(
    answering: Answering,
    spec: ModelSpec,
    prompts: list[list[int]],
    counts: list[int],
    stops: Sequence[str] = (),
    on_batch: Callable[[int, int], None] = lambda done, total: None,
) -> list[list[int]]:
    """Prompts of like length go together, since a model that is streamed reads every weight for each token."""
    counts = [min(count, spec.longest_context - len(prompt)) for prompt, count in zip(prompts, counts, strict=True)]
    order, answers = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), dict[int, list[int]]()
    most = min(BATCH_BYTES // token_bytes(spec), 16_384)
    for batch in batches([len(prompts[n]) + counts[n] for n in order], most):
        on_batch(len(answers), len(prompts))
        found = answering([prompts[n] for n in order[batch]], [counts[n] for n in order[batch]], stops)
        answers |= zip(order[batch], found, strict=True)
    return [answers[number] for number in range(len(prompts))]


def session_answers(
    session: "Session", tokenizer: Tokenizer, prompts: list[list[int]], counts: list[int], stops: Sequence[str]
) -> list[list[int]]:
    samplings = (Sampling(max_new_tokens=count, stop_texts=list(stops)) for count in counts)
    return [_tokens(generate(session, tokenizer, *each)) for each in zip(prompts, samplings, strict=True)]


def simulated_answers(
    logits: "Logits", tokenizer: Tokenizer, prompts: list[list[int]], counts: list[int], stops: Sequence[str]
) -> list[list[int]]:
    answers = [GrowingAnswer(tokenizer, Sampling(max_new_tokens=n, stop_texts=list(stops)), n) for n in counts]
    pasts = [dict[str, Any]() for _ in prompts]
    while going := [number for number, answer in enumerate(answers) if not answer.stop_reason]:
        rows = logits.following([answers[n].tokens[-1:] or prompts[n] for n in going], [pasts[n] for n in going])
        for number, row in zip(going, rows, strict=True):
            answers[number].extend(row)
    return list(map(_tokens, answers))


def _tokens(answer: Output | GrowingAnswer) -> list[int]:
    return answer.tokens[:-1] if answer.stop_reason == "stop_token" else answer.tokens
