"""`pteline.load`: a bundle that stays loaded in a child process, so that a native crash is an error like any other."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from pteline.addresses import PathLike
from pteline.api.answering import QUESTION_FILE, Asking, BareFile, Generated, OwnFile, Prompting, keep_answering
from pteline.backends import BACKENDS, check_runnable
from pteline.checkpoint.source import absolute_source, fetch
from pteline.data.chats import conversation_of
from pteline.documents import describe_problems
from pteline.errors import InputError, PtelineError
from pteline.process.child import Call, start_child
from pteline.runtime.generation import Output, Sampling
from pteline.runtime.program import check_is_program
from pteline.store.bundle import DEFAULT_NEW_TOKENS, MODEL_FILE, Bundle, is_bare_file
from pteline.store.releases import find_bundle
from pteline.store.workspace import find_stand_in, root_or_default

__all__ = ["LoadedModel", "Output", "load"]


class LoadedModel:
    """Answers one call at a time. `close()`, or leaving a `with` block, frees its memory."""

    def __init__(self, file: OwnFile | BareFile) -> None:
        self._file, self._lock, self._stack = file, threading.Lock(), contextlib.ExitStack()
        self._child: tuple[Path, int, Iterator[dict[str, Any]]] | None = None
        weakref.finalize(self, self._stack.close)

    def generate(
        self,
        prompt: str | None = None,
        *,
        system: str | None = None,
        tools: Sequence[dict[str, Any]] | None = None,
        messages: Sequence[dict[str, Any]] = (),
        images: Sequence[PathLike] = (),
        audio: Sequence[PathLike] = (),
        raw: bool = False,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> Output:
        """Answer `messages`, followed by any `prompt` as the user's turn. `on_text` gets the answer as it grows."""
        earlier = conversation_of(system, tools, messages)
        try:
            files = {"image": list(map(os.path.abspath, images)), "audio": list(map(os.path.abspath, audio))}
            prompting = Prompting(prompts=[] if prompt is None else [prompt], earlier=earlier, raw=raw, files=files)
            sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
        except ValidationError as error:
            raise InputError(" ".join(describe_problems(error, Sampling))) from None
        generated = self._answer(prompting, sampling, on_text or (lambda text: None))
        for note in generated.notes:
            warnings.warn(note, stacklevel=2)
        return generated.outputs[0]

    def close(self) -> None:
        self._child = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        prompting: Prompting,
        sampling: Sampling,
        on_text: Callable[[str], None],
        on_end: Callable[[], None] = lambda: None,
    ) -> Generated:
        with self._lock:
            try:
                folder, bell, messages = self._child = self._child or self._start()
                (folder / QUESTION_FILE).write_text(
                    Asking(prompting=prompting, sampling=sampling).model_dump_json(), "utf-8"
                )
                os.write(bell, b"\n")
                while not {"generated", "refused"} & (message := next(messages)).keys():
                    on_text(message["text"]) if "text" in message else on_end()
            except BaseException:  # the rest of this answer must not reach the next call
                self.close()
                raise
        if "refused" in message:
            raise InputError(message["refused"])
        return Generated.model_validate(message["generated"])

    def _start(self) -> tuple[Path, int, Iterator[dict[str, Any]]]:
        """A question is a file, and a byte in a pipe says that it is there. The log is kept only after a failure."""
        folder = Path(tempfile.mkdtemp(prefix="pteline-"))
        (questions := folder / "questions").mkdir()
        os.mkfifo(pipe := questions / "bell")
        bell, failures = os.open(pipe, os.O_RDWR), list[Exception]()
        self._stack.callback(lambda: None if failures else shutil.rmtree(folder, ignore_errors=True))
        self._stack.callback(os.close, bell)
        call = Call(
            "generate", keep_answering, {"file": self._file, "bell": pipe}, folder / "log", math.inf, [questions]
        )

        def noting(messages: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
            try:
                yield from messages
            except PtelineError as error:
                failures.extend([error] * (not isinstance(error, InputError)))
                raise

        return questions, bell, noting(self._stack.enter_context(start_child(call)))


def load(bundle: PathLike, *, model: str | None = None, workspace: PathLike | None = None) -> LoadedModel:
    """Open a bundle, or a target's folder in a release store. For a bare .pte, `model` names its checkpoint."""
    return LoadedModel(open_file(Path(bundle), model, root_or_default(workspace)))


def open_file(
    path: Path, source: str | None, workspace: Path, model_mode: str | None = None, kv_updater: str | None = None
) -> OwnFile | BareFile:
    if is_bare_file(path):
        check_is_program(path)
        folder = _folder_of(path, source).absolute()
        return BareFile(model=path.absolute(), folder=folder, model_mode=model_mode, kv_updater=kv_updater)
    if source:
        raise InputError("--model is for a bare .pte, and a bundle has its own tokenizer. Leave it out.")
    bundle = find_bundle(path)
    options = bundle.manifest.options
    _check_flags({"model_mode": model_mode, "kv_updater": kv_updater}, options)
    check_runnable(bundle.manifest)
    return OwnFile(
        model=_runnable_model(bundle, workspace),
        folder=bundle.folder,
        backend=BACKENDS[options["backend"]].name,
        context=options["max_seq_len"],
        model_mode=model_mode,
        kv_updater=kv_updater or options.get("kv_updater"),
        tokens=bundle.manifest.tokens,
    )


def _folder_of(path: Path, source: str | None) -> Path:
    if source is None:
        return path.parent
    given = fetch(absolute_source(source, Path.cwd()), key="--model", wants_weights=lambda folder: False)
    return given if given.is_dir() else given.parent


def _check_flags(given: dict[str, str | None], options: dict[str, Any]) -> None:
    for key, value in given.items():
        if value and key not in options:
            flag = f"--{key.replace('_', '-')}"
            raise InputError(f"{flag} is for files with static graphs, and this one keeps its own cache. Leave it out.")
    if given["model_mode"] == "hybrid" and options["model_mode"] == "kv":
        raise InputError("This bundle has no prefill graph. Leave --model-mode out, or export with model_mode: hybrid.")
    if given["model_mode"] == "lookahead" != options["model_mode"]:
        raise InputError("This bundle decodes one token a call. Leave --model-mode out, or export with lookahead.")


def _runnable_model(bundle: Bundle, workspace: Path) -> Path:
    if "twin" not in bundle.manifest.stand_ins:
        return bundle.folder / MODEL_FILE
    if twin := find_stand_in(bundle, "twin", workspace):
        return twin / MODEL_FILE
    raise InputError(
        "The emulator cannot load this file's shared weights, and the twin that was validated in its place is not in "
        f"{workspace}. Pass the --workspace that built it, or export with weight_sharing: false."
    )
