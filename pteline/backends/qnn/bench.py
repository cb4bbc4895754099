"""The bench for Qualcomm: quality from the simulation, which a spot check on the emulator ties to the compiled file."""

from functools import partial
from math import ceil, isnan
from pathlib import Path

from torch import Tensor

from pteline.backends.qnn.audit import audit_encodings
from pteline.backends.qnn.ops import Cache
from pteline.backends.qnn.options import DELEGATE_ID
from pteline.backends.qnn.sdk import load_sdk
from pteline.backends.qnn.simulation import NpuLogits, no_rounding, simulated_rows
from pteline.backends.qnn.spot_check import Emulated, SuppliedCache, emulate, on_one_core, plan_calls
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic
from pteline.backends.qnn.twin import twin_checks
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.evaluation.bench import Bench, Files, Findings, MediaFindings
from pteline.evaluation.checks import no_problems, tensors_match
from pteline.evaluation.exams import MediaExam, TextExam
from pteline.evaluation.greedy import simulated_answers
from pteline.evaluation.logits import RecordedLogits, compare
from pteline.evaluation.measurements import TWIN, Answer, Check, FileRun
from pteline.evaluation.metrics import Window, difference, excess_of, sqnr_db
from pteline.evaluation.parity import KL_CEILING, Parity
from pteline.model.graphs import parameter_count
from pteline.process.progress import report_progress
from pteline.quant.encodings import Encodings
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.contracts import lookahead_in
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.hybrid import HybridSession
from pteline.runtime.kernels import load_kernels
from pteline.runtime.kv_updaters import SmartMask
from pteline.runtime.media_contracts import STATIC_EMBEDDINGS, runner_objections
from pteline.runtime.program import ProgramSummary
from pteline.runtime.session import load_program, open_session, static_model
from pteline.store.bundle import MODEL_FILE, STATIC_MULTIMODAL_RUNNER, STATIC_RUNNER

_EMULATOR = "Qualcomm's emulator on the host"
_EMULATOR_NOTE = (
    "Qualcomm's emulator is too slow to score the whole text, so quality and all answers but the story come from the "
    "simulation, and the emulator is checked against that. The stock runner did not run; the file was checked against "
    "its contract."
)
_TWIN_NOTE = (
    "The emulator cannot load shared weights, so it ran a twin: the same graphs, compiled again without sharing. "
    "model.pte itself was checked for its program, its encodings, and for holding the twin's weights."
)
_OPENING = 128  # the positions at which rounding is measured
_CACHE_MARGIN_DB = 3.0  # a few entries of the worst layer scatter more than a whole tensor does
_GUESSING_ANSWERS = 3  # lookahead is measured on an answer this many times as long as the others
_ANSWERED = 8  # of an answer's tokens about a picture, at least; the last prefill call is filled up with more


class EmulatorBench(Bench):
    def __init__(self, exam: TextExam, files: Files, kv_updater: str) -> None:
        load_kernels()  # before Qualcomm's libraries; see load_sdk
        super().__init__(exam, files)
        self._runnable, self._kv_updater = (files.twin or files.model) / MODEL_FILE, kv_updater
        self._lookahead = lookahead_in(self.program.metadata.get)

    def simulation(self, rounds: bool = True, rows: Tensor | None = None) -> NpuLogits:
        return NpuLogits(QuantizedModel(self.files.quantized, rows=rows), None if rounds else no_rounding)

    def simulated_rows(self, inputs: Tensor, rounds: bool = True) -> Tensor:
        assert self.files.encoder is not None
        return simulated_rows(QuantizedModel(self.files.encoder), inputs, None if rounds else no_rounding)

    def examine(self) -> Findings:
        exam, twin, fed = self.exam, self.files.twin and self._runnable, self.exam.whole.tokens[:-1]
        checks, story = _file_checks(self.files.path, self.program, twin), exam.float_answers.answers[STORY_PROMPT]
        supplied, rounding_kl, rounding_db = self._simulate()
        load_sdk()
        with on_one_core():
            graphs, parameters = static_model(load_program(self._runnable)), parameter_count(self.checkpoint.spec)
            chunk, first = graphs.prefill and graphs.prefill_length, min(len(story.question.tokens), len(fed) // 4)
            calls = plan_calls(len(fed), chunk, parameters, first, graphs.decode_length, graphs.has_history)
            seen = emulate(graphs, calls, fed, supplied)
        del graphs
        windows = {
            kind: exam.whole.window(each.logits.positions(exam.whole.window([0]))) for kind, each in seen.items()
        }
        checks += self._parity_checks(seen, windows, Parity(self.encodings, rounding_kl))
        checks += [_cache_check(kind, seen[kind], rounding_db, window.scored[-1]) for kind, window in windows.items()]
        # Where both methods ran, decode counts: it gives all but one of an answer's tokens.
        ran = RecordedLogits()
        for is_prefill in sorted(seen, reverse=True):
            ran.record(windows[is_prefill], seen[is_prefill].logits(windows[is_prefill]))
        spots = exam.whole.window(ran.positions(windows[False]))
        runs = [FileRun.of(self.files.path, [] if twin else [_EMULATOR])]
        room = len(fed) + 1 - (self._lookahead.length if self._lookahead else 1)
        answering = partial(simulated_answers, self.simulation(), self.checkpoint.tokenizer())
        answers = self.sample_answers(answering, [a for a in exam.float_answers.fitting(room - 1) if a != story], room)
        return Findings(
            simulated_text=exam.text,
            ran=ran,
            score=None,
            parity_kl=compare(self.simulated, ran, [spots]).kl,
            checks=checks,
            runs=runs + ([FileRun.of(twin, [_EMULATOR], TWIN)] if twin else []),
            answers=answers + self._greedy_start(STORY_PROMPT, ran, spots, story.question.tokens, story.tokens),
            notes=[
                _EMULATOR_NOTE,
                *[_TWIN_NOTE] * bool(twin),
                *self._lookahead_notes(room),
                *FileTraffic.read(self.files.model / TRAFFIC_FILE).notes(),
            ],
        )

    def examine_media(self, exam: MediaExam) -> MediaFindings:
        """The simulation scores every sample, and the emulator runs the first."""
        first, sample, window = exam.first_inputs(1), exam.stored.windows[0], exam.windows[0]
        simulated = self.simulation(rows=(rows := self.simulated_rows(exam.normalized(exam.inputs))))
        simulated.prepare(exam.windows)
        with on_one_core():
            session, ran = open_session(self._runnable, self._kv_updater), RecordedLogits()
            assert isinstance(session, HybridSession) and session.encoder
            embeddings, chunk = session.encoder.encode(first, exam.preprocessing), session.model.prefill_length
            fed = Window(window.tokens[: ceil((window.first + _ANSWERED) / chunk) * chunk + 1], 0)
            ran.record(fed, session.feed_all(list(fed.fed)))
        checks, _ = self.media_checks("the emulator's", exam.normalized(first), embeddings, [fed], ran(fed))
        answered = Window.at(window.tokens, fed.scored[window.first :])
        emulated = difference(exam.expected(answered), ran(fed)[window.first :], fed.scored[-1])
        excess = excess_of(emulated, compare(exam.expected, simulated, [answered]))
        answers = self._greedy_start(sample.label, ran, fed, sample.prompt, sample.float_answer)
        return MediaFindings(rows, compare(exam.expected, simulated, exam.windows), checks, answers, excess)

    def _lookahead_notes(self, room: int) -> list[str]:
        """One long answer says more than several short ones, since the guesses come from the answer so far."""
        if not self._lookahead or not (fitting := self.exam.float_answers.fitting(room - 2)):
            return []
        question, count = fitting[-1].question, _GUESSING_ANSWERS * self.exam.float_answers.most_tokens
        context = min(room, len(question.tokens) + count) + self._lookahead.length - 1
        graphs = self.simulation().as_static(len(question.tokens), context, self._lookahead)
        sampling = Sampling(max_new_tokens=count)
        output = generate(HybridSession(graphs, SmartMask), self.checkpoint.tokenizer(), question.tokens, sampling)
        calls = (decoded := len(output.tokens) - 1) - output.accepted_tokens
        return [
            f"Lookahead, with {self._lookahead}, took {decoded / max(calls, 1):.2f} tokens a call in the simulation: "
            f'{decoded} in {calls} calls, answering "{question.label}". A call has {self._lookahead.length} rows, so '
            "only a device can tell whether that is faster than model_mode: hybrid."
        ]

    def _simulate(self) -> tuple[SuppliedCache, float, float]:
        """Return the whole context's cache, how far rounding moves the logits in KL, and the worst cache's SQNR."""
        whole, supplied, sqnr = self.exam.whole, SuppliedCache(self.encodings), list[float]()
        opening = Window(whole.tokens[: _OPENING + 1], 0)

        def supply(text: list[int], scope: str, cache: Cache[Tensor]) -> None:
            if text == whole.tokens[:-1]:
                supplied.keep(scope, cache)

        def compare_cache(text: list[int], scope: str, cache: Cache[Tensor]) -> None:
            (exact := SuppliedCache(Encodings())).keep(scope, cache)
            sqnr.extend(
                sqnr_db(*(each.read(name, opening.scored) for each in (exact, supplied))) for name in exact.names
            )

        self.simulated = NpuLogits(model := QuantizedModel(self.files.quantized), None, supply)
        self.simulated.prepare([*self.exam.text, whole.window([0])], report_progress)
        unrounded = NpuLogits(model, no_rounding, compare_cache)(opening)
        return supplied, difference(unrounded, self.simulated(whole.window(opening.scored))).kl, min(sqnr)

    def _parity_checks(self, seen: dict[bool, Emulated], windows: dict[bool, Window], parity: Parity) -> list[Check]:
        def check(name: str, where: str, is_prefill: bool, positions: list[int]) -> Check:
            window = self.exam.whole.window(positions)
            return self.parity_check(parity, name, where, [window], seen[is_prefill].logits(window))

        checks = [check("simulation_parity", "decode", False, decoded := windows[False].scored)]
        if True not in seen:
            return checks
        prefilled = windows[True].scored
        early, both = (
            [at for at in prefilled if at <= decoded[-1] // 2],
            self.exam.whole.window({*prefilled} & {*decoded}),
        )
        # Each is held to the simulation already, and they share few positions.
        apart, logits = Parity(parity.encodings, KL_CEILING), (seen[True].logits(both), seen[False].logits(both))
        return [
            *checks,
            check("prefill_parity", "prefill", True, early),
            check("chunked_prefill", "prefill at the end of the context", True, prefilled[len(early) :]),
            apart.check(
                "hybrid_parity", "prefill's logits in decode", *logits, both.scored[-1], partial(self.unrounded, both)
            ),
        ]

    def _greedy_start(
        self, label: str, ran: RecordedLogits, fed: Window, prompt: list[int], float_answer: list[int]
    ) -> list[Answer]:
        """Return the file's greedy answer, which is known for as long as the text that it was fed is that answer."""
        tokens, tokenizer, most = list(prompt), self.checkpoint.tokenizer(), len(prompt + float_answer)
        while tokens == fed.tokens[: len(tokens)] and len(tokens) - 1 in fed.scored and len(tokens) <= most:
            tokens.append(int(ran(Window.at(fed.tokens, [len(tokens) - 1]))[0, : tokenizer.size].argmax()))
        answer = tokens[len(prompt) :]
        text, theirs = tokenizer.decode(answer), tokenizer.decode(float_answer[: len(answer)])
        return [Answer(prompt=label, text=text, float_text=theirs)] if answer else []


def _file_checks(model: Path, program: ProgramSummary, twin: Path | None) -> list[Check]:
    audit = audit_encodings(model)
    methods = {name: method for name, method in program.methods.items() if name not in STATIC_EMBEDDINGS.values()}
    runner = STATIC_RUNNER if methods == program.methods else STATIC_MULTIMODAL_RUNNER
    lookup = "" if runner == STATIC_RUNNER else " but the lookup of tokens"
    on_cpu = [f"{name} runs {kernel} on the CPU" for name, method in methods.items() for kernel in method.kernel_calls]
    calls = ", ".join(f"{method.delegate_calls[DELEGATE_ID]} in {name}" for name, method in methods.items())
    equal = f"each of the {len(audit.tensors)} caches, edges and other shared tensors has one encoding in every graph"
    return [
        no_problems("shared_encodings", audit.mismatches, equal),
        no_problems("delegation", on_cpu, f"nothing{lookup} runs on the CPU; the delegate calls are {calls}"),
        no_problems("runner_contract", runner_objections(program)[runner], f"the signatures fit {runner}"),
        *(twin_checks(model, twin, audit) if twin else []),
    ]


def _cache_check(is_prefill: bool, seen: Emulated, rounding_db: float, last: int) -> Check:
    """The simulation supplied most of the cache, so the logits say little about what the file would put there."""
    method = "prefill" if is_prefill else "decode"
    worst = min(seen.cache_sqnr, key=lambda name: (not isnan(seen.cache_sqnr[name]), seen.cache_sqnr[name]))
    what = f"the keys and values that {method} returns, at worst in {worst},"
    return tensors_match(f"{method}_cache", what, seen.cache_sqnr[worst], rounding_db - _CACHE_MARGIN_DB, last)
