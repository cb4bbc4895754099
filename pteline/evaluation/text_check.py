"""The check of the whole text path against transformers: rendering, ids, and the text that a runner streams.

It needs no weights. A difference in what prompts are ordinarily made of is refused, and any other is a warning.
"""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pteline.checkpoint.chat import TEMPLATE_DATE, RunawayTemplateError, filling, with_placeholders
from pteline.checkpoint.frontend import Frontend, FrontendSource, Probe, read_frontend, their_tokenizer
from pteline.checkpoint.portable_tokenizer import MATCHING_FLAGS, SECTIONS, steps_of
from pteline.checkpoint.sample_chats import SampleChat, sample_chats
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.errors import InputError
from pteline.evaluation.checks import no_problems
from pteline.evaluation.measurements import Check
from pteline.runtime.stock_tokenizer import StockTokenizer

_TEXTS = (
    "Once upon a time, there was a fox. It didn't know that we'd counted 1234567 hens (3.5% of them!).",
    "def area(r):\n    if r  >= 0:\n\t\treturn 3.14 * r**2\n\n\nprint(area(  10))",
    "Größe, déjà vu, señor. Привет, мир! 你好世界。 こんにちは 한국어 🙂",
)
_ODD_TEXTS = (" A space first", "  two, and three last   ", "\nA line end on each side\n")
_SURROUNDINGS = ("{0}", "a{0}b", "a {0} b", "a\n{0}\nb", "{0}{0}")
_ORDINARY_ROLES = {"system", "user", "assistant"}
_MOST_NAMED = 8


class _Sides(NamedTuple):
    theirs: Any  # transformers, on the checkpoint's files
    ours: Tokenizer  # the host, on the file that ships
    stock: StockTokenizer  # ExecuTorch, on the same

    def differences(self, probes: Iterable[Probe]) -> Iterator[tuple[Probe, str]]:
        for probe in probes:
            hosts = (self.ours.text_prefix if probe.starts_a_text else []) + self.ours.encode(probe.text)
            for who, ids in (("ExecuTorch", self.stock.encode(probe.text, probe.starts_a_text)), ("pteline", hosts)):
                if ids != probe.ids:
                    at = max(0, _shared_length(ids, probe.ids) - 1)
                    actual, expected = (self.theirs.convert_ids_to_tokens(e[at : at + 4]) for e in (ids, probe.ids))
                    yield probe, f"in {probe.text[:30]!r}, {who} gives {actual} where transformers gives {expected}"
                    break


def checked_frontend(source: FrontendSource) -> Frontend:
    """Return the frontend with the check's warnings and probes. This is a job for a child process."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it, for seconds
    frontend = read_frontend(source, theirs := their_tokenizer(source))
    with tempfile.TemporaryDirectory() as folder:
        sides = _Sides(theirs, ours := frontend.tokenizer(), _loaded(ours, Path(folder), source.tokenizer))
    plain, chats = _plain_probes(theirs, _TEXTS), _chat_probes(source, sides, _TEXTS)
    # Where there is a template, the rules for the edges of a stretch serve that and not plain text.
    needed = [probe for chat, probe in chats if set(chat.roles) <= _ORDINARY_ROLES] or plain
    if problems := [text + _lacks(theirs) for _, text in sides.differences(needed)] or _streamed_wrong(sides, _TEXTS):
        raise InputError(
            f"{source.tokenizer} would not work in ExecuTorch's runners as it does in transformers: {problems[0]}. "
            "Change that in the tokenizer or its chat template, or use another model."
        )
    rarer = {
        "A rarer conversation": [probe for _, probe in (*chats, *_chat_probes(source, sides, _ODD_TEXTS))],
        "Text without the chat template": [*plain, *_plain_probes(theirs, _ODD_TEXTS)],
    }
    warnings = [
        f"{kind} can get other ids than in transformers: {found[1]}{_lacks(theirs)}."
        for kind, probes in rarer.items()
        if (found := next(sides.differences(probes), None))
    ]
    warnings = [*frontend.warnings, *warnings, *_added_token_warnings(sides), *_left_out(theirs)]
    agreed = needed + [probe for probe in plain if probe not in needed and not any(sides.differences([probe]))]
    return frontend.model_copy(update={"warnings": warnings, "probes": agreed})


def tokenizer_check(probes: list[Probe], folder: Path) -> Check:
    """Hold the file that will ship, in `folder`, to the ids that transformers gave."""
    try:
        stock = StockTokenizer(folder / TOKENIZER_FILE)
    except RuntimeError as error:
        return no_problems("tokenizer", [f"ExecuTorch cannot use {TOKENIZER_FILE} ({error})"], "", "tokenizer")
    problems = [
        f"in {probe.text[:30]!r}…, ExecuTorch's tokenizer gives other ids than transformers"
        for probe in probes
        if stock.encode(probe.text, probe.starts_a_text) != probe.ids
    ]
    passed = f"ExecuTorch's tokenizer gives the ids of transformers for {len(probes)} texts"
    return no_problems("tokenizer", problems[:1], passed, "tokenizer")


def _loaded(ours: Tokenizer, folder: Path, origin: Path) -> StockTokenizer:
    """If ExecuTorch refuses the file, each step is tried alone, to name the one at fault."""

    def load(text: str) -> StockTokenizer | None:
        (folder / TOKENIZER_FILE).write_text(text, encoding="utf-8")
        try:
            return StockTokenizer(folder / TOKENIZER_FILE)
        except RuntimeError:
            return None

    if stock := load(ours.json_text):
        return stock
    content = json.loads(ours.json_text)
    bare = content | dict.fromkeys(SECTIONS) | {"model": content["model"] | {"vocab": {"a": 0}, "merges": []}}
    lacking = [
        f"the {section} {step['type']}"
        for section in SECTIONS
        for step in steps_of(content, section)
        if not load(json.dumps(bare | {section: step, "added_tokens": []}))
    ]
    raise InputError(
        f"{origin}: ExecuTorch's tokenizer cannot load {' and '.join(lacking) or 'this file'}, and pteline knows no "
        "other spelling. Take it out if the model does as well without it, or use another model."
    )


def _lacks(theirs: Any) -> str:
    """Return a remark on what this tokenizer uses, of the things that ExecuTorch's cannot follow everywhere."""
    backend, tokens = theirs.backend_tokenizer, theirs.added_tokens_decoder.values()
    normalize = backend.normalizer.normalize_str if backend.normalizer else str
    found = ["Metaspace"] * ("Metaspace(" in str(backend.pre_tokenizer))
    for flag in MATCHING_FLAGS:
        marked = [token.content for token in tokens if getattr(token, flag)]
        if marked := [text for text in marked if flag != "normalized" or normalize(text) != text]:
            found.append(f"{flag} on {_some(marked)}")
    return f" (ExecuTorch lacks {'; '.join(found)})" if found else ""


def _left_out(theirs: Any) -> Iterator[str]:
    if "NFC(" in str(theirs.backend_tokenizer.normalizer):
        yield (
            "ExecuTorch's NFC step damages accented text, so the bundle's tokenizer has none. If an app's text can "
            "have an accent apart from its letter, compose it to NFC first."
        )
    if suffix := _suffix(theirs):
        yield (
            f"transformers puts {_some(theirs.convert_ids_to_tokens(suffix))} after every text, as training wants. A "
            "model would not continue such a prompt, so the bundle's tokenizer leaves it out."
        )


def _suffix(theirs: Any) -> list[int]:
    encoding = theirs.backend_tokenizer.encode("a")
    return encoding.ids[len(encoding.ids) - encoding.sequence_ids[::-1].index(0) :]


def _plain_probes(theirs: Any, texts: Sequence[str]) -> list[Probe]:
    end = -len(_suffix(theirs)) or None
    return [Probe(text=text, starts_a_text=True, ids=theirs.encode(text)[:end]) for text in texts]


def _chat_probes(source: FrontendSource, sides: _Sides, texts: Sequence[str]) -> list[tuple[SampleChat, Probe]]:
    """Return the sample conversations that transformers can render. Ours must be the same, letter for letter."""
    theirs, ours, _ = sides
    probes, placeholder = list[tuple[SampleChat, Probe]](), ours.settings.placeholder
    for chat in sample_chats(texts, placeholder) if ours.chat_template else []:
        messages = with_placeholders(chat.messages, ours.chat_template or "", placeholder)
        options = source.template_options | ({"tools": chat.tools} if chat.tools else {})
        try:
            with filling(TEMPLATE_DATE):
                text = theirs.apply_chat_template(
                    messages, add_generation_prompt=chat.ask_reply, tokenize=False, **options
                )
        except RunawayTemplateError:
            raise
        except Exception as error:  # a template can raise anything, and many do on a role that they lack
            if probes:
                continue
            raise InputError(
                f"transformers cannot fill the chat template with one question ({error}). Fix the template, or "
                "model.template_options."
            ) from None
        rendered = ours.render_chat(chat.messages, ask_reply=chat.ask_reply, now=TEMPLATE_DATE, tools=chat.tools)
        if rendered != text:
            at = _shared_length(rendered, text)
            raise InputError(
                f"The chat template that would ship writes {rendered[at:][:40]!r} where transformers writes "
                f"{text[at:][:40]!r}, for the roles {', '.join(chat.roles)}. Save the tokenizer again with one "
                "template, by save_pretrained()."
            )
        probes.append((chat, Probe(text=text, starts_a_text=False, ids=theirs.encode(text, add_special_tokens=False))))
    return probes


def _added_token_warnings(sides: _Sides) -> Iterator[str]:
    """Each added token is tried in each surrounding. One that stands for spaces is typed as those."""
    theirs, size = sides.theirs, sides.ours.size
    added = {number: token for number, token in theirs.added_tokens_decoder.items() if number < size}
    typed = [token.content if token.special else theirs.decode([number]) or " " for number, token in added.items()]
    tokens = {form.format(token): token for token in typed for form in _SURROUNDINGS}
    encoded = theirs(list(tokens), add_special_tokens=False)["input_ids"] if tokens else []
    probes = (Probe(text=text, starts_a_text=False, ids=ids) for text, ids in zip(tokens, encoded, strict=True))
    if misread := {tokens[probe.text]: text for probe, text in sides.differences(probes)}:
        yield (
            f"Outside the chat template, text beside {_some(list(misread))} can get other ids than in transformers: "
            f"{next(iter(misread.values()))}{_lacks(theirs)}."
        )
    yield from (f"For an added token, {problem}." for problem in _streamed_wrong(sides, typed)[:1])


def _streamed_wrong(sides: _Sides, texts: Sequence[str]) -> list[str]:
    """Each text is an answer that follows a word, since transformers drops the space at the start of a text."""
    theirs, _, stock = sides
    problems, word = [], theirs.encode("a", add_special_tokens=False)
    for text in texts:
        ids = theirs.encode(text, add_special_tokens=False)
        before, whole = (theirs.backend_tokenizer.decode(each, False) for each in (word, word + ids))
        try:
            written = b"".join(map(stock.piece, ids)).decode(errors="replace")
        except (RuntimeError, ValueError) as error:
            written = f"an error ({error})"
        if written != (expected := whole[len(before) :]):
            problems.append(f"a runner streams {written[:40]!r} where transformers writes {expected[:40]!r}")
    return problems


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
