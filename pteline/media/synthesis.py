"""The built-in sounds, made from a seed: a voice that hums vowels, tunes, sirens and knocks. None has words."""

from typing import Any

import numpy

Array = numpy.ndarray[Any, Any]

_FORMANTS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410))  # in hertz
_SCALE = (0, 2, 4, 5, 7, 9, 11, 12)


def synthesized_sound(number: int, seed: int, rate: int, longest: int) -> Array:
    """Of at most `longest` samples."""
    random, events = numpy.random.RandomState(seed * 1000 + number), list[Array]()
    length, kind = int(longest * random.uniform(0.3, 1)), (_syllable, _note, _syllable, _siren, _knock)[number % 5]
    while sum(map(len, events)) < length:
        times = numpy.arange(int(rate * random.uniform(0.12, 0.5))) / rate
        event = kind(times, random)
        events += [event * random.uniform(0.1, 0.6) / abs(event).max(), numpy.zeros(random.randint(rate // 8))]
    return (numpy.concatenate(events)[:length] + random.randn(length) * 0.002).astype(numpy.float32)


def _syllable(times: Array, random: Any) -> Array:
    pitch, formants = random.uniform(100, 220), numpy.array(_FORMANTS[random.randint(len(_FORMANTS))])
    harmonics = numpy.arange(1, int(4000 / pitch))[:, None]
    gains = (1 / (1 + ((harmonics * pitch - formants) / 80) ** 2)).sum(1, keepdims=True) / harmonics**0.5
    voice = (gains * numpy.sin(2 * numpy.pi * harmonics * pitch * (times + random.uniform(-0.3, 0.3) * times**2))).sum(
        0
    )
    return voice * numpy.hanning(len(times)) + 0.1 * _knock(times, random)


def _note(times: Array, random: Any) -> Array:
    phase = 2 * numpy.pi * 262 * 2 ** (random.choice(_SCALE) / 12) * times
    return (numpy.sin(phase) + numpy.sin(2 * phase) / 2 + numpy.sin(3 * phase) / 4) * numpy.exp(-6 * times)


def _siren(times: Array, random: Any) -> Array:
    return numpy.sin(2 * numpy.pi * (random.uniform(500, 900) * times + random.uniform(-400, 900) * times**2))


def _knock(times: Array, random: Any) -> Array:
    return random.randn(len(times)) * numpy.exp(-40 * times)
