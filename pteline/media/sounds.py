"""From a sound's file to one channel at the model's sample rate."""

import contextlib
from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import numpy

from pteline.errors import InputError
from pteline.model.encoders.preprocessing import SoundSettings

Array = numpy.ndarray[Any, Any]

_BLOCK_FRAMES = 1 << 20


def chunks_in(path: Path, settings: SoundSettings) -> int:
    """From the header, so that hours of sound are refused without being read."""
    with _opened(path) as file:
        return ceil(_length(file, settings) / settings.chunk_samples)


def open_sound(path: Path, settings: SoundSettings) -> Array:
    """The mean of its channels, padded with silence to whole chunks."""
    import soxr

    with _opened(path) as file:
        rate, length = file.samplerate, _length(file, settings)
        blocks = iter(lambda: file.read(_BLOCK_FRAMES, "float32", always_2d=True).mean(1).tobytes(), b"")
        samples = numpy.frombuffer(b"".join(blocks), numpy.float32)
    if not numpy.isfinite(samples).all() or not len(samples):
        raise InputError(f"{path} is damaged: it holds NaN or infinity, or nothing. Save it again.")
    if rate != settings.sampling_rate:
        samples = soxr.resample(samples, rate, settings.sampling_rate)
    return numpy.pad(samples, (0, length + -length % settings.chunk_samples - len(samples)))


def _length(file: Any, settings: SoundSettings) -> int:
    return -(-file.frames * settings.sampling_rate // file.samplerate)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            if not file.frames:
                raise InputError(f"{path} holds no sound. Give a file that does.")
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (soundfile.SoundFileError, TypeError) as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(
            f"{path} is no sound that pteline reads ({reason}). Save it as WAV, FLAC, Ogg or MP3."
        ) from None
