"""ExecuTorch's stock TextLLMRunner, with its own tokenizer and loop, as a witness that a bundle loads and runs."""

from pathlib import Path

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
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
    from pytorch_tokenizers import CppHFTokenizer

    theirs = CppHFTokenizer()
    try:
        theirs.load(str(tokenizer))
        theirs.encode(_PROMPT, 0, 0)
    except RuntimeError as error:
        return f"{tokenizer.name} is refused ({error})"
    prompts = ((_PROMPT[:length], theirs.encode(_PROMPT[:length], 0, 0)) for length in range(len(_PROMPT), 0, -1))
    prompt, tokens = next((text, ids) for text, ids in prompts if len(ids) <= session.context // 2)
    session.reset()
    expected: list[str] = []
    while len(expected) < min(_NEW_TOKENS, session.context // 2) and not (expected and tokens[0] in stop_ids):
        tokens = [int(session.feed(tokens).argmax())]
        try:
            expected.append(theirs.decode(tokens[0]))
        except (UnicodeDecodeError, RuntimeError):
            break  # part of a character, or a padding row: the runner's Python binding could not pass it on
    pieces: list[str] = []
    config = GenerationConfig(max_new_tokens=len(expected) or 1, temperature=0.0, echo=False)
    try:
        runner = TextLLMRunner(str(model), str(tokenizer))
        if expected:
            runner.generate(prompt, config, pieces.append)
        else:
            runner.prefill(prompt, config)
    except RuntimeError as error:
        return f"it failed: {error}"
    if pieces[: len(expected)] != expected:
        return f"it wrote {''.join(pieces)!r} where the host runtime wrote {''.join(expected)!r}"
    return None
