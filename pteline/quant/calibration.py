"""calibrate: token windows, and the float model's channel statistics and Fisher information on them."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.data.samples import TextSource
from pteline.data.sampling import spread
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
    calibration_windows,
)

# Many short openings: a mean needs few tokens, and each first token is a chance to see an outlier.
_OPENINGS, _OPENING_TOKENS = 32, 128


def gather_statistics(
    out: Path,
    checkpoint: Checkpoint,
    calibration_text: TextSource,
    tokens: int,
    seed: int = 0,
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
    openings = [window[:_OPENING_TOKENS] for window in spread(text.windows, _OPENINGS) + with_media]
    with best_device() as device:
        model = on_device(checkpoint.model(described), device, stored_rows(out))
        statistics = channel_statistics(model, inputs_of(openings, device), lambda n, of: report_progress(n, 4 * of))
        # As quantize will see the layers.
        schemes, rotates = dict.fromkeys(model.graph.parts, WeightEncoding(bits=8)), can_rotate(model.graph)
        setup = Setup(Encodings(weights=schemes, rotated=rotates, centred=not rotates), Methods(seed=seed), statistics)
        inputs = inputs_of(text.spread(FISHER_TOKENS), device)
        fisher = measure_fisher(
            transformed(model, setup), inputs, seed, lambda n, of: report_progress(of + 3 * n, 4 * of)
        )
    save_file(statistics, out / STATISTICS_FILE)
    save_file(fisher, out / FISHER_FILE)
