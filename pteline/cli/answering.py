"""The part of `pteline generate` that runs in a child: from prompts and files to answers."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from pteline.backends import BACKENDS
from pteline.checkpoint.medium import NOUNS, Medium
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.errors import InputError
from pteline.media.attachments import Attachment, attach, encoder_inputs
from pteline.media.prompts import Prompt, Prompter, check_fits
from pteline.model.encoders.preprocessing import PREPROCESSING_FILE, Preprocessing
from pteline.model.reader import read_bare_frontend
from pteline.process.progress import report_text
from pteline.records import Record
from pteline.runtime.batching import Batcher, PoolUse
from pteline.runtime.generation import Output, Sampling, generate
from pteline.runtime.media_contracts import check_multimodal
from pteline.runtime.program import summarize

if TYPE_CHECKING:
    from torch import Tensor

    from pteline.runtime.paged import PagedModel
    from pteline.runtime.session import Session


class Prompting(Record):
    prompts: list[str]
    raw: bool
    model_mode: str | None
    kv_updater: str | None
    files: dict[Medium, list[Path]] = {}
    turns: bool = False  # whether the prompts are those of one conversation
    split_images: bool = False


class OwnFile(Record):
    model: Path  # the bundle's, or its twin
    folder: Path
    backend: str
    context: int
    kv_updater: str | None
    tokens: TokenSettings


class Generated(Record):
    outputs: list[Output]
    load_seconds: float
    longest_stock_prompt: int
    notes: list[str] = []
    pool: PoolUse | None = None  # where several conversations shared a paged cache


def answer_from_bundle(file: OwnFile, prompting: Prompting, sampling: Sampling) -> Generated:
    tokenizer = Tokenizer.of_bundle(file.folder, file.tokens)
    preprocessing = Preprocessing.read(file.folder / PREPROCESSING_FILE) if file.tokens.placeholder else None
    prompting = prompting.model_copy(update={"kv_updater": prompting.kv_updater or file.kv_updater})
    return _answer(file.model, [file.backend], file.context, tokenizer, preprocessing, prompting, sampling)


def answer_from_bare_file(model: Path, folder: Path, prompting: Prompting, sampling: Sampling) -> Generated:
    """`folder` has the checkpoint's small files."""
    check_multimodal(program := summarize(model), model)
    context = program.metadata.get("get_max_context_len") or program.metadata.get("get_max_seq_len")
    if not isinstance(context, int):
        raise InputError(f"{model} does not say how long its context is. Export it with get_max_seq_len.")
    delegates = {name for method in program.methods.values() for name in method.delegate_calls}
    backends = [name for name, backend in BACKENDS.items() if backend.delegate_id in delegates]
    return _answer(model, backends, context, *read_bare_frontend(folder), prompting, sampling)


def _answer(
    model: Path,
    backends: list[str],
    context: int,
    tokenizer: Tokenizer,
    preprocessing: Preprocessing | None,
    prompting: Prompting,
    sampling: Sampling,
) -> Generated:
    medium, attachments = preprocessing.medium if preprocessing else None, _attachments(prompting, preprocessing)
    prompter = Prompter(tokenizer, preprocessing, prompting.raw, datetime.now())
    grouped = [prompting.prompts] if prompting.turns else [[prompt] for prompt in prompting.prompts]
    conversations = [prompter.turns(texts, attachments) for texts in grouped]
    for prompts in conversations:
        check_fits(prompts, context, medium)
    inputs = {each.path: encoder_inputs(each, preprocessing) for each in attachments if preprocessing}

    from pteline.runtime.kernels import load_kernels
    from pteline.runtime.paged import PagedModel
    from pteline.runtime.session import open_session

    load_kernels()
    for backend in backends:
        BACKENDS[backend].load_tools()
    started = time.perf_counter()
    session = open_session(model, prompting.kv_updater, prompting.model_mode != "kv", medium)
    load_seconds = time.perf_counter() - started
    if attachments and medium and session.encoder is None:
        raise InputError(f"{model} has no encoder for {NOUNS[medium]}s. Leave --{medium} out, or export it with one.")
    if isinstance(session, PagedModel) and len(conversations) > 1:
        return _answer_together(
            session, tokenizer, [first.tokens for first, *_ in conversations], sampling, load_seconds
        )
    answers = (_converse(session, tokenizer, preprocessing, prompts, inputs, sampling) for prompts in conversations)
    return Generated(
        outputs=[output for outputs in answers for output in outputs],
        load_seconds=load_seconds,
        longest_stock_prompt=session.longest_stock_prompt,
        notes=[each.note for each in attachments if each.note],
    )


def _answer_together(
    model: "PagedModel", tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling, load_seconds: float
) -> Generated:
    batcher = Batcher(model)
    outputs, use = batcher.answer(tokenizer, prompts, sampling), batcher.use
    report_text("".join(f"{output.text}\n" for output in outputs))
    full = (
        f"The cache's pool of {use.blocks} blocks of {use.block_size} tokens was full, so {use.waited} of the "
        f"{len(prompts)} conversations had to wait. The answers are whole. Export with a larger kv_pool_tokens to run "
        "more at once."
    )
    return Generated(
        outputs=outputs,
        load_seconds=load_seconds,
        longest_stock_prompt=model.longest_stock_prompt,
        notes=[full] if use.waited else [],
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


def _converse(
    session: "Session",
    tokenizer: Tokenizer,
    preprocessing: Preprocessing | None,
    prompts: Sequence[Prompt],
    inputs: dict[Path, "Tensor"],
    sampling: Sampling,
) -> Iterator[Output]:
    session.reset()
    unfed: list[int] = []
    for own in prompts:
        prompt = replace(own, tokens=unfed + own.tokens)
        check_fits([prompt], session.context, preprocessing.medium if preprocessing else None, session.position)
        started, pieces = time.perf_counter(), [piece for each in prompt.attachments for piece in inputs[each.path]]
        if pieces and session.encoder and preprocessing:
            session.encoder.encode(pieces, preprocessing)
        seconds = time.perf_counter() - started if pieces else 0.0
        output = generate(session, tokenizer, prompt.tokens, sampling, report_text, continues=True)
        report_text("\n")
        # In place of a stop token, the next turn brings the template's own end of the answer.
        unfed = [] if output.stop_reason == "stop_token" else output.tokens[-1:]
        yield output.model_copy(update={"encode_seconds": seconds})
