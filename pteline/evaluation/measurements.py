"""What validation measured, before any gate is applied."""

from pteline.records import Record, Stored
from pteline.runtime.program import ProgramSummary

MEASUREMENTS_FILE = "measurements.json"


class Score(Record):
    """A model's predictions against a reference's, on the same text."""

    tokens: int
    kl: float  # mean KL(reference || model), in nats a token
    kl_standard_error: float
    perplexity: float
    reference_perplexity: float
    ppl_ratio: float
    top1: float
    max_logit_error: float
    max_logit: float


class Agreement(Record):
    """The .pte against the simulation, beside how far rounding the activations moves the simulation itself."""

    score: Score
    rounding_kl: float | None  # None if no activation is rounded


class Answer(Record):
    prompt: str
    text: str


class Measurements(Stored):
    float_graph: Score
    simulation: Score
    host: Score
    on_windows: Agreement
    after_long_prompt: Agreement
    long_prompt_tokens: int
    prefill_calls: int
    program: ProgramSummary
    stock_runner_problem: str | None
    answers: list[Answer]
