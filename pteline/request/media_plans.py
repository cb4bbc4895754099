"""What can be checked about a model's media and its encoder before the long work."""

from dataclasses import dataclass
from typing import Any

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rows import MediaSample
from pteline.errors import InputError
from pteline.media.samples import MediaSource, media_source, question_and_answer
from pteline.model.graphs import media_graph_of
from pteline.model.reader import Checkpoint
from pteline.model.spec import ModelSpec
from pteline.quant.encodings import Encodings
from pteline.quant.recipe import read_recipe, recipe_path


@dataclass(frozen=True)
class MediaData:
    calibration: MediaSource
    validation: MediaSource

    @property
    def shared_files(self) -> int:
        return len(set(self.calibration.files.values()) & set(self.validation.files.values()))


@dataclass(frozen=True)
class EncoderPlan:
    encodings: Encodings
    max_kl: float
    stored_bytes: int

    @property
    def is_calibrated(self) -> bool:
        has_ranges = self.encodings.arithmetic.startswith("uint")
        return has_ranges or any(scheme.bits == 4 for scheme in self.encodings.weights.values())


def media_data(
    checkpoint: Checkpoint, tokenizer: Tokenizer, calibration: list[MediaSample], validation: list[MediaSample]
) -> MediaData:
    preprocessing = checkpoint.preprocessing
    data = MediaData(
        media_source(calibration, preprocessing, "calibration"), media_source(validation, preprocessing, "validation")
    )
    for sample in (*data.calibration.samples, *data.validation.samples):
        question_and_answer(sample, tokenizer, preprocessing, checkpoint.spec.longest_context)
    return data


def check_room_for(data: MediaData, checkpoint: Checkpoint, tokenizer: Tokenizer, context: int) -> None:
    try:
        for sample in data.validation.samples:
            question_and_answer(sample, tokenizer, checkpoint.preprocessing, context)
    except InputError as error:
        raise InputError(f"max_seq_len: in {error}") from None


def plan_encoder(
    backend: Backend[Any], options: TargetOptions, spec: ModelSpec, max_kl: float | None
) -> EncoderPlan | None:
    """`max_kl` is the config's, if it sets one. An error is led by the key at fault."""
    if not (graph := media_graph_of(spec)):
        if options.encoder_quantization:
            raise InputError("encoder_quantization: this model has no encoder. Remove the key.")
        return None
    assert options.encoder_quantization is not None
    recipe = read_recipe(recipe_path(options.encoder_quantization))
    try:
        encodings = backend.encodings(recipe, graph, options)
    except InputError as error:
        raise InputError(f"encoder_quantization: in the recipe {options.encoder_quantization}, {error}") from None
    size = sum(map(encodings.stored_bytes, graph.parts.values()))
    return EncoderPlan(encodings, max_kl or recipe.gates.max_kl, size)
