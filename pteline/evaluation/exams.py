"""What a file is examined on, with transformers' logits for it."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from pteline.evaluation.answers import ANSWERS_FILE, FloatAnswers
from pteline.evaluation.context import WholeContext
from pteline.evaluation.logits import ReferenceLogits
from pteline.evaluation.metrics import Window
from pteline.evaluation.reference import REFERENCE_FILE, read_reference
from pteline.media.attachments import normalized
from pteline.model.reader import Checkpoint
from pteline.quant.media_tensors import INPUTS, ROWS, media_tensor
from pteline.quant.methods.quarot import rotation_matrix
from pteline.quant.windows import MEDIA_WINDOWS_FILE, MediaWindows


class TextExam:
    """The validation text in `reference`, and the one text in `context` that fills the whole context."""

    def __init__(self, checkpoint: Checkpoint, reference: Path, context: Path) -> None:
        self.checkpoint, self.reference, self.whole = checkpoint, reference, WholeContext.read(context)
        self.float_answers = FloatAnswers.read(reference / ANSWERS_FILE)
        (tokens, states), self.context = read_reference(reference), len(self.whole.tokens) - 1
        self.text = [Window.second_half(window) for window in tokens]
        # Attention is causal, so a window that is cut to the context still has its reference.
        self.fitting_text = [Window.second_half(window[: self.context]) for window in tokens]
        self.expected = ReferenceLogits(checkpoint)
        self.expected.keep(
            [*self.text, *self.fitting_text, self.whole.window([0])], [*states, *states, self.whole.states]
        )


class MediaExam:
    """The validation samples that calibrate stored in `folder`, with their answers cut to the context."""

    def __init__(self, exam: TextExam, folder: Path, rotation_seed: int | None) -> None:
        self.folder, self.stored = folder, MediaWindows.read(folder / MEDIA_WINDOWS_FILE)
        self.preprocessing, self.inputs = exam.checkpoint.preprocessing, media_tensor(folder, INPUTS)
        self.float_rows, states = media_tensor(folder, ROWS), load_file(folder / REFERENCE_FILE)
        self.windows = [
            Window((w.prompt + w.answer)[: exam.context + 1], len(w.prompt) - 1) for w in self.stored.windows
        ]
        self.expected, width = exam.expected, self.float_rows.shape[1]
        self.expected.keep(self.windows, [states[str(number)] for number in range(len(states))])
        self.basis = torch.eye(width) if rotation_seed is None else rotation_matrix(width, rotation_seed)

    def first_inputs(self, samples: int) -> Tensor:
        """Return the tiles or chunks of that many samples."""
        rows = sum(token < 0 for window in self.windows[:samples] for token in window.tokens)
        return self.inputs[: rows // self.preprocessing.tokens]

    def normalized(self, inputs: Tensor) -> Tensor:
        return normalized(inputs, self.preprocessing)
