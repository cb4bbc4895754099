"""One text as long as the whole context, what transformers makes of it, and how close our float graph comes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.data.samples import text_source
from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.checks import MAX_LOGIT_ERROR, ROUNDING_MARGIN
from pteline.evaluation.logits import GraphLogits, ReferenceLogits, compare
from pteline.evaluation.measurements import FLOAT_PARITY_FILE, FloatParity, Score
from pteline.evaluation.metrics import Window
from pteline.evaluation.reference import REFERENCE_FILE, read_reference
from pteline.ir.graph import Graph
from pteline.ir.torch_operators import TorchOperators
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.windows import WINDOWS_FILE, Windows, repeated, token_windows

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
    out: Path, checkpoint: Checkpoint, context: int, reference: Path, described: Path | None = None
) -> None:
    tokens, spread = (
        _text_of(checkpoint, reference, context + 1),
        range(0, context, max(1, context // _SPREAD_POSITIONS)),
    )
    window, model = Window.at(tokens, [*spread, *range(context)[-_LAST_POSITIONS:]]), checkpoint.model(described)
    expected, ours = ReferenceLogits(checkpoint), GraphLogits(TorchOperators(model))
    expected.keep(
        [window], states := expected.states([tokens[:-1]], lambda done, total: report_progress(done, 2 * total))
    )
    ours.prepare([window], lambda done, total: report_progress(total + done, 2 * total))
    score = compare(expected, ours, [window])
    error = float32_error(checkpoint, model.graph, window, expected(window), score)
    FloatParity(score=score, float32_error=error).write(out / FLOAT_PARITY_FILE)
    Windows(windows=[tokens]).write(out / WINDOWS_FILE)
    save_file({"0": states[0]}, out / REFERENCE_FILE)


def float32_error(checkpoint: Checkpoint, graph: Graph, window: Window, in_float32: Tensor, ours: Score) -> float:
    """Return the most that a scored logit of transformers moves in float64, or 0 where that could decide nothing.

    A graph that attends in float64 is simulated with other rounding than it is run, so it is in doubt sooner.
    """
    is_wide = any(node.attention.in_float64 for node in graph.with_op("attention"))
    if (ROUNDING_MARGIN if is_wide else 1) * ours.max_logit_error <= MAX_LOGIT_ERROR:
        return 0.0
    return float((ReferenceLogits(checkpoint, torch.float64)(window) - in_float32).abs().max())


def _text_of(checkpoint: Checkpoint, reference: Path, length: int) -> list[int]:
    """Return the float model's story, and then the validation text, with its first window last.

    Other text fills any gap between them. At the end it must not repeat, or the model would only copy.
    """
    tokenizer, story = checkpoint.tokenizer(), FloatAnswers.read(reference / ANSWERS_FILE).answers[STORY_PROMPT]
    opening, prefix = (story.question.tokens + story.tokens)[: length // 4], len(tokenizer.text_prefix)
    text = [token for window in Windows.read(reference / WINDOWS_FILE).windows[::-1] for token in window[prefix:]]
    if (gap := length - len(opening) - len(text)) > 0:
        other = token_windows(text_source([], "calibration").samples, tokenizer, length, length)
        text = repeated([window[prefix:] for window in other], gap) + text
    return opening + text[len(opening) - length :]
