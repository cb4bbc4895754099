"""What the ladder asks of a built file. A backend's bench says how this machine simulates and runs it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from pteline.evaluation.answers import FloatAnswer
from pteline.evaluation.checks import tensors_match
from pteline.evaluation.exams import MediaExam, TextExam
from pteline.evaluation.greedy import Answering, in_batches
from pteline.evaluation.logits import GraphLogits, Logits, RecordedLogits
from pteline.evaluation.measurements import Answer, Check, Excess, FileRun, Score
from pteline.evaluation.metrics import Window, difference, sqnr_db
from pteline.evaluation.parity import Parity
from pteline.ir.streaming import encoded
from pteline.ir.torch_operators import TorchOperators
from pteline.quant.simulation import QuantizedModel, RoundingOperators
from pteline.runtime.program import ProgramSummary, summarize
from pteline.store.bundle import MODEL_FILE


@dataclass(frozen=True)
class Files:
    """The folders that the earlier stages filled."""

    quantized: Path
    model: Path
    twin: Path | None = None  # runs in place of a model that the host cannot load
    encoder: Path | None = None  # quantized

    @property
    def path(self) -> Path:
        return self.model / MODEL_FILE


@dataclass
class Findings:
    simulated_text: list[Window]
    ran: RecordedLogits  # the file's, in the whole context, and in the first window if it scored the text
    score: Score | None  # None where the host only emulates the file, too slowly to score the whole text
    parity_kl: float
    checks: list[Check]
    runs: list[FileRun]
    answers: list[Answer]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class MediaFindings:
    rows: Tensor  # the quantized encoder's, for every sample
    score: Score
    checks: list[Check]
    answers: list[Answer]
    excess: Excess | None = None


class Bench(ABC):
    def __init__(self, exam: TextExam, files: Files) -> None:
        self.exam, self.files, self.checkpoint = exam, files, exam.checkpoint
        self.program: ProgramSummary = summarize(files.path)
        self.encodings = QuantizedModel(files.quantized).encodings
        self.simulated, self.unrounded = self.simulation(), self.simulation(rounds=False)

    @abstractmethod
    def examine(self) -> Findings: ...

    @abstractmethod
    def examine_media(self, exam: MediaExam) -> MediaFindings: ...

    def simulation(self, rounds: bool = True, rows: Tensor | None = None) -> Logits:
        """`rounds` is about activations. `rows` are what negative tokens stand for."""
        model = QuantizedModel(self.files.quantized, rows=rows)
        return GraphLogits(RoundingOperators(model) if rounds else TorchOperators(model))

    def simulated_rows(self, inputs: Tensor, rounds: bool = True) -> Tensor:
        """Return the quantized encoder's rows for normalised tiles or chunks."""
        assert self.files.encoder is not None
        model = QuantizedModel(self.files.encoder)
        return encoded(RoundingOperators(model) if rounds else TorchOperators(model), inputs)

    def sample_answers(self, answering: Answering, floats: list[FloatAnswer], room: int | None = None) -> list[Answer]:
        """`room` is what a conversation can have of the context."""
        tokenizer, prompts = self.checkpoint.tokenizer(), [each.question.tokens for each in floats]
        counts = [
            min(self.exam.float_answers.most_tokens, (room or self.exam.context) - len(prompt)) for prompt in prompts
        ]
        found = zip(floats, in_batches(answering, self.checkpoint.spec, prompts, counts), counts, strict=True)
        return [Answer.to(each.question, tokenizer, ours, each.tokens[:most], most) for each, ours, most in found]

    def parity_check(self, parity: Parity, name: str, where: str, windows: Sequence[Window], actual: Tensor) -> Check:
        last, simulated = max(window.scored[-1] for window in windows), self.simulated(*windows)
        return parity.check(
            name, f"the simulation in {where}", simulated, actual, last, lambda: self.unrounded(*windows)
        )

    def media_checks(
        self, whose: str, inputs: Tensor, rows: Tensor, windows: Sequence[Window], actual: Tensor
    ) -> tuple[list[Check], float]:
        """Check the file's `rows`, which begin with those for `inputs`, and its logits after them. Add a near tie."""
        simulated, unrounded = self.simulated_rows(inputs), self.simulated_rows(inputs, rounds=False)
        what, sqnr = f"{whose} embeddings against the simulation's", sqnr_db(simulated, rows[: len(simulated)])
        ours, exact = (self.simulation(rounds, rows)(*windows) for rounds in (True, False))
        parity, last = Parity(self.encodings, difference(exact, ours).kl), max(w.scored[-1] for w in windows)
        checks = [
            tensors_match("encoder_parity", what, sqnr, sqnr_db(simulated, unrounded)),
            parity.check("media_parity", "the simulation of the same embeddings", ours, actual, last, lambda: exact),
        ]
        return checks, parity.near_tie(difference(ours, actual).kl)
