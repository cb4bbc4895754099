"""`pteline generate`."""

from pathlib import Path

from pteline.api.answering import Generated, OwnFile, Prompting
from pteline.api.loading import LoadedModel, open_file
from pteline.backends import BACKENDS
from pteline.cli.terminal import Terminal
from pteline.data.chats import read_conversation
from pteline.data.rows import Chat
from pteline.runtime.generation import Output, Sampling


def earlier_turns(terminal: Terminal, system: str | None, tools: Path | None, messages: Path | None) -> Chat:
    return read_conversation(system, tools, messages, lambda what: terminal.note(f"pteline skips {what}.", "yellow"))


def opened(
    terminal: Terminal,
    workspace: Path,
    path: Path,
    source: str | None,
    model_mode: str | None = None,
    kv_updater: str | None = None,
) -> LoadedModel:
    """`source` is the checkpoint that a bare file was exported from."""
    file = open_file(path, source, workspace, model_mode, kv_updater)
    if isinstance(file, OwnFile) and BACKENDS[file.backend].simulation and not terminal.as_json:
        twin = " a twin without shared weights" if file.model.parent != file.folder else ""
        terminal.note(
            f"Running{twin} on an emulator, at seconds a token. Its speed says nothing about a device.", "dim"
        )
    return LoadedModel(file)


def streamed(terminal: Terminal, model: LoadedModel, prompting: Prompting, sampling: Sampling) -> Generated:
    return model._answer(prompting, sampling, lambda text: terminal.say(text, end=""), terminal.say)


def answer(terminal: Terminal, model: LoadedModel, prompting: Prompting, sampling: Sampling) -> Generated:
    with model:
        generated = streamed(terminal, model, prompting, sampling)
    for note in generated.notes:
        terminal.note(note, "yellow")
    used = 0
    for output in generated.outputs:
        _comment(terminal, generated, output, used + output.prompt_tokens)
        used += (output.prompt_tokens + len(output.tokens) - 1) * prompting.turns
    return generated


def _comment(terminal: Terminal, generated: Generated, output: Output, asked: int) -> None:
    """`asked` counts the conversation's tokens up to this answer."""
    if not terminal.as_json:
        media = f" ({output.media_tokens} of media, encoded in {output.encode_seconds:.2f} s)"
        terminal.note(
            f"{output.prompt_tokens} prompt tokens{media * bool(output.media_tokens)}, {len(output.tokens)} generated; "
            f"load {generated.load_seconds:.2f} s, first token {output.prefill_seconds:.2f} s; "
            f"prefill {output.prefill_tokens_per_second:.2f} tokens/s, "
            f"decode {output.decode_tokens_per_second:.2f} tokens/s"
            + f"; lookahead guessed {output.accepted_tokens}"
            * bool(output.accepted_tokens),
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
