"""`pteline generate`."""

from pathlib import Path
from typing import Any

from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings, read_chat_template
from pteline.cli.isolated import run_isolated
from pteline.cli.terminal import Terminal
from pteline.process.progress import report_text
from pteline.runtime.generation import Output, Sampling, check_prompt, generate
from pteline.store.bundle import MODEL_FILE
from pteline.store.releases import find_bundle


def generate_text(terminal: Terminal, path: Path, prompts: list[str], sampling: Sampling, raw: bool) -> int:
    bundle = find_bundle(path)

    def stream(message: dict[str, Any]) -> None:
        terminal.say(message.get("text", ""), end="")

    # Bytes that are not UTF-8 reach Python as lone surrogates, which no tokenizer takes.
    prompts = [prompt.encode(errors="replace").decode() for prompt in prompts]
    arguments = {
        "folder": bundle.folder,
        "settings": bundle.manifest.tokens,
        "prompts": prompts,
        "sampling": sampling,
        "raw": raw,
    }
    outputs = run_isolated("generate", f"{__name__}:answer_prompts", arguments, stream)
    terminal.document({"outputs": outputs})
    for output in map(Output.model_validate, outputs):
        if output.stop_reason == "context_full":
            terminal.note(
                f"The answer was cut off: the context of {output.prompt_tokens + len(output.tokens)} tokens is full. "
                "Shorten the prompt, or export with a larger max_seq_len.",
                "yellow",
            )
    return 0


def answer_prompts(
    folder: Path, settings: TokenSettings, prompts: list[str], sampling: Sampling, raw: bool
) -> list[Output]:
    """Runs in the child."""
    from pteline.runtime.session import open_session

    tokenizer = Tokenizer(folder, settings, read_chat_template(folder))
    session = open_session(folder / MODEL_FILE)
    encoded = [tokenizer.encode_prompt(prompt, raw) for prompt in prompts]
    for tokens in encoded:
        check_prompt(tokens, session.context)
    outputs = []
    for tokens in encoded:
        outputs.append(generate(session, tokenizer, tokens, sampling, report_text))
        report_text("\n")
    return outputs
