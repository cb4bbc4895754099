"""`pteline generate`."""

import time
from pathlib import Path
from typing import Any

from pteline.backends import BACKENDS
from pteline.checkpoint.chat import read_chat_template
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.cli.isolated import run_isolated
from pteline.cli.terminal import Terminal
from pteline.documents import read_text
from pteline.errors import InputError
from pteline.process.progress import report_text
from pteline.records import Record
from pteline.runtime.generation import Output, Sampling, check_prompt, generate
from pteline.store.bundle import MODEL_FILE, Bundle
from pteline.store.releases import find_bundle
from pteline.store.workspace import find_stand_in


class Prompting(Record):
    prompts: list[str]
    raw: bool
    model_mode: str | None
    kv_updater: str | None


class Generated(Record):
    outputs: list[Output]
    load_seconds: float
    longest_stock_prompt: int


def answer(terminal: Terminal, workspace: Path, path: Path, prompting: Prompting, sampling: Sampling) -> Generated:
    bundle = find_bundle(path)
    options = bundle.manifest.options
    backend = BACKENDS[options["backend"]]
    _check_flags(prompting, options)
    backend.tool_versions()  # refuses a machine that lacks the tools
    model = _runnable_model(bundle, workspace)
    if backend.simulate_function and not terminal.as_json:
        twin = " a twin without shared weights" if model.parent != bundle.folder else ""
        terminal.note(
            f"Running{twin} on an emulator, at seconds a token. Its speed says nothing about a device.", "dim"
        )

    def stream(message: dict[str, Any]) -> None:
        terminal.say(message.get("text", ""), end="")

    filled = {
        # Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes.
        "prompts": [prompt.encode(errors="replace").decode() for prompt in prompting.prompts],
        "kv_updater": prompting.kv_updater or options.get("kv_updater"),
    }
    arguments = {
        "folder": bundle.folder,
        "model": model,
        "backend": backend.name,
        "settings": bundle.manifest.tokens,
        "prompting": prompting.model_copy(update=filled),
        "sampling": sampling,
    }
    generated = Generated.model_validate(run_isolated("generate", f"{__name__}:answer_prompts", arguments, stream))
    for output in generated.outputs:
        _comment(terminal, generated, output)
    return generated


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


def _comment(terminal: Terminal, generated: Generated, output: Output) -> None:
    if not terminal.as_json:
        terminal.note(
            f"{output.prompt_tokens} prompt tokens, {len(output.tokens)} generated; "
            f"load {generated.load_seconds:.2f} s, first token {output.prefill_seconds:.2f} s; "
            f"prefill {output.prefill_tokens_per_second:.2f} tokens/s, "
            f"decode {output.decode_tokens_per_second:.2f} tokens/s",
            "dim",
        )
    if output.prompt_tokens > generated.longest_stock_prompt:
        terminal.note(
            f"The stock runner refuses this prompt: it takes {generated.longest_stock_prompt} tokens at most, the "
            "context less the AR length. Shorten it, or export with a larger max_seq_len.",
            "yellow",
        )
    if output.stop_reason == "context_full":
        terminal.note(
            f"The answer was cut off: the context of {output.prompt_tokens + len(output.tokens)} tokens is full. "
            "Shorten the prompt, or export with a larger max_seq_len.",
            "yellow",
        )


def answer_prompts(
    folder: Path, model: Path, backend: str, settings: TokenSettings, prompting: Prompting, sampling: Sampling
) -> Generated:
    """Runs in the child."""
    from pteline.runtime.kernels import load_kernels
    from pteline.runtime.session import open_session

    tokenizer = Tokenizer(read_text(folder / TOKENIZER_FILE), settings, read_chat_template([folder]))
    load_kernels()
    BACKENDS[backend].load_tools()
    started = time.perf_counter()
    session = open_session(model, prompting.kv_updater, use_prefill=prompting.model_mode != "kv")
    load_seconds = time.perf_counter() - started
    encoded = [tokenizer.encode_prompt(prompt, prompting.raw) for prompt in prompting.prompts]
    for tokens in encoded:
        check_prompt(tokens, session.context)
    outputs = []
    for tokens in encoded:
        outputs.append(generate(session, tokenizer, tokens, sampling, report_text))
        report_text("\n")
    return Generated(outputs=outputs, load_seconds=load_seconds, longest_stock_prompt=session.longest_stock_prompt)
