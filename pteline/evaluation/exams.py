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
from pteline.quant.windows import MEDIA_WINDOWS_FILE, WINDOWS_FILE, MediaWindows, Windows


class TextExam:
    """The validation text in `reference`, and the one text in `context` that fills the whole context."""

    def __init__(self, checkpoint: Checkpoint, reference: Path, context: Path) -> None:
        self.checkpoint, self.reference, self.whole = checkpoint, reference, WholeContext.read(context)
        self.float_answers = FloatAnswers.read(reference / ANSWERS_FILE)
        (tokens, states), self.context = read_reference(reference), len(self.whole.tokens) - 1
        scored = Windows.read(reference / WINDOWS_FILE).scored
        self.opens_with_text, self.expected = 0 not in scored, ReferenceLogits(checkpoint)
        # Attention is causal, so a window that is cut to the context still has its reference.
        cut = [window[: self.context] for window in tokens]
        for windows in (tokens, cut):
            self.expected.keep(map(Window.second_half, windows), states)
        self.expected.keep([self.whole.window([0])], [self.whole.states])

        fitting = {n: [at for at in positions if at < self.context - 1] for n, positions in scored.items()}
        chats = [Window.at(cut[number], positions) for number, positions in fitting.items() if positions]
        texts = [number for number in range(len(tokens)) if number not in scored]
        self.text = [Window.second_half(tokens[number]) for number in texts] + chats
        self.fitting_text = [Window.second_half(cut[number]) for number in texts] + chats
        self.warnings = [
            f"In {len(scored) - len(chats)} of the {len(scored)} validation conversations the assistant's first turn "
            f"lies past the context of {self.context} tokens, so "
            f"{'they are not scored' if self.text else 'their prompts are scored instead'}. Raise max_seq_len."
        ] * (len(chats) < len(scored))
        if not self.text:
            self.text = self.fitting_text = list(map(Window.second_half, cut))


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
