"""ExecuTorch's stock runners, with their own tokenizer and loop, as witnesses that a bundle loads and runs."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor


class StockAnswer(NamedTuple):
    pieces: list[bytes]
    failure: str | None = None
    was_cut: bool = False  # by part of a character, which the runner's Python binding cannot pass on


def text_runner_answer(model: Path, tokenizer: Path, prompt: str, count: int) -> StockAnswer:
    from executorch.extension.llm.runner import TextLLMRunner

    return _answer(lambda: TextLLMRunner(str(model), str(tokenizer)), prompt, count)


def multimodal_runner_answer(model: Path, tokenizer: Path, prompt: list[int], media: Tensor, count: int) -> StockAnswer:
    """`media` has the prompt's tiles or chunks."""
    from executorch.extension.llm import runner

    each, inputs = sum(token < 0 for token in prompt) // len(media), []
    for is_medium, run in groupby(prompt, lambda token: token < 0):
        if not is_medium:
            inputs.append(runner.make_token_input(list(run)))
            continue
        for one in (media[~token // each].contiguous() for token in list(run)[::each]):
            inputs.append(runner.make_image_input(one) if one.dim() == 3 else runner.make_audio_input(one[None]))
    return _answer(lambda: runner.MultimodalRunner(str(model), str(tokenizer)), inputs, count)


def _answer(load: Callable[[], Any], prompt: object, count: int) -> StockAnswer:
    from executorch.extension.llm.runner import GenerationConfig

    pieces: list[bytes] = []
    config = GenerationConfig(max_new_tokens=count, temperature=0.0, echo=False)
    try:
        load().generate(prompt, config, lambda piece: pieces.append(piece.encode()))
    except UnicodeDecodeError as error:
        return StockAnswer([*pieces, bytes(error.object)], was_cut=True)
    except RuntimeError as error:
        return StockAnswer(pieces, str(error))
    return StockAnswer(pieces)
