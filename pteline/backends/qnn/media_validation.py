"""validate for Qualcomm, on answers about pictures. The simulation scores them all, and the emulator runs the first."""

from functools import partial
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from pteline.backends.qnn.sdk import load_sdk
from pteline.backends.qnn.simulation import Rounding, no_rounding, simulate, simulate_encoder, simulator_of
from pteline.backends.qnn.spot_check import Emulated, on_one_core
from pteline.backends.qnn.validation import greedy_start, simulated_logits
from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.ladder import compare
from pteline.evaluation.measurements import MEDIA_MEASUREMENTS_FILE
from pteline.evaluation.media_ladder import MediaExam, encoder_parity
from pteline.evaluation.metrics import difference, excess_of
from pteline.evaluation.parity import Parity
from pteline.media.attachments import normalized
from pteline.process.progress import report_progress
from pteline.quant.encodings import ENCODINGS_FILE, Encodings
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kernels import load_kernels
from pteline.runtime.session import open_session
from pteline.store.bundle import MODEL_FILE

_ANSWERED = 8  # of the answer's tokens at least; the last prefill call is filled up with more


@torch.no_grad()
def measure_media(
    out: Path,
    checkpoint: Checkpoint,
    rotation_seed: int | None,
    context: int,
    kv_updater: str,
    reference: Path,
    media: Path,
    quantized: Path,
    encoder: Path,
    model: Path,
    twin: Path | None = None,
) -> None:
    spec, preprocessing = checkpoint.spec, checkpoint.preprocessing
    exam = MediaExam(checkpoint, media, context, rotation_seed)
    first, sample, window = exam.first_inputs(1), exam.stored.windows[0], exam.windows[0]
    rows = simulate_encoder(spec, encoder, normalized(exam.inputs, preprocessing))
    unrounded = simulate_encoder(spec, encoder, normalized(first, preprocessing), no_rounding)
    decoder = partial(simulated_logits, spec, quantized, exam.windows)
    simulation = decoder(rows)
    measured = exam.measurements(rows, decoder, compare(exam.expected, simulation, exam.windows), [], [])
    report_progress(1, 3)

    load_kernels()  # before Qualcomm's libraries; see load_sdk
    load_sdk()
    with on_one_core():
        session = open_session((twin or model) / MODEL_FILE, kv_updater)
        assert isinstance(session, HybridSession) and session.encoder
        embeddings = session.encoder.encode(first, preprocessing)
        report_progress(2, 3)
        chunk = session.model.prefill_length
        fed = window.tokens[:-1][: ceil((window.first + _ANSWERED) / chunk) * chunk]
        actual = session.feed_all(fed)

    def logits(rounding: Rounding | None) -> Tensor:
        return simulate(simulator_of(spec, quantized, rounding, embeddings), [fed])(0, slice(None))

    simulated, exact, last = logits(None), logits(no_rounding), len(fed) - 1
    parity = Parity(Encodings.read(quantized / ENCODINGS_FILE), difference(exact, simulated).kl)
    answered = actual[window.first :]
    expected, before = exam.expected(0)[: len(answered)], simulation(0)[: len(answered)]
    ran, tokenizer = Emulated(dict(enumerate(actual))), checkpoint.tokenizer()
    update = {
        "build_checks": [
            encoder_parity("the emulator's embeddings", embeddings, rows[: len(embeddings)], unrounded),
            parity.check(
                "media_parity", "the simulation of the same embeddings", simulated, actual, last, lambda: exact
            ),
        ],
        "excess": excess_of(difference(expected, answered, last), difference(expected, before)),
        "answers": greedy_start(sample.label, tokenizer, ran, fed, sample.prompt, sample.float_answer),
    }
    measured.model_copy(update=update).write(out / MEDIA_MEASUREMENTS_FILE)
