"""`pteline generate`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pteline.backends import BACKENDS, check_runnable
from pteline.checkpoint.source import absolute_source, fetch
from pteline.cli.answering import Generated, OwnFile, Prompting, answer_from_bare_file, answer_from_bundle
from pteline.cli.terminal import Terminal
from pteline.errors import InputError
from pteline.process.isolated import run_isolated
from pteline.runtime.generation import Output, Sampling
from pteline.runtime.program import check_is_program
from pteline.store.bundle import MODEL_FILE, Bundle, is_bare_file
from pteline.store.releases import find_bundle
from pteline.store.workspace import find_stand_in


def answer(
    terminal: Terminal, workspace: Path, path: Path, source: str | None, prompting: Prompting, sampling: Sampling
) -> Generated:
    """`source` is the checkpoint that a bare file was exported from."""
    # Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes.
    prompts = [prompt.encode(errors="replace").decode() for prompt in prompting.prompts]
    arguments: dict[str, Any] = {"prompting": prompting.model_copy(update={"prompts": prompts}), "sampling": sampling}
    answer: Callable[..., Generated] = answer_from_bundle
    if is_bare_file(path):
        check_is_program(path)
        answer, arguments["model"], arguments["folder"] = answer_from_bare_file, path, _folder_of(path, source)
    elif source:
        raise InputError("--model is for a bare .pte, and a bundle has its own tokenizer. Leave it out.")
    else:
        arguments["file"] = _own_file(terminal, workspace, path, prompting)

    def stream(message: dict[str, Any]) -> None:
        terminal.say(message.get("text", ""), end="")

    generated = Generated.model_validate(run_isolated("generate", answer, arguments, stream))
    for note in generated.notes:
        terminal.note(note, "yellow")
    used = 0
    for output in generated.outputs:
        _comment(terminal, generated, output, used + output.prompt_tokens)
        used += (output.prompt_tokens + len(output.tokens) - 1) * prompting.turns
    return generated


def _folder_of(path: Path, source: str | None) -> Path:
    if source is None:
        return path.parent
    given = fetch(absolute_source(source, Path.cwd()), key="--model", wants_weights=lambda folder: False)
    return given if given.is_dir() else given.parent


def _own_file(terminal: Terminal, workspace: Path, path: Path, prompting: Prompting) -> OwnFile:
    bundle = find_bundle(path)
    options = bundle.manifest.options
    backend = BACKENDS[options["backend"]]
    _check_flags(prompting, options)
    check_runnable(bundle.manifest)
    model = _runnable_model(bundle, workspace)
    if backend.simulation and not terminal.as_json:
        twin = " a twin without shared weights" if model.parent != bundle.folder else ""
        terminal.note(
            f"Running{twin} on an emulator, at seconds a token. Its speed says nothing about a device.", "dim"
        )
    return OwnFile(
        model=model,
        folder=bundle.folder,
        backend=backend.name,
        context=options["max_seq_len"],
        kv_updater=options.get("kv_updater"),
        tokens=bundle.manifest.tokens,
    )


def _check_flags(prompting: Prompting, options: dict[str, Any]) -> None:
    for key in ("model_mode", "kv_updater"):
        if getattr(prompting, key) and key not in options:
            flag = f"--{key.replace('_', '-')}"
            raise InputError(f"{flag} is for files with static graphs, and this one keeps its own cache. Leave it out.")
    if prompting.model_mode == "hybrid" and options["model_mode"] != "hybrid":
        raise InputError("This bundle has no prefill graph. Leave --model-mode out, or export with model_mode: hybrid.")


def _runnable_model(bundle: Bundle, workspace: Path) -> Path:
    if "twin" not in bundle.manifest.stand_ins:
        return bundle.folder / MODEL_FILE
    if twin := find_stand_in(bundle, "twin", workspace):
        return twin / MODEL_FILE
    raise InputError(
        "The emulator cannot load this file's shared weights, and the twin that was validated in its place is not in "
        f"{workspace}. Pass the --workspace that built it, or export with weight_sharing: false."
    )


def _comment(terminal: Terminal, generated: Generated, output: Output, asked: int) -> None:
    """`asked` counts the conversation's tokens up to this answer."""
    if not terminal.as_json:
        media = f" ({output.media_tokens} of media, encoded in {output.encode_seconds:.2f} s)"
        terminal.note(
            f"{output.prompt_tokens} prompt tokens{media * bool(output.media_tokens)}, {len(output.tokens)} generated; "
            f"load {generated.load_seconds:.2f} s, first token {output.prefill_seconds:.2f} s; "
            f"prefill {output.prefill_tokens_per_second:.2f} tokens/s, "
            f"decode {output.decode_tokens_per_second:.2f} tokens/s",
            "dim",
        )
    if asked > generated.longest_stock_prompt:
        terminal.note(
            f"The stock runner refuses this prompt: it takes {generated.longest_stock_prompt} tokens at most, the "
            "context less the AR length. Shorten it, or export with a larger max_seq_len.",
            "yellow",
        )
    if output.stop_reason == "context_full":
        terminal.note(
            f"The answer was cut off: the context of {asked + len(output.tokens)} tokens is full. "
            "Shorten the prompt, or export with a larger max_seq_len.",
            "yellow",
        )
