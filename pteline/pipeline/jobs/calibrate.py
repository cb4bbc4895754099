"""calibrate: token windows, and the float model's channel statistics and Fisher information on them."""

from pathlib import Path

from safetensors.torch import save_file

from pteline.checkpoint.reader import Checkpoint
from pteline.data.samples import TextSource
from pteline.files import link_or_copy
from pteline.model.decoder import Parts
from pteline.process.progress import report_progress
from pteline.quant.devices import WeightsOn, best_device
from pteline.quant.fisher import FISHER_FILE, measure_fisher
from pteline.quant.media_tensors import MEDIA_FILE, with_stored_media
from pteline.quant.methods import FISHER_TOKENS
from pteline.quant.rotation import RotatedWeights
from pteline.quant.smoothing import SmoothedWeights, inner_factors
from pteline.quant.statistics import STATISTICS_FILE, channel_statistics
from pteline.quant.windows import (
    CALIBRATION_WINDOW,
    MEDIA_WINDOWS_FILE,
    WINDOWS_FILE,
    MediaWindows,
    Windows,
    token_windows,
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
) -> None:
    spec = checkpoint.spec
    length = min(CALIBRATION_WINDOW, spec.longest_context)
    text = Windows(windows=token_windows(calibration_text.samples, checkpoint.tokenizer(), length, tokens))
    if media:
        samples = MediaWindows.read(media / MEDIA_WINDOWS_FILE).windows
        text = text.model_copy(update={"with_media": [sample.prompt + sample.answer for sample in samples]})
        link_or_copy(media / MEDIA_FILE, out / MEDIA_FILE)
    text.write(out / WINDOWS_FILE)
    openings = [window[:_OPENING_TOKENS] for window in text.spread(_OPENINGS * length)]
    with best_device() as device:
        weights = WeightsOn(device, with_stored_media(checkpoint.weights(), out))
        statistics = channel_statistics(spec, weights, openings, lambda done, total: report_progress(done, 4 * total))
        # As quantize will see them.
        parts = Parts(spec, RotatedWeights(spec, SmoothedWeights(weights, inner_factors(statistics)), seed))
        fisher = measure_fisher(
            parts,
            text.spread(FISHER_TOKENS),
            seed,
            lambda done, total: report_progress(total + 3 * done, 4 * total),
        )
    save_file(statistics, out / STATISTICS_FILE)
    save_file(fisher, out / FISHER_FILE)
