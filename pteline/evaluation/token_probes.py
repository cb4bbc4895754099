"""Texts with the ids that transformers gives them, for ExecuTorch's tokenizer to be held to."""

from pathlib import Path

from pteline.checkpoint.chat import TEMPLATE_DATE
from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE, in_transformers
from pteline.evaluation.checks import no_problems
from pteline.evaluation.measurements import Check
from pteline.records import Record, Stored
from pteline.runtime.stock import stock_token_ids

_PROBES_FILE = "token_probes.json"
_TEXTS = (
    "Once upon a time, there was a fox. It didn't know that we'd counted 1234567 hens (3.5% of them!).",
    "def area(r):\n    if r  >= 0:\n\t\treturn 3.14 * r**2\n\n\nprint(area(  10))   ",
    "Größe, déjà vu, señor. Привет, мир! 你好世界。 こんにちは 🙂",
)


class Probe(Record):
    text: str
    starts_a_text: bool  # so it gets a BOS token, if the tokenizer adds one; a template writes its own
    ids: list[int]


class Probes(Stored):
    probes: list[Probe]


def write_probes(out: Path, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """With the tokenizer that will ship, which the stock runners load from a file."""
    theirs = in_transformers(checkpoint.paths[checkpoint.tokenizer_file])
    # If the template must get no space where plain text gets one, plain text has to bring its own.
    brings_space = tokenizer.chat_template and tokenizer.encode("a") != theirs.encode("a", add_special_tokens=False)
    texts = {f" {text}" if brings_space else text: True for text in _TEXTS}
    if tokenizer.chat_template:
        turns = [
            {"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), _TEXTS, strict=True)
        ]
        texts[tokenizer.render_chat(turns, ask_reply=True, now=TEMPLATE_DATE)] = False
    probes = [
        Probe(text=text, starts_a_text=starts, ids=theirs(text, add_special_tokens=starts)["input_ids"])
        for text, starts in texts.items()
    ]
    Probes(probes=probes).write(out / _PROBES_FILE)
    (out / TOKENIZER_FILE).write_text(tokenizer.json_text, encoding="utf-8")


def read_probes(reference: Path) -> list[Probe]:
    return Probes.read(reference / _PROBES_FILE).probes


def tokenizer_check(reference: Path) -> Check:
    probes, problems = read_probes(reference), []
    try:
        actual = stock_token_ids(reference / TOKENIZER_FILE, [(probe.text, probe.starts_a_text) for probe in probes])
    except RuntimeError as error:
        actual, problems = [], [f"ExecuTorch cannot use {TOKENIZER_FILE} ({error})"]
    for probe, ids in zip(probes, actual, strict=False):
        if ids != probe.ids:
            same = next((n for n, pair in enumerate(zip(ids, probe.ids, strict=False)) if pair[0] != pair[1]), -1)
            problems.append(
                f"in {probe.text[:30]!r}…, ExecuTorch's tokenizer gives {ids[same:][:4]} where transformers gives "
                f"{probe.ids[same:][:4]}"
            )
    passed = f"ExecuTorch's tokenizer gives the ids of transformers for {len(probes)} texts"
    return no_problems("tokenizer", problems[:1], passed, "tokenizer")
