"""The bench for a file that the host runs at full speed, and so is scored on the whole validation text."""

from functools import partial
from itertools import accumulate, cycle, takewhile

import torch
from torch import Tensor

from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.evaluation.bench import Bench, Files, Findings, MediaFindings
from pteline.evaluation.checks import MAX_LOGIT_ERROR, at_most, no_problems
from pteline.evaluation.exams import MediaExam, TextExam
from pteline.evaluation.greedy import session_answers
from pteline.evaluation.logits import RecordedLogits, compare
from pteline.evaluation.measurements import Answer, Check, FileRun
from pteline.evaluation.metrics import Window, difference, session_logits
from pteline.evaluation.paged_checks import alone_and_batched
from pteline.evaluation.parity import Parity
from pteline.evaluation.stock_check import runner_check, text_runner_check
from pteline.model.graphs import graph_of, parameter_count
from pteline.process.progress import report_progress
from pteline.quant.media_tensors import FIRST_SOUND, media_tensor
from pteline.runtime.generation import Sampling, generate
from pteline.runtime.media_contracts import FEATURES_METHOD, TEXT_DECODER
from pteline.runtime.paged import PagedModel
from pteline.runtime.session import Session, load_program, open_session
from pteline.runtime.stock import multimodal_runner_answer
from pteline.runtime.stock_tokenizer import StockTokenizer
from pteline.store.bundle import MULTIMODAL_RUNNER, TEXT_RUNNER

_PARITY_WINDOWS, _PARITY_SAMPLES = 4, 12  # their logits are held at once
_LARGE, _WINDOWS_IF_LARGE = 500_000_000, 2  # past this many parameters, only parity's windows are simulated
_OPENING, _ENDING = 160, 144  # tokens that are fed in short calls
_SHOWN_ANSWERS = 3


def probe_positions(context: int) -> tuple[list[int], list[int]]:
    """Return where to read logits in two conversations, since a call gives only those of its last token.

    The first is all prefill, in calls of several lengths. The second takes whole chunks to near the end of the
    context, and from there alternates a prefill of two tokens with one decoded token.
    """
    opening = takewhile(lambda end: end <= min(_OPENING, context), accumulate(cycle((2, 5, 3, 2, 4))))
    decoded = range(context - 1, context - 1 - min(_ENDING, context // 2), -3)[::-1]
    return [end - 1 for end in opening], [position for last in decoded for position in (last - 1, last)]


class HostBench(Bench):
    def __init__(self, exam: TextExam, files: Files, prefill_ar_len: int) -> None:
        super().__init__(exam, files)
        self.chunk, self.session = prefill_ar_len, open_session(files.path)
        # Where the runtime has roundings of its own, this runs the file without them, for the parity checks.
        self.exact: Session = self.session

    def examine(self) -> Findings:
        exam, text, ran = self.exam, self.exam.fitting_text, RecordedLogits()
        simulated = text[: _WINDOWS_IF_LARGE if parameter_count(self.checkpoint.spec) > _LARGE else None]
        held, (opening, ending) = simulated[:_PARITY_WINDOWS], map(exam.whole.window, probe_positions(exam.context))
        self.simulated.prepare([*simulated, ending], lambda done, total: report_progress(done, 3 * total))
        fresh = self._first_logits() if graph_of(self.checkpoint.spec).has_state else None
        for window in (*held, ending):
            ran.record(window, session_logits(self.session, window))

        def on_text(window: Window) -> Tensor:
            report_progress(2 * len(text) + text.index(window), 3 * len(text))
            return ran(window) if window in held else session_logits(self.session, window)

        def exactly(window: Window) -> Tensor:
            return ran(window) if self.exact is self.session else session_logits(self.exact, window)

        score, decoded, at_end = (
            compare(exam.expected, on_text, text),
            torch.cat(list(map(exactly, held))),
            exactly(ending),
        )
        rounding_kl = compare(self.unrounded, self.simulated, held[:1]).kl if self.encodings.activations else 0.0
        parity = Parity(self.encodings, rounding_kl, exam.whole.float_parity.float32_error)
        check, parity_kl = partial(self.parity_check, parity), difference(self.simulated(*held), decoded).kl
        prefilled, last = (exam.whole.window(ending.scored[start::2]) for start in (0, 1))
        checks = [
            check("simulation_parity", "decode", held, decoded),
            check("prefill_parity", "prefill", [opening], session_logits(self.exact, opening)),
            check("chunked_prefill", "prefill at the end of the context", [prefilled], at_end[::2]),
            check("decode_parity", "decode at the end of the context", [last], at_end[1::2]),
            self._delegation(),
        ]
        if fresh is not None:
            error = float((self._first_logits() - fresh).abs().max())
            what = "the largest difference of a later conversation's first logits from a fresh runner's"
            checks.append(at_most("state_reset", what, error, MAX_LOGIT_ERROR, "logits", "lower"))
        self.simulated.forget()  # a stock runner is about to load the file again
        self.unrounded.forget()
        ran_on = ["ExecuTorch's runtime on the host"]
        if isinstance(self.session, PagedModel):
            checks.append(self._batch_parity(parity, self.session))
        elif TEXT_DECODER in self.program.methods:
            ran_on.append(f"the stock {MULTIMODAL_RUNNER} on the host")
        else:
            ran_on.append(f"the stock {TEXT_RUNNER} on the host")
            prompt, tokenizer = (
                exam.whole.tokens[: min(self.chunk + 3, exam.context // 2)],
                exam.reference / TOKENIZER_FILE,
            )
            tie = parity.near_tie(parity_kl, is_exact=self.exact is self.session)
            checks.append(text_runner_check(self.checkpoint, self.files.path, tokenizer, self.session, prompt, tie))
        answering = partial(session_answers, self.session, self.checkpoint.tokenizer())
        answers = self.sample_answers(answering, exam.float_answers.fitting(exam.context - 1))
        return Findings(simulated, ran, score, parity_kl, checks, [FileRun.of(self.files.path, ran_on)], answers)

    def examine_media(self, exam: MediaExam) -> MediaFindings:
        """The file itself encodes every sample and answers it."""
        assert self.session.encoder is not None
        rows, held, ran = (
            self.session.encoder.encode(exam.inputs, exam.preprocessing),
            exam.windows[:_PARITY_SAMPLES],
            RecordedLogits(),
        )
        for window in held:
            ran.record(window, session_logits(self.session, window))
        score = compare(exam.expected, lambda w: ran(w) if w in held else session_logits(self.session, w), exam.windows)
        checks, tie = self.media_checks("the file's", exam.normalized(exam.inputs[:1]), rows, held, ran(*held))
        prompt, tokenizer = exam.stored.windows[0].prompt, self.exam.reference / TOKENIZER_FILE
        answer = partial(multimodal_runner_answer, self.files.path, tokenizer, prompt, exam.first_inputs(1))
        checks += self._features(exam)
        checks.append(runner_check(self.checkpoint, StockTokenizer(tokenizer), self.session, prompt, answer, tie))
        shown = exam.stored.windows[:_SHOWN_ANSWERS]
        answers = [self._answer(each.label, each.prompt, each.float_answer, exam.stored.most_tokens) for each in shown]
        return MediaFindings(rows, score, checks, answers)

    def _first_logits(self) -> Tensor:
        """A state that was left over shows most in the first tokens, where parity looks least."""
        self.session.reset()
        return self.session.feed(self.exam.whole.tokens[:2])

    def _batch_parity(self, parity: Parity, model: PagedModel) -> Check:
        windows, alone, batched = alone_and_batched(model, [window.tokens for window in self.exam.text])
        what = "each conversation alone, in a batch with shared blocks"
        return parity.check(
            "batch_parity", what, alone, batched, windows[0].scored[-1], lambda: self.unrounded(*windows)
        )

    def _delegation(self) -> Check:
        outside = sorted({name for method in self.program.methods.values() for name in method.undelegated_products})
        problems = [f"{name} runs outside the delegate" for name in outside]
        return no_problems("delegation", problems, "every linear is delegated")

    def _features(self, exam: MediaExam) -> list[Check]:
        """Check those of a sound that fits one call; a longer one's floor would differ from that of its start."""
        if not exam.preprocessing.sound:
            return []
        program, samples = load_program(self.files.path), media_tensor(exam.folder, FIRST_SOUND)
        if len(samples) > program.metadata(FEATURES_METHOD).input_tensor_meta(0).sizes()[0]:
            return []
        (features,) = program.load_method(FEATURES_METHOD).execute([samples])
        what, error = (
            "the largest difference of the file's mel features",
            (features - exam.inputs[: len(features)]).abs(),
        )
        return [at_most("features", what, float(error.max()), MAX_LOGIT_ERROR, "features", "lower")]

    def _answer(self, label: str, prompt: list[int], theirs: list[int], most_tokens: int) -> Answer:
        tokenizer, room = self.checkpoint.tokenizer(), self.exam.context - len(prompt)
        output = generate(self.session, tokenizer, prompt, Sampling(max_new_tokens=most_tokens))
        return Answer(prompt=label, text=output.text, float_text=tokenizer.decode(theirs[:room]))
