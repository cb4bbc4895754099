"""The check that a stock runner, given the file, writes what the host runtime would nearly choose at every token."""

from collections.abc import Callable
from pathlib import Path

from pteline.evaluation.checks import agreement_check, no_problems
from pteline.evaluation.continuations import Continuation, Vocabulary, judge_continuations
from pteline.evaluation.measurements import Check
from pteline.evaluation.metrics import session_logits
from pteline.model.reader import Checkpoint
from pteline.runtime.session import Session
from pteline.runtime.stock import StockAnswer, text_runner_answer
from pteline.runtime.stock_tokenizer import StockTokenizer

_NAME = "stock_runner"
_NEW_TOKENS = 16


def text_runner_check(
    checkpoint: Checkpoint, model: Path, tokenizer: Path, session: Session, text: list[int], tie: float
) -> Check:
    """`text` is the prompt, which the runner tokenizes for itself."""
    try:
        stock = StockTokenizer(tokenizer)
    except RuntimeError as error:
        return no_problems(_NAME, [f"in the stock runner, {tokenizer.name} is refused ({error})"], "")
    words = stock.longest_start(checkpoint.tokenizer().decode(text), len(text), starts_a_text=False)
    prompt = stock.encode(words, starts_a_text=False)
    return runner_check(
        checkpoint, stock, session, prompt, lambda n: text_runner_answer(model, tokenizer, words, n), tie
    )


def runner_check(
    checkpoint: Checkpoint,
    stock: StockTokenizer,
    session: Session,
    prompt: list[int],
    run: Callable[[int], StockAnswer],
    tie: float,
) -> Check:
    answer = run(count := min(_NEW_TOKENS, session.context - len(prompt)))
    vocabulary = Vocabulary.of(checkpoint, stock)
    if answer.failure and not _chose_padding(session, prompt, answer, len(vocabulary.pieces), tie):
        return no_problems(_NAME, [f"in the stock runner, it failed: {answer.failure}"], "")
    count = len(answer.pieces) if answer.was_cut or answer.failure else count
    (agreement,) = judge_continuations(
        [Continuation(tuple(prompt), b"".join(answer.pieces), "bytes", count)],
        lambda windows: lambda index: session_logits(session, windows[index]),
        vocabulary,
        tie,
    )
    return agreement_check(_NAME, f"in the stock runner, {agreement}", agreement, "lower")


def _chose_padding(session: Session, prompt: list[int], answer: StockAnswer, size: int, tie: float) -> bool:
    """An untrained model can choose a row past its tokenizer's last, which the runner then fails to write."""
    tokens = list(prompt)
    session.reset()
    for _ in range(len(answer.pieces) + 1):
        logits = session.feed(tokens[session.position :])
        tokens.append(int(logits[:size].argmax()))
    return len(logits) > size and float(logits.max() - logits[size:].max()) <= tie
