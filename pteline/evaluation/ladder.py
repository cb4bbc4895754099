"""The ladder: transformers, the float graph, the quantized simulation and the file, each scored on the same text."""

from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pteline.deferred import Function
from pteline.evaluation.bench import Bench, Files, Findings
from pteline.evaluation.exams import MediaExam, TextExam
from pteline.evaluation.logits import GraphLogits, Logits, compare
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Excess, Measurements, MediaMeasurements, Score
from pteline.evaluation.metrics import Window, excess_of, sqnr_db
from pteline.evaluation.text_check import tokenizer_check
from pteline.ir.model import Model, with_rows
from pteline.ir.streaming import encoded
from pteline.ir.torch_operators import TorchOperators
from pteline.model.reader import Checkpoint
from pteline.runtime.kernels import limit_threads
from pteline.store.bundle import MODEL_FILE

_FLOAT_SAMPLES = 2  # the float graph is right or wrong, and each sample costs a pass through the encoder
_BYTES_OF_A_THREAD = 100_000_000  # of a file; with fewer, threads spend a token waiting for one another


@torch.no_grad()
def climb(
    out: Path,
    bench: Function,
    checkpoint: Checkpoint,
    reference: Path,
    context: Path,
    quantized: Path,
    model: Path,
    twin: Path | None = None,
    encoder: Path | None = None,
    media: Path | None = None,
    rotation_seed: int | None = None,
    **bench_settings: Any,
) -> None:
    """`rotation_seed` is that of the residual which an encoder writes into, if it is rotated."""
    limit_threads(min(torch.get_num_threads(), ceil((model / MODEL_FILE).stat().st_size / _BYTES_OF_A_THREAD)))
    exam, tokenizer = TextExam(checkpoint, reference, context), tokenizer_check(checkpoint.frontend.probes, reference)
    file: Bench = bench(exam, Files(quantized, model, twin, encoder), **bench_settings)
    found = file.examine()
    Measurements(
        float_graph=exam.whole.float_parity.score,
        float32_error=exam.whole.float_parity.float32_error,
        simulation=compare(exam.expected, file.simulated, found.simulated_text),
        host=found.score,
        context_excess=_context_excess(file, found),
        excess=None if found.score else _emulator_excess(file, found),
        parity_kl=found.parity_kl,
        runs=found.runs,
        build_checks=[tokenizer, *found.checks],
        program=file.program,
        media=(on_media := media and _climb_on_media(file, MediaExam(exam, media, rotation_seed))),
        answers=(on_media.answers if on_media else []) + found.answers,
        notes=found.notes,
        warnings=exam.warnings + found.warnings,
    ).write(out / MEASUREMENTS_FILE)


def _context_excess(file: Bench, found: Findings) -> Excess | None:
    """Return what the long context adds to KL, on tokens that stand both at its end and in the first window."""
    exam, first = file.exam, found.simulated_text[0]
    places = dict(zip(exam.whole.places_of(first), first.scored, strict=False))
    known = set(found.ran.positions(exam.whole.window([0]))) if found.score else places
    # A conversation always stands at the start of the context, so it says nothing about the end.
    if not exam.opens_with_text or not (both := [place for place in places if place in known]):
        return None
    scored: Logits = found.ran if found.score else file.simulated
    windows = exam.whole.window(both), Window.at(first.tokens, map(places.__getitem__, both))
    return excess_of(*(compare(exam.expected, scored, [window]) for window in windows))


def _emulator_excess(file: Bench, found: Findings) -> Excess:
    spots = [file.exam.whole.window(found.ran.positions(file.exam.whole.window([0])))]
    return excess_of(*(compare(file.exam.expected, logits, spots) for logits in (found.ran, file.simulated)))


def _climb_on_media(file: Bench, exam: MediaExam) -> MediaMeasurements:
    """The quantized encoder and decoder are also scored apart, each beside the other's float form."""
    file.simulated.forget()
    file.unrounded.forget()
    found, decoder = file.examine_media(exam), file.checkpoint.model()

    def in_float_decoder(rows: Tensor, windows: list[Window]) -> Score:
        return _score(
            exam, GraphLogits(TorchOperators(Model(decoder.graph, with_rows(decoder.weights, rows)))), windows
        )

    ours = encoded(TorchOperators(file.checkpoint.media_model()), exam.normalized(exam.first_inputs(_FLOAT_SAMPLES)))
    plain = found.rows @ exam.basis.T
    return MediaMeasurements(
        medium=exam.preprocessing.medium,
        samples=len(exam.windows),
        is_built_in=exam.stored.is_built_in,
        float_graph=in_float_decoder(ours, exam.windows[:_FLOAT_SAMPLES]),
        encoder=in_float_decoder(plain, exam.windows),
        encoder_snr_db=sqnr_db(exam.float_rows, plain),
        decoder=_score(exam, file.simulation(rows=exam.float_rows @ exam.basis), exam.windows),
        whole=found.score,
        build_checks=found.checks,
        answers=found.answers,
        excess=found.excess,
    )


def _score(exam: MediaExam, logits: Logits, windows: list[Window]) -> Score:
    logits.prepare(windows)
    return compare(exam.expected, logits, windows)
