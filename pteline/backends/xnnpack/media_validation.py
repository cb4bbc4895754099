"""validate for XNNPACK, on answers about media. The file itself encodes every sample and answers it."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.evaluation.checks import MAX_LOGIT_ERROR, at_most
from pteline.evaluation.ladder import LogitsOf, compare, logits_of
from pteline.evaluation.measurements import MEDIA_MEASUREMENTS_FILE, Answer, Check
from pteline.evaluation.media_ladder import MediaExam, encoder_parity
from pteline.evaluation.metrics import difference, session_logits
from pteline.evaluation.parity import Parity
from pteline.evaluation.stock_check import runner_check
from pteline.model.decoder import WithMedia
from pteline.process.progress import report_progress
from pteline.quant.media_tensors import FIRST_SOUND, media_tensor
from pteline.quant.simulation import QuantizedParts, SimulatedParts
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.media_contracts import FEATURES_METHOD
from pteline.runtime.session import Session, load_program, open_session
from pteline.runtime.stock import multimodal_runner_answer
from pteline.runtime.stock_tokenizer import StockTokenizer
from pteline.store.bundle import MODEL_FILE

_SHOWN_ANSWERS = 3
_PARITY_SAMPLES = 12  # their logits are held at once


@torch.no_grad()
def measure_media(
    out: Path,
    checkpoint: Checkpoint,
    rotation_seed: int | None,
    reference: Path,
    media: Path,
    quantized: Path,
    encoder: Path,
    model: Path,
) -> None:
    spec, path = checkpoint.spec, model / MODEL_FILE
    session = open_session(path)
    exam = MediaExam(checkpoint, media, session.context, rotation_seed)
    assert session.encoder is not None
    rows = session.encoder.encode(exam.inputs, checkpoint.preprocessing)
    report_progress(1, 4)

    def decoder(given: Tensor, kind: type[QuantizedParts] = SimulatedParts) -> LogitsOf:
        parts = kind(spec, quantized)
        parts.weights = WithMedia(parts.weights, given)
        return logits_of(parts, None, exam.windows)

    def first_samples(logits: LogitsOf) -> Tensor:
        return torch.cat([logits(index) for index in range(len(exam.windows))[:_PARITY_SAMPLES]])

    kept = [session_logits(session, window) for window in exam.windows[:_PARITY_SAMPLES]]
    whole = compare(
        exam.expected, lambda n: kept[n] if n < len(kept) else session_logits(session, exam.windows[n]), exam.windows
    )
    ours, exact = (first_samples(decoder(rows, kind)) for kind in (SimulatedParts, QuantizedParts))
    parity = Parity(QuantizedParts(spec, quantized).encodings, difference(exact, ours).kl)
    actual, last = torch.cat(kept), max(len(window.tokens) - 2 for window in exam.windows[:_PARITY_SAMPLES])
    report_progress(2, 4)
    simulated, unrounded = (
        exam.encoded_by(k(spec, encoder), exam.inputs[:1]) for k in (SimulatedParts, QuantizedParts)
    )
    prompt, tokenizer = exam.stored.windows[0].prompt, reference / TOKENIZER_FILE
    answer = partial(multimodal_runner_answer, path, tokenizer, prompt, exam.first_inputs(1))
    tie = parity.near_tie(difference(ours, actual).kl)
    checks = [
        encoder_parity("the file's embeddings", rows[: len(simulated)], simulated, unrounded),
        parity.check("media_parity", "the simulation of the same embeddings", ours, actual, last, lambda: exact),
        *_features(checkpoint, path, media, exam),
        runner_check(checkpoint, StockTokenizer(tokenizer), session, prompt, answer, tie),
    ]
    report_progress(3, 4)
    exam.measurements(rows, decoder, whole, checks, _answers(session, exam)).write(out / MEDIA_MEASUREMENTS_FILE)


def _features(checkpoint: Checkpoint, path: Path, media: Path, exam: MediaExam) -> list[Check]:
    """Of a sound that fits one call; a longer one's floor would differ from that of its start."""
    if not checkpoint.preprocessing.sound:
        return []
    program, samples = load_program(path), media_tensor(media, FIRST_SOUND)
    if len(samples) > program.metadata(FEATURES_METHOD).input_tensor_meta(0).sizes()[0]:
        return []
    (features,) = program.load_method(FEATURES_METHOD).execute([samples])
    error = float((features - exam.inputs[: len(features)]).abs().max())
    return [
        at_most(
            "features", "the largest difference of the file's mel features", error, MAX_LOGIT_ERROR, "features", "lower"
        )
    ]


def _answers(session: Session, exam: MediaExam) -> list[Answer]:
    tokenizer, sampling = exam.checkpoint.tokenizer(), Sampling(max_new_tokens=exam.stored.most_tokens)
    return [
        Answer(
            prompt=sample.label,
            text=generate(session, tokenizer, sample.prompt, sampling).text,
            float_text=tokenizer.decode(sample.float_answer[: session.context - len(sample.prompt)]),
        )
        for sample in exam.stored.windows[:_SHOWN_ANSWERS]
    ]
