"""The part of a loaded model that runs in a child: from prompts and files to answers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from pteline.backends import BACKENDS
from pteline.checkpoint.medium import NOUNS, Medium
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.data.chats import well_formed
from pteline.data.rendering import unwritten
from pteline.data.rows import Chat
from pteline.errors import InputError
from pteline.media.attachments import Attachment, attach, encoder_inputs
from pteline.media.prompts import Prompt, Prompter, check_fits
from pteline.model.encoders.preprocessing import PREPROCESSING_FILE, Preprocessing
from pteline.model.reader import read_bare_frontend
from pteline.process.progress import report, report_text
from pteline.records import Record
from pteline.runtime.batching import Batcher, PoolUse
from pteline.runtime.generation import Output, Sampling, generate
from pteline.runtime.media_contracts import check_multimodal
from pteline.runtime.program import summarize

if TYPE_CHECKING:
    from torch import Tensor

    from pteline.runtime.paged import PagedModel
    from pteline.runtime.session import Session


QUESTION_FILE = "question.json"


class Prompting(Record):
    prompts: list[Annotated[str, BeforeValidator(lambda text: well_formed(text) if isinstance(text, str) else text)]]
    earlier: Chat = Chat(messages=[])  # what each conversation starts with
    raw: bool = False
    files: dict[Medium, list[Path]] = {}
    turns: bool = False  # whether the prompts are those of one conversation
    split_images: bool = False
    continues: bool = False  # whether what the last call left in the cache may be kept


class Asking(Record):
    prompting: Prompting
    sampling: Sampling


class BareFile(Record):
    model: Path
    folder: Path  # with the checkpoint's small files
    model_mode: str | None = None
    kv_updater: str | None = None


class OwnFile(BareFile):
    """`model` is the bundle's, or its twin."""

    backend: str
    context: int
    tokens: TokenSettings


class Generated(Record):
    outputs: list[Output]
    load_seconds: float
    longest_stock_prompt: int
    notes: list[str] = []
    pool: PoolUse | None = None  # where several conversations shared a paged cache


def keep_answering(file: OwnFile | BareFile, bell: Path) -> None:
    """Answer the question beside `bell` each time that a line arrives there."""
    answerer = Answerer(file)
    with bell.open() as rings:
        for _ in rings:
            asking = Asking.model_validate_json(bell.with_name(QUESTION_FILE).read_bytes())
            try:
                report({"generated": answerer.answer(asking.prompting, asking.sampling)})
            except InputError as error:
                report({"refused": str(error)})


class Answerer:
    def __init__(self, file: OwnFile | BareFile) -> None:
        self._file, self._cached = file, list[int]()
        if isinstance(file, OwnFile):
            self._tokenizer, self._backends = Tokenizer.of_bundle(file.folder, file.tokens), [file.backend]
            self._preprocessing = (
                Preprocessing.read(file.folder / PREPROCESSING_FILE) if file.tokens.placeholder else None
            )
            self._context = file.context
            return
        check_multimodal(program := summarize(file.model), file.model)
        context = program.metadata.get("get_max_context_len") or program.metadata.get("get_max_seq_len")
        if not isinstance(context, int):
            raise InputError(f"{file.model} does not say how long its context is. Export it with get_max_seq_len.")
        delegates = {name for method in program.methods.values() for name in method.delegate_calls}
        self._backends = [name for name, backend in BACKENDS.items() if backend.delegate_id in delegates]
        self._context, (self._tokenizer, self._preprocessing) = context, read_bare_frontend(file.folder)

    @property
    def _medium(self) -> Medium | None:
        return self._preprocessing.medium if self._preprocessing else None

    def answer(self, prompting: Prompting, sampling: Sampling) -> Generated:
        preprocessing, medium, earlier = self._preprocessing, self._medium, prompting.earlier
        notes, attachments = _check_conversation(prompting, self._tokenizer), _attachments(prompting, preprocessing)
        prompter = Prompter(self._tokenizer, preprocessing, prompting.raw, datetime.now(), earlier.tools)
        grouped = [[prompt] for prompt in prompting.prompts if not prompting.turns] or [prompting.prompts]
        conversations = [prompter.turns(earlier.messages, texts, attachments) for texts in grouped]
        for prompts in conversations:
            check_fits(prompts, self._context, medium)
        inputs = {each.path: encoder_inputs(each, preprocessing) for each in attachments if preprocessing}

        from pteline.runtime.paged import PagedModel

        session, load_seconds = self._loaded
        cached, self._cached = self._cached if prompting.continues else [], []
        if attachments and medium and session.encoder is None:
            advice = f"Leave --{medium} out, or export it with one."
            raise InputError(f"{self._file.model} has no encoder for {NOUNS[medium]}s. {advice}")
        if isinstance(session, PagedModel) and len(conversations) > 1:
            openings = [first.tokens for first, *_ in conversations]
            return _answer_together(session, self._tokenizer, openings, sampling, load_seconds, notes)
        return Generated(
            outputs=[each for prompts in conversations for each in self._converse(prompts, inputs, sampling, cached)],
            load_seconds=load_seconds,
            longest_stock_prompt=session.longest_stock_prompt,
            notes=notes + [each.note for each in attachments if each.note],
        )

    @cached_property
    def _loaded(self) -> tuple["Session", float]:
        """Only once a prompt has passed its checks, since the imports take seconds."""
        from pteline.runtime.kernels import load_kernels
        from pteline.runtime.session import open_session

        load_kernels()
        for backend in self._backends:
            BACKENDS[backend].load_tools()
        file, started = self._file, time.perf_counter()
        session = open_session(file.model, file.kv_updater, file.model_mode, self._medium)
        return session, time.perf_counter() - started

    def _converse(
        self, prompts: Sequence[Prompt], inputs: dict[Path, "Tensor"], sampling: Sampling, cached: list[int]
    ) -> Iterator[Output]:
        (session, _), opening, unfed = self._loaded, prompts[0].tokens, list[int]()
        if not cached or opening[: len(cached)] != cached or len(opening) == len(cached):
            session.reset()
            cached = []
        for own in (replace(prompts[0], tokens=opening[len(cached) :]), *prompts[1:]):
            prompt = replace(own, tokens=unfed + own.tokens)
            check_fits([prompt], session.context, self._medium, session.position)
            started, pieces = time.perf_counter(), [piece for each in prompt.attachments for piece in inputs[each.path]]
            if pieces and session.encoder and self._preprocessing:
                session.encoder.encode(pieces, self._preprocessing)
            seconds = time.perf_counter() - started if pieces else 0.0
            output = generate(session, self._tokenizer, prompt.tokens, sampling, report_text, continues=True)
            report({"ended": True})
            # In place of a stop token, the next turn brings the template's own end of the answer.
            unfed = [] if output.stop_reason == "stop_token" else output.tokens[-1:]
            self._cached = cached = cached + prompt.tokens + output.tokens[:-1]
            yield output.model_copy(update={"encode_seconds": seconds})


def _check_conversation(prompting: Prompting, tokenizer: Tokenizer) -> list[str]:
    """Return a note for each part of it that the model will not see."""
    earlier = prompting.earlier
    if not prompting.prompts and (not earlier.messages or earlier.messages[-1]["role"] in ("system", "assistant")):
        raise InputError("There is nothing to answer. Give --prompt TEXT, or messages that end with the user's turn.")
    needs_template = earlier.tools or len(earlier.messages) + bool(prompting.prompts) > 1
    if needs_template and prompting.raw:
        raise InputError("--raw applies no chat template, so it goes with no --system, --tools or --messages.")
    if needs_template and tokenizer.chat_template is None:
        raise InputError("This model has no chat template, so it takes no system prompt, tools or earlier turns.")
    return [f"The model does not see {what}." for what in unwritten([earlier], tokenizer)]


def _answer_together(
    model: "PagedModel",
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    load_seconds: float,
    notes: list[str],
) -> Generated:
    batcher = Batcher(model)
    outputs, use = batcher.answer(tokenizer, prompts, sampling), batcher.use
    for output in outputs:
        report_text(output.text)
        report({"ended": True})
    full = (
        f"The cache's pool of {use.blocks} blocks of {use.block_size} tokens was full, so {use.waited} of the "
        f"{len(prompts)} conversations had to wait. The answers are whole. Export with a larger kv_pool_tokens to run "
        "more at once."
    )
    return Generated(
        outputs=outputs,
        load_seconds=load_seconds,
        longest_stock_prompt=model.longest_stock_prompt,
        notes=notes + [full] * bool(use.waited),
        pool=use,
    )


def _attachments(prompting: Prompting, preprocessing: Preprocessing | None) -> list[Attachment]:
    for medium, files in prompting.files.items():
        if files and (preprocessing is None or preprocessing.medium != medium):
            takes = f"text and {NOUNS[preprocessing.medium]}s" if preprocessing else "only text"
            raise InputError(f"--{medium}: this model takes {takes}. Leave it out.")
    if prompting.split_images and not prompting.files.get("image"):
        raise InputError("--split-images needs a picture. Add --image FILE.")
    paths = [path for files in prompting.files.values() for path in files]
    return [attach(path, preprocessing, prompting.split_images) for path in paths if preprocessing]
