"""ExecuTorch's stock runners, with their own tokenizer and loop, as witnesses that a bundle loads and runs."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from pteline.runtime.session import Session
from pteline.runtime.stock_tokenizer import StockTokenizer

_PROMPT = "Once upon a time"
_NEW_TOKENS = 8


def stock_runner_problem(model: Path, tokenizer: Path, session: Session, stop_ids: list[int]) -> str | None:
    """Why the stock runner does not continue a prompt as `session`, which runs the same file, does; None if it does."""
    from executorch.extension.llm.runner import TextLLMRunner

    try:
        theirs = StockTokenizer(tokenizer)
    except RuntimeError as error:
        return f"{tokenizer.name} is refused ({error})"
    starts = (_PROMPT[:length] for length in range(len(_PROMPT), 0, -1))
    prompts = ((text, theirs.encode(text, starts_a_text=False)) for text in starts)
    prompt, tokens = next((text, ids) for text, ids in prompts if len(ids) <= session.context // 2)
    expected = _host_pieces(session, theirs, tokens, stop_ids, session.context // 2)
    return _disagreement(lambda: TextLLMRunner(str(model), str(tokenizer)), prompt, expected)


def multimodal_runner_problem(
    model: Path, tokenizer: Path, session: Session, prompt: list[int], media: Tensor, stop_ids: list[int]
) -> str | None:
    """The same for a prompt with media. `media` has its tiles or chunks, whose rows the session's encoder holds."""
    from executorch.extension.llm import runner

    each, inputs = sum(token < 0 for token in prompt) // len(media), []
    for is_medium, run in groupby(prompt, lambda token: token < 0):
        if not is_medium:
            inputs.append(runner.make_token_input(list(run)))
            continue
        for one in (media[~token // each].contiguous() for token in list(run)[::each]):
            inputs.append(runner.make_image_input(one) if one.dim() == 3 else runner.make_audio_input(one[None]))
    expected = _host_pieces(session, StockTokenizer(tokenizer), prompt, stop_ids, session.context - len(prompt))
    return _disagreement(lambda: runner.MultimodalRunner(str(model), str(tokenizer)), inputs, expected)


def _host_pieces(
    session: Session, theirs: StockTokenizer, tokens: list[int], stop_ids: list[int], room: int
) -> list[str]:
    session.reset()
    pieces: list[str] = []
    while len(pieces) < min(_NEW_TOKENS, room) and not (pieces and tokens[0] in stop_ids):
        tokens = [int(session.feed(tokens).argmax())]
        try:
            pieces.append(theirs.piece(tokens[0]).decode())
        except (UnicodeDecodeError, RuntimeError):
            break  # part of a character, or a padding row: the runner's Python binding could not pass it on
    return pieces


def _disagreement(load: Callable[[], Any], prompt: object, expected: list[str]) -> str | None:
    from executorch.extension.llm.runner import GenerationConfig

    pieces: list[str] = []
    config = GenerationConfig(max_new_tokens=len(expected) or 1, temperature=0.0, echo=False)
    try:
        runner = load()
        if expected:
            runner.generate(prompt, config, pieces.append)
        elif isinstance(prompt, str):
            runner.prefill(prompt, config)
        else:
            runner.prefill(prompt)
    except RuntimeError as error:
        return f"it failed: {error}"
    if pieces[: len(expected)] != expected:
        return f"it wrote {''.join(pieces)!r} where the host runtime wrote {''.join(expected)!r}"
    return None
