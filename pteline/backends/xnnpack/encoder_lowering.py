"""Lowering an encoder's pieces into a folder of delegates and their weights."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pteline.backends.xnnpack.delegates import Stamper
from pteline.backends.xnnpack.lowering import PIECES_FILE, LoweredPiece, lower_piece
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.media.mel import MelPower
from pteline.model.encoder import encoder_of, stages
from pteline.model.spec import ModelSpec
from pteline.process.progress import report_progress
from pteline.records import Record, Stored

FEATURES = "features"  # the block that computes a sound's


class EncoderPiece(Record):
    lowered: LoweredPiece
    widths: list[int]  # of its results, which are otherwise shaped as its input is


class LoweredEncoder(Stored):
    blocks: dict[str, list[EncoderPiece]]


def lower_encoder(out: Path, spec: ModelSpec, preprocessing: Preprocessing, quantized: Path) -> None:
    """The stages are run on shapes alone, and each piece is lowered for the inputs that reach it."""
    parts, stamper, encoder = XnnpackParts(spec, quantized), Stamper(), encoder_of(spec)
    blocks: dict[str, list[EncoderPiece]] = {}

    def lower(block: str, module: nn.Module, *inputs: Tensor) -> Any:
        results, done = copy.deepcopy(module).to("meta")(*inputs), blocks.setdefault(block, [])
        examples = tuple(torch.zeros(x.shape) for x in inputs)
        lowered = lower_piece(out, stamper, f"{block}-{len(done)}", module, examples)
        widths = [x.shape[-1] for x in (results if isinstance(results, tuple) else [results])]
        done.append(EncoderPiece(lowered=lowered, widths=widths))
        return results

    x, every = torch.empty(1, *encoder.input_shape, device="meta"), stages(encoder)
    for stage in every:
        pieces = [partial(lower, stage.block, module) for module in stage.pieces(parts)]
        x = stage.wiring(encoder, pieces, x, lambda q, k, v: q)
        report_progress(len(blocks), len(every))
    if sound := preprocessing.sound:
        lower(FEATURES, MelPower(sound), torch.empty(1, sound.chunk_frames, sound.n_fft, device="meta"))
    LoweredEncoder(blocks=blocks).write(out / PIECES_FILE)
