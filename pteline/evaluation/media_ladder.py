"""What every backend's ladder for media shares: the samples, and the rungs that score the encoder and decoder apart."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.checks import tensors_match
from pteline.evaluation.ladder import LogitsOf, compare, logits_of, reference_logits
from pteline.evaluation.measurements import Answer, Check, MediaMeasurements, Score
from pteline.evaluation.metrics import Window, sqnr_db
from pteline.evaluation.reference import REFERENCE_FILE
from pteline.media.attachments import normalized
from pteline.model.decoder import Parts, WithMedia
from pteline.model.encoder import encoded
from pteline.quant.media_tensors import INPUTS, ROWS, media_tensor
from pteline.quant.rotation import rotation_matrix
from pteline.quant.windows import MEDIA_WINDOWS_FILE, MediaWindows

_FLOAT_SAMPLES = 2  # the float graph is right or wrong, and each sample costs a pass through the encoder


class MediaExam:
    """The validation samples that calibrate stored in `folder`, with their answers cut to the context."""

    def __init__(self, checkpoint: Checkpoint, folder: Path, context: int, rotation_seed: int | None) -> None:
        self.checkpoint, self.stored = checkpoint, MediaWindows.read(folder / MEDIA_WINDOWS_FILE)
        self.inputs, self._rows = media_tensor(folder, INPUTS), media_tensor(folder, ROWS)
        self.windows = [Window((w.prompt + w.answer)[: context + 1], len(w.prompt) - 1) for w in self.stored.windows]
        states, width = load_file(folder / REFERENCE_FILE), checkpoint.spec.hidden_size
        self.expected = reference_logits(checkpoint, [states[str(n)] for n in range(len(states))], self.windows)
        self._basis = torch.eye(width) if rotation_seed is None else rotation_matrix(width, rotation_seed)

    def first_inputs(self, samples: int) -> Tensor:
        """The tiles or chunks of that many samples."""
        rows = sum(token < 0 for window in self.windows[:samples] for token in window.tokens)
        return self.inputs[: rows // self.checkpoint.preprocessing.tokens]

    def encoded_by(self, parts: Parts, inputs: Tensor) -> Tensor:
        return torch.cat(encoded(parts, list(normalized(inputs, self.checkpoint.preprocessing))))

    def measurements(
        self,
        rows: Tensor,
        quantized_decoder: Callable[[Tensor], LogitsOf],
        whole: Score,
        checks: list[Check],
        answers: list[Answer],
    ) -> MediaMeasurements:
        """`rows` are the quantized encoder's. The decoder takes rows, in the basis of its residual."""
        spec, plain = self.checkpoint.spec, rows @ self._basis.T
        ours = self.encoded_by(Parts(spec, self.checkpoint.encoder_weights()), self.first_inputs(_FLOAT_SAMPLES))
        return MediaMeasurements(
            medium=self.checkpoint.preprocessing.medium,
            samples=len(self.windows),
            is_built_in=self.stored.is_built_in,
            float_graph=self._in_float_decoder(ours, self.windows[:_FLOAT_SAMPLES]),
            encoder=self._in_float_decoder(plain, self.windows),
            encoder_snr_db=sqnr_db(self._rows, plain),
            decoder=compare(self.expected, quantized_decoder(self._rows @ self._basis), self.windows),
            whole=whole,
            build_checks=checks,
            answers=answers,
        )

    def _in_float_decoder(self, rows: Tensor, windows: list[Window]) -> Score:
        parts = Parts(self.checkpoint.spec, WithMedia(self.checkpoint.weights(), rows))
        return compare(self.expected, logits_of(parts, None, windows), windows)


def encoder_parity(what: str, actual: Tensor, simulated: Tensor, unrounded: Tensor) -> Check:
    return tensors_match(
        "encoder_parity", f"{what} against the simulation's", sqnr_db(simulated, actual), sqnr_db(simulated, unrounded)
    )
