"""calibrate: token windows with the float model's statistics on them, and its Fisher information."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from pteline.data.samples import TextSource
from pteline.data.sampling import spread_within
from pteline.files import link_or_copy
from pteline.ir.model import Model
from pteline.ir.streaming import inputs_of
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.devices import calibration_model, fast_dtype, repeatable_device, tensors_on
from pteline.quant.effort import FISHER_TOKENS, TOKENS, Methods
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.fisher import FISHER_FILE, measure_fisher
from pteline.quant.forms import can_rotate
from pteline.quant.media_tensors import MEDIA_FILE, stored_rows
from pteline.quant.methods.quarot import rotated
from pteline.quant.setup import Setup
from pteline.quant.statistics import STATISTICS_FILE, channel_statistics
from pteline.quant.transforms import transformed
from pteline.quant.windows import (
    MEDIA_WINDOWS_FILE,
    WINDOWS_FILE,
    MediaWindows,
    Windows,
    calibration_windows,
)

# Many short openings: a mean needs few tokens, and each first token is a chance to see an outlier.
_OPENINGS, _OPENING_TOKENS = 16, 128


def gather_statistics(
    out: Path,
    checkpoint: Checkpoint,
    calibration_text: TextSource,
    tokens: int,
    media: Path | None = None,
    described: Path | None = None,
    seed: int = 0,
) -> None:
    text = calibration_windows(calibration_text, checkpoint.tokenizer(), checkpoint.spec.longest_context, tokens)
    if media:
        samples = MediaWindows.read(media / MEDIA_WINDOWS_FILE).windows
        text = text.model_copy(update={"with_media": [sample.prompt + sample.answer for sample in samples]})
        link_or_copy(media / MEDIA_FILE, out / MEDIA_FILE)
    text.write(out / WINDOWS_FILE)
    with_media = [window for window in text.spread(TOKENS["default"]) if window in text.with_media]
    openings = spread_within(text.cut_to(_OPENING_TOKENS), len, _OPENINGS * _OPENING_TOKENS)
    openings += [window[:_OPENING_TOKENS] for window in with_media]
    device = repeatable_device()
    model = calibration_model(checkpoint.model(described), device, stored_rows(out))
    if model.graph.is_tied and can_rotate(model.graph):  # such a head is rounded before any text has reached it
        model = rotated(model, seed)
    save_file(
        channel_statistics(model, inputs_of(openings, device), report_progress, _dtype(model, device)),
        out / STATISTICS_FILE,
    )


def gather_fisher(
    out: Path,
    checkpoint: Checkpoint,
    statistics: Path,
    seed: int = 0,
    described: Path | None = None,
    tokens: int = FISHER_TOKENS,
) -> None:
    device = repeatable_device()
    model = calibration_model(checkpoint.model(described), device, stored_rows(statistics))
    # As quantize will see the layers.
    schemes, rotates = dict.fromkeys(model.graph.parts, WeightEncoding(bits=8)), can_rotate(model.graph)
    encodings = Encodings(weights=schemes, rotated=rotates, centred=not rotates)
    setup = Setup(encodings, Methods(seed=seed), tensors_on(device, statistics, STATISTICS_FILE))
    inputs = inputs_of(Windows.read(statistics / WINDOWS_FILE).short(tokens), device)
    found = measure_fisher(transformed(model, setup), inputs, seed, report_progress, _dtype(model, device))
    # The head meets every kind of text, so the windows of both passes count for it.
    found |= {name: (found[name] + x.cpu()) / 2 for name, x in setup.statistics.items() if name in found}
    save_file(found, out / FISHER_FILE)


def _dtype(model: Model, device: torch.device) -> torch.dtype:
    """The small spread around a large mean, which centring needs, is lost in bfloat16."""
    return fast_dtype(device) if can_rotate(model.graph) else torch.float32
