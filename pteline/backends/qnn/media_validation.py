"""validate for Qualcomm, on answers about pictures. The simulation scores them all, and the emulator runs the first."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pteline.backends.qnn.sdk import load_sdk
from pteline.backends.qnn.simulation import Rounding, no_rounding, simulate, simulate_encoder, simulator_of
from pteline.backends.qnn.spot_check import Trace, answer_length, greedy_trace, on_one_core
from pteline.backends.qnn.validation import simulated_logits
from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.checks import agrees_in_snr
from pteline.evaluation.ladder import compare
from pteline.evaluation.measurements import MEDIA_MEASUREMENTS_FILE, Answer, Check
from pteline.evaluation.media_ladder import MediaExam, encoder_parity
from pteline.evaluation.metrics import difference, snr_db
from pteline.media.attachments import normalized
from pteline.model.spec import ModelSpec, parameter_count
from pteline.process.progress import report_progress
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kernels import load_kernels
from pteline.runtime.session import open_session
from pteline.store.bundle import MODEL_FILE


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
    spec, preprocessing, tokenizer = checkpoint.spec, checkpoint.preprocessing, checkpoint.tokenizer()
    exam = MediaExam(checkpoint, media, context, rotation_seed)
    first, sample = exam.first_inputs(1), exam.stored.windows[0]
    rows = simulate_encoder(spec, encoder, normalized(exam.inputs, preprocessing))
    unrounded = simulate_encoder(spec, encoder, normalized(first, preprocessing), no_rounding)
    decoder = partial(simulated_logits, spec, quantized, exam.windows)
    measured = exam.measurements(rows, decoder, compare(exam.expected, decoder(rows), exam.windows), [], [])
    report_progress(1, 3)

    load_kernels()  # before Qualcomm's libraries; see load_sdk
    load_sdk()
    count = min(answer_length(parameter_count(spec)), context - len(sample.prompt))
    with on_one_core():
        session = open_session((twin or model) / MODEL_FILE, kv_updater)
        assert isinstance(session, HybridSession) and session.encoder
        emulated = session.encoder.encode(first, preprocessing)
        report_progress(2, 3)
        trace, answer = greedy_trace(session, sample.prompt, count, tokenizer.size)
    checks = [
        encoder_parity("the encoder on the emulator and its simulation", emulated, rows[: len(emulated)], unrounded),
        _decoder_parity(spec, quantized, emulated, trace),
    ]
    shown = Answer(
        prompt=sample.label, text=tokenizer.decode(answer), float_text=tokenizer.decode(sample.float_answer[:count])
    )
    measured.model_copy(update={"build_checks": checks, "answers": [shown]}).write(out / MEDIA_MEASUREMENTS_FILE)
    checkpoint.check_unchanged()


def _decoder_parity(spec: ModelSpec, quantized: Path, rows: Tensor, trace: Trace) -> Check:
    def logits(rounding: Rounding | None) -> Tensor:
        return simulate(simulator_of(spec, quantized, rounding, rows), [trace.tokens])(0, slice(None))

    simulated, what = logits(None), "given the same embeddings, the emulator and the simulation"
    return agrees_in_snr(
        "media_parity", what, difference(simulated, trace.logits), snr_db(simulated, logits(no_rounding))
    )
