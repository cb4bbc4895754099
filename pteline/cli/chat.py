"""`pteline chat`."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module

from pteline.api.answering import Prompting
from pteline.api.loading import LoadedModel
from pteline.cli.generate import streamed
from pteline.cli.terminal import Terminal
from pteline.data.chats import well_formed
from pteline.data.rows import Chat
from pteline.errors import InputError
from pteline.runtime.generation import Output, Sampling

_HELP = "/tool TEXT gives a tool's result, /reset starts afresh, and /exit or Ctrl-D ends."
_CUT = {
    "max_new_tokens": "The answer was cut off. Raise --max-new-tokens.",
    "context_full": "The answer was cut off: the context is full. Type /reset to start afresh.",
}


def converse(terminal: Terminal, model: LoadedModel, start: Chat, sampling: Sampling) -> int:
    """Each line of standard input is a turn. The exit code is 2 if one that was piped in went unanswered."""
    messages, outputs, notes, was_refused = list(start.messages), list[Output](), set[str](), False

    def reply(*said: dict[str, str]) -> None:
        prompting = Prompting(prompts=[], earlier=Chat(messages=[*messages, *said], tools=start.tools), continues=True)
        generated = streamed(terminal, model, prompting, sampling)
        outputs.append(output := generated.outputs[0])
        messages.extend([*said, {"role": "assistant", "content": output.text}])
        for note in [*(each for each in generated.notes if each not in notes), _CUT.get(output.stop_reason)]:
            if note:
                terminal.note(note, "yellow")
        notes.update(generated.notes)

    with model, contextlib.suppress(KeyboardInterrupt):
        if messages and messages[-1]["role"] not in ("system", "assistant"):
            reply()
        for line in _lines(terminal):
            command, _, rest = line.partition(" ")
            if line in ("/exit", "/quit"):
                break
            if line == "/reset":
                messages[:] = [turn for turn in start.messages[:1] if turn["role"] == "system"]
                continue
            try:
                reply({"role": "tool", "content": rest} if command == "/tool" else {"role": "user", "content": line})
            except InputError as error:
                terminal.note(f"error: {error} That turn was left out; /reset starts afresh.", "red")
                was_refused = not sys.stdin.isatty()
    terminal.document({"messages": messages, "outputs": [output.model_dump(mode="json") for output in outputs]})
    return InputError.exit_code * was_refused


def _lines(terminal: Terminal) -> Iterator[str]:
    if is_typed := sys.stdin.isatty() and not terminal.as_json:
        with contextlib.suppress(ImportError):
            import_module("readline")  # which gives input() editing and history
        terminal.note(_HELP, "dim")
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    with contextlib.suppress(EOFError):
        while True:
            if line := well_formed(input("> " * is_typed)).removeprefix("\ufeff").strip():
                yield line
