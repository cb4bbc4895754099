"""validate: the prompts for a device, and how the host answers them."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.device.agreement import NEAR_TIE, SCRIPT_FILE, Piece, Script
from pteline.device.orders import Prompt
from pteline.evaluation.metrics import Window
from pteline.process.progress import report_progress
from pteline.quant.windows import WINDOWS_FILE, Windows
from pteline.runtime.session import open_session
from pteline.runtime.stock_tokenizer import StockTokenizer
from pteline.store.bundle import MODEL_FILE

_WARM_UP_PROMPTS = (STORY_PROMPT, "1, 2, 3, 4,")
_COMPARED_TOKENS = 16
_SIMULATED_TOKENS = 8  # each reads the whole model

# From several conversations to the logits after each.
_Host = Callable[[list[list[int]]], list[Tensor]]


@torch.no_grad()
def write_script(
    out: Path,
    checkpoint: Checkpoint,
    prompt_tokens: list[int],
    new_tokens: int,
    context: int,
    simulate: str | None,
    reference: Path,
    quantized: Path,
    model: Path | None = None,
) -> None:
    """Where the host only emulates the file, the simulation answers in its place."""
    stock, ours = StockTokenizer(reference / TOKENIZER_FILE), checkpoint.tokenizer()
    text = " ".join(map(ours.decode, Windows.read(reference / WINDOWS_FILE).windows)).replace("\0", "")
    prompts = [_cut(stock, words, context // 4, is_timed=False) for words in _WARM_UP_PROMPTS]
    prompts += [_cut(stock, "".join(islice(cycle(text), 32 * count)), count, True) for count in prompt_tokens]
    expected: list[list[list[Piece]]] = [[] for _ in prompts]
    steps = min(new_tokens, _SIMULATED_TOKENS if simulate else _COMPARED_TOKENS)
    groups = [list(range(len(prompts)))] if simulate else [[index] for index in range(len(prompts))]
    for number, group in enumerate(groups):
        host = _simulated(simulate, checkpoint, quantized) if simulate else _native(model)
        for step in range(steps):
            report_progress(number * steps + step, len(groups) * steps)
            so_far = [prompts[index].tokens + [best.token for best, *_ in expected[index]] for index in group]
            for index, logits in zip(group, host(so_far), strict=True):
                values, tokens = logits[: ours.size].sort(descending=True, stable=True)
                near = tokens[values >= values[0] - NEAR_TIE].tolist()
                expected[index].append([Piece(token=token, text=stock.piece(token).hex()) for token in near])
    stops = checkpoint.tokens.stop_ids
    ends = [next((n for n, (best, *_) in enumerate(answer) if best.token in stops), None) for answer in expected]
    answers = [answer[:end] for answer, end in zip(expected, ends, strict=True)]
    Script(prompts=prompts, expected=answers).write(out / SCRIPT_FILE)


def _cut(stock: StockTokenizer, text: str, most: int, is_timed: bool) -> Prompt:
    """The longest start of the text that has at most this many tokens."""
    low, high = 1, len(text)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(stock.encode(text[:middle])) <= most else (low, middle - 1)
    return Prompt(text=text[:low], tokens=stock.encode(text[:low]), is_timed=is_timed)


def _native(model: Path | None) -> _Host:
    assert model is not None
    session = open_session(model / MODEL_FILE)
    return lambda conversations: [session.feed(conversations[0][session.position :])]


def _simulated(function: str, checkpoint: Checkpoint, quantized: Path) -> _Host:
    def host(conversations: list[list[int]]) -> list[Tensor]:
        windows = [Window([*tokens, 0], len(tokens) - 1) for tokens in conversations]
        logits_of = resolve_name(function)(checkpoint.spec, quantized, windows)
        return [logits_of(index)[0] for index in range(len(windows))]

    return host
