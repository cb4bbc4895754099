"""calibrate: token windows with the float model's statistics on them, and its Fisher information."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from pteline.data.samples import TextSource
from pteline.data.sampling import spread_within
from pteline.files import link_or_copy
from pteline.ir.streaming import inputs_of
from pteline.model.reader import Checkpoint
from pteline.process.progress import report_progress
from pteline.quant.devices import best_device, on_device
from pteline.quant.effort import FISHER_TOKENS, Methods
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.fisher import FISHER_FILE, measure_fisher
from pteline.quant.forms import can_rotate
from pteline.quant.media_tensors import MEDIA_FILE, stored_rows
from pteline.quant.setup import Setup
from pteline.quant.statistics import STATISTICS_FILE, channel_statistics
from pteline.quant.transforms import transformed
from pteline.quant.windows import (
    CALIBRATION_WINDOW,
    MEDIA_WINDOWS_FILE,
    WINDOWS_FILE,
    MediaWindows,
    Windows,
    calibration_windows,
)

# Many short openings: a mean needs few tokens, and each first token is a chance to see an outlier.
_OPENINGS, _OPENING_TOKENS = 32, 128


def gather_statistics(
    out: Path,
    checkpoint: Checkpoint,
    calibration_text: TextSource,
    tokens: int,
    media: Path | None = None,
    described: Path | None = None,
) -> None:
    text = calibration_windows(calibration_text, checkpoint.tokenizer(), checkpoint.spec.longest_context, tokens)
    if media:
        samples = MediaWindows.read(media / MEDIA_WINDOWS_FILE).windows
        text = text.model_copy(update={"with_media": [sample.prompt + sample.answer for sample in samples]})
        link_or_copy(media / MEDIA_FILE, out / MEDIA_FILE)
    text.write(out / WINDOWS_FILE)
    with_media = [window for window in text.spread(_OPENINGS * CALIBRATION_WINDOW) if window in text.with_media]
    openings = spread_within(text.cut_to(_OPENING_TOKENS), len, _OPENINGS * _OPENING_TOKENS)
    openings += [window[:_OPENING_TOKENS] for window in with_media]
    with best_device() as device:
        model = on_device(checkpoint.model(described), device, stored_rows(out))
        save_file(channel_statistics(model, inputs_of(openings, device), report_progress), out / STATISTICS_FILE)


def gather_fisher(
    out: Path, checkpoint: Checkpoint, statistics: Path, seed: int = 0, described: Path | None = None
) -> None:
    with best_device() as device:
        model = on_device(checkpoint.model(described), device, stored_rows(statistics))
        # As quantize will see the layers.
        schemes, rotates = dict.fromkeys(model.graph.parts, WeightEncoding(bits=8)), can_rotate(model.graph)
        encodings = Encodings(weights=schemes, rotated=rotates, centred=not rotates)
        setup = Setup(encodings, Methods(seed=seed), load_file(statistics / STATISTICS_FILE))
        inputs = inputs_of(Windows.read(statistics / WINDOWS_FILE).spread(FISHER_TOKENS), device)
        save_file(measure_fisher(transformed(model, setup), inputs, seed, report_progress), out / FISHER_FILE)
