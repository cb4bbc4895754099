"""ExecuTorch's stock runners, with their own tokenizer and loop, as witnesses that a bundle loads and runs."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from pteline.runtime.session import Session

_PROMPT = "Once upon a time"
_NEW_TOKENS = 8


class StockTokenizer:
    def __init__(self, path: Path, adds_bos: bool) -> None:
        from pytorch_tokenizers import CppHFTokenizer

        self._theirs, self._bos = CppHFTokenizer(), int(adds_bos)
        self._theirs.load(str(path))

    def encode(self, text: str) -> list[int]:
        return self._theirs.encode(text, self._bos, 0)

    def piece(self, token: int) -> bytes:
        """What a runner writes for this token."""
        try:
            return self._theirs.decode(token).encode()
        except UnicodeDecodeError as error:  # part of a character
            return bytes(error.object)


def stock_token_ids(tokenizer: Path, texts: list[tuple[str, bool]]) -> list[list[int]]:
    """Each text comes with whether to ask for a BOS token. Raises RuntimeError if the file cannot be used."""
    from pytorch_tokenizers import CppHFTokenizer

    theirs = CppHFTokenizer()
    theirs.load(str(tokenizer))
    return [theirs.encode(text, int(with_bos), 0) for text, with_bos in texts]


def stock_runner_problem(model: Path, tokenizer: Path, session: Session, stop_ids: list[int]) -> str | None:
    """Why the stock runner does not continue a prompt as `session`, which runs the same file, does; None if it does."""
    from executorch.extension.llm.runner import TextLLMRunner
    from pytorch_tokenizers import CppHFTokenizer

    theirs = CppHFTokenizer()
    try:
        theirs.load(str(tokenizer))
        theirs.encode(_PROMPT, 0, 0)
    except RuntimeError as error:
        return f"{tokenizer.name} is refused ({error})"
    prompts = ((_PROMPT[:length], theirs.encode(_PROMPT[:length], 0, 0)) for length in range(len(_PROMPT), 0, -1))
    prompt, tokens = next((text, ids) for text, ids in prompts if len(ids) <= session.context // 2)
    expected = _host_pieces(session, theirs, tokens, stop_ids, session.context // 2)
    return _disagreement(lambda: TextLLMRunner(str(model), str(tokenizer)), prompt, expected)


def multimodal_runner_problem(
    model: Path, tokenizer: Path, session: Session, prompt: list[int], media: Tensor, stop_ids: list[int]
) -> str | None:
    """The same for a prompt with media. `media` has its tiles or chunks, whose rows the session's encoder holds."""
    from executorch.extension.llm import runner
    from pytorch_tokenizers import CppHFTokenizer

    (theirs := CppHFTokenizer()).load(str(tokenizer))
    each, inputs = sum(token < 0 for token in prompt) // len(media), []
    for is_medium, run in groupby(prompt, lambda token: token < 0):
        if not is_medium:
            inputs.append(runner.make_token_input(list(run)))
            continue
        for one in (media[~token // each].contiguous() for token in list(run)[::each]):
            inputs.append(runner.make_image_input(one) if one.dim() == 3 else runner.make_audio_input(one[None]))
    expected = _host_pieces(session, theirs, prompt, stop_ids, session.context - len(prompt))
    return _disagreement(lambda: runner.MultimodalRunner(str(model), str(tokenizer)), inputs, expected)


def _host_pieces(session: Session, theirs: Any, tokens: list[int], stop_ids: list[int], room: int) -> list[str]:
    session.reset()
    pieces: list[str] = []
    while len(pieces) < min(_NEW_TOKENS, room) and not (pieces and tokens[0] in stop_ids):
        tokens = [int(session.feed(tokens).argmax())]
        try:
            pieces.append(theirs.decode(tokens[0]))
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
