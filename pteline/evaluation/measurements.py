"""What validation measured, before any gate is applied."""

from pathlib import Path
from typing import Literal

from pteline.checkpoint.medium import Medium
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.deferred import Function
from pteline.evaluation.answers import Question
from pteline.files import file_digest
from pteline.records import Record, Stored
from pteline.runtime.program import ProgramSummary
from pteline.store.bundle import MODEL_FILE

MEASUREMENTS_FILE = "measurements.json"
FLOAT_PARITY_FILE = "float_parity.json"
TWIN = "twin"

Unit = Literal[
    "kl", "logits", "nats", "dB", "ratio", "perplexity", "count", "MB", "ms", "tokens/s", "features", "score"
]


class Score(Record):
    """A model's predictions against a reference's, on the same text."""

    tokens: int
    kl: float  # mean KL(reference || model), in nats a token
    kl_standard_error: float
    kl_median: float = 0.0
    kl_99th_percentile: float = 0.0
    perplexity: float
    perplexity_standard_error: float = 0.0
    reference_perplexity: float
    ppl_ratio: float
    ppl_ratio_standard_error: float = 0.0
    top1: float
    top1_standard_error: float = 0.0
    max_logit_error: float
    max_logit: float
    snr_db: float  # SQNR: the power of the reference's logits over that of the difference
    last_position: int | None = None  # the furthest that was scored, counting from 0


class Excess(Record):
    """How much further from transformers one run is than another, on the same tokens."""

    kl: float
    tokens: int
    last_position: int | None


class TaskResult(Record):
    task: str
    metric: str
    value: float
    standard_error: float | None
    float_value: float


class Simulation(Record):
    function: Function  # a backend's `simulation`
    quantized: Path
    context: int


class Subject(Record):
    """What tasks and `eval` score."""

    model: Path
    simulation: Simulation | None = None

    @classmethod
    def of(cls, folder: Path, simulation: Function | None, quantized: Path, context: int) -> "Subject":
        simulated = Simulation(function=simulation, quantized=quantized, context=context) if simulation else None
        return cls(model=folder / MODEL_FILE, simulation=simulated)


class Check(Record):
    name: str
    passed: bool
    detail: str
    cause: str  # what is at fault if this is the first check to fail
    value: float | None = None  # these three unless it only looks for problems
    limit: float | None = None
    unit: Unit | None = None
    last_position: int | None = None  # if it ran the model


class FileRun(Record):
    file: str  # model.pte, another file of the bundle, or TWIN
    sha256: str
    ran_on: list[str]

    @classmethod
    def of(cls, path: Path, ran_on: list[str], name: str | None = None) -> "FileRun":
        return cls(file=name or path.name, sha256=file_digest(path), ran_on=ran_on)

    def __str__(self) -> str:
        name = "Its twin, compiled without shared weights," if self.file == TWIN else self.file
        return f"{name} ran on: {'; '.join(self.ran_on)}." if self.ran_on else f"{name} itself has not run."


class Rung(Record):
    name: str
    title: str
    status: Literal["reference", "passed", "failed", "not run"]
    score: Score | None = None
    checks: list[Check] = []


class SharedEncoding(Record):
    tensor: str
    encoding: str
    places: list[str]


class EncodingAudit(Record):
    """The tensors that cross between graphs as raw integers, with their encodings as read back from the file."""

    tensors: list[SharedEncoding]
    mismatches: list[str]


class Answer(Record):
    prompt: str
    text: str
    float_text: str = ""
    # For an answer that an app can be tested against.
    question: Question | None = None
    tokens: list[int] = []  # without the stop token
    is_whole: bool = False  # it ended at a stop token

    @classmethod
    def to(cls, question: Question, tokenizer: Tokenizer, ours: list[int], theirs: list[int], most: int) -> "Answer":
        """`most` is how many tokens the file was allowed."""
        texts = {"text": tokenizer.decode(ours), "float_text": tokenizer.decode(theirs)}
        return cls(prompt=question.label, question=question, tokens=ours, is_whole=len(ours) < most, **texts)


class MediaMeasurements(Stored):
    """Scores on the answers to questions about media."""

    medium: Medium
    samples: int
    is_built_in: bool
    float_graph: Score
    encoder: Score  # quantized, before the float decoder
    encoder_snr_db: float  # of its embeddings
    decoder: Score  # quantized, after the float encoder
    whole: Score
    build_checks: list[Check]
    answers: list[Answer]
    excess: Excess | None = None  # of the emulator over the simulation


class FloatParity(Stored):
    """Our float graph against transformers, over the whole context."""

    score: Score
    float32_error: float


class Measurements(Stored):
    float_graph: Score
    simulation: Score
    host: Score | None  # None where the host only emulates the device, too slowly to score the whole text
    context_excess: Excess | None = None  # of the end of the context over a short window, in what `on_text` scores
    excess: Excess | None = None  # of the emulator over the simulation
    parity_kl: float = 0.0  # from the simulation to the file
    runs: list[FileRun] = []
    build_checks: list[Check]  # that the file computes what was quantized; no config loosens them
    program: ProgramSummary
    answers: list[Answer]
    notes: list[str] = []
    warnings: list[str] = []
    float32_error: float = 0.0  # transformers' own, measured only where it could matter
    media: MediaMeasurements | None = None

    @property
    def quality(self) -> Score:
        return self.media.whole if self.media else self.on_text

    @property
    def on_text(self) -> Score:
        return self.host or self.simulation
