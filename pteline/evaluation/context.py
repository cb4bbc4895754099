"""One text as long as the whole context, what transformers makes of it, and how close our float graph comes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.weights import weights_in
from pteline.data.samples import text_source
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.ladder import compare, float32_error, logits_of, reference_logits, repeated
from pteline.evaluation.measurements import FLOAT_PARITY_FILE, FloatParity
from pteline.evaluation.metrics import Window
from pteline.evaluation.reference import REFERENCE_FILE, read_reference, reference_states
from pteline.model.decoder import Parts
from pteline.process.progress import report_progress
from pteline.quant.windows import WINDOWS_FILE, Windows, token_windows

_SPREAD_POSITIONS, _LAST_POSITIONS = 224, 32


@dataclass(frozen=True)
class WholeContext:
    tokens: list[int]  # one for each position, and a last target
    states: Tensor  # transformers' input to the head
    float_parity: FloatParity

    @classmethod
    def read(cls, folder: Path) -> "WholeContext":
        (tokens,), (states,) = read_reference(folder)
        return cls(tokens, states, FloatParity.read(folder / FLOAT_PARITY_FILE))

    def window(self, positions: Iterable[int]) -> Window:
        return Window.at(self.tokens, positions)

    def places_of(self, first: Window) -> list[int]:
        """Return where the scored tokens of the text's first window stand here; nothing if that reaches as far."""
        shift = len(self.tokens) - len(first.tokens)
        return [position + shift for position in first.scored] if shift > len(self.tokens) // 4 else []


@torch.no_grad()
def score_float_graph(
    out: Path, checkpoint: Checkpoint, context: int, reference: Path, traced: Path | None = None
) -> None:
    """`traced` has the float graph of a model that has no decoder of ours."""
    tokens = _text_of(checkpoint, reference, context + 1)
    states = reference_states(checkpoint, [tokens[:-1]], lambda done, total: report_progress(done, 2 * total))
    spread = range(0, context, max(1, context // _SPREAD_POSITIONS))
    windows = [Window.at(tokens, [*spread, *range(context)[-_LAST_POSITIONS:]])]
    parts = Parts(checkpoint.spec, weights_in(traced) if traced else checkpoint.weights())
    ours = logits_of(parts, traced, windows, lambda done, total: report_progress(total + done, 2 * total))
    score = compare(expected := reference_logits(checkpoint, states, windows), ours, windows)
    error = float32_error(checkpoint, windows, expected, score)
    FloatParity(score=score, float32_error=error).write(out / FLOAT_PARITY_FILE)
    Windows(windows=[tokens]).write(out / WINDOWS_FILE)
    save_file({"0": states[0]}, out / REFERENCE_FILE)


def _text_of(checkpoint: Checkpoint, reference: Path, length: int) -> list[int]:
    """Return the float model's story, and then the validation text, with its first window last.

    Other text fills any gap between them. At the end it must not repeat, or the model would only copy.
    """
    tokenizer, story = checkpoint.tokenizer(), FloatAnswers.read(reference / ANSWERS_FILE).answers[STORY_PROMPT]
    opening, prefix = (story.prompt_tokens + story.tokens)[: length // 4], len(tokenizer.text_prefix)
    text = [token for window in Windows.read(reference / WINDOWS_FILE).windows[::-1] for token in window[prefix:]]
    if (gap := length - len(opening) - len(text)) > 0:
        other = token_windows(text_source([], "calibration").samples, tokenizer, length, length)
        text = repeated([window[prefix:] for window in other], gap) + text
    return opening + text[len(opening) - length :]
