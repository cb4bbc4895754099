"""What tasks and `eval` score: a .pte, or the simulation of one that this machine can only emulate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pteline.errors import InputError
from pteline.evaluation.greedy import Answering, session_answers, simulated_answers
from pteline.evaluation.logits import LogitsOf
from pteline.evaluation.measurements import Subject
from pteline.evaluation.metrics import Window, session_logits
from pteline.model.reader import Checkpoint
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.session import Session, has_static_graphs, open_session


@dataclass(frozen=True)
class OpenSubject:
    context: int
    logits: Callable[[list[Window]], LogitsOf]
    answers: Answering


def open_subject(subject: Subject, checkpoint: Checkpoint) -> OpenSubject:
    tokenizer = checkpoint.tokenizer()
    if simulation := subject.simulation:
        logits = simulation.function(QuantizedModel(simulation.quantized, checkpoint.spec))
        return OpenSubject(simulation.context, logits.once, partial(simulated_answers, logits, tokenizer))
    session = _open(subject.model, checkpoint)
    return OpenSubject(
        session.context,
        lambda windows: lambda index: session_logits(session, windows[index]),
        partial(session_answers, session, tokenizer),
    )


def _open(model: Path, checkpoint: Checkpoint) -> Session:
    if has_static_graphs(model):
        raise InputError(f"This machine can only emulate {model}, too slowly to score it. Pass the file's bundle.")
    session = open_session(model)
    if (width := len(session.feed([0]))) != checkpoint.spec.vocab_size:
        raise InputError(f"{model} has {width} logits, unlike {checkpoint.folder}. Pass the model that it came from.")
    return session
