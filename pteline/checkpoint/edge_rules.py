"""What happens at the edges of a stretch of text between added tokens, as rules of a normalizer.

ExecuTorch has no Metaspace step, and ignores that an added token may swallow the whitespace beside it. It does run the
normalizer on each stretch, though without telling it which tokens stand there. So the rules know a stretch by the words
that the chat template starts and ends it with.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# Unicode keeps these four for a program's own use.
CONTENT = "\ufdd1"  # stands for what people write, in a sample conversation
_START = "\ufdd0"
_SPACED = "\ufdd2"  # becomes the space that Metaspace puts first
_KEEP = "\ufdd3"  # guards the whitespace before it
# ExecuTorch's \s has only ASCII.
_BLANK = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_LEADING_SPACE = {"Regex": "\\A▁"}

Step = dict[str, Any]


class _Stretch(NamedTuple):
    text: str
    is_first: bool
    loses_start: bool  # to the `rstrip` of the token before it
    loses_end: bool  # to the `lstrip` of the token after it


def replace(pattern: dict[str, str], content: str) -> Step:
    return {"type": "Replace", "pattern": pattern, "content": content}


def edge_rules(
    normalizers: list[Step], splitters: list[Step], added: list[Step], chats: Sequence[str]
) -> tuple[list[Step], list[Step]]:
    """Return the normalizers and pre-tokenizers that stand for these ones. Most files keep their own."""
    stretches = [stretch for chat in chats for stretch in _stretches(chat, added)]
    metaspace = splitters[0] if splitters and splitters[0]["type"] == "Metaspace" else None
    if not (metaspace or any(stretch.loses_start or stretch.loses_end for stretch in stretches)):
        return normalizers, splitters
    scheme = metaspace["prepend_scheme"] if metaspace else "never"
    rules = [{"type": "Prepend", "prepend": _START}, *_end_rules(stretches), *_start_rules(stretches, scheme)]
    if not metaspace:
        return [*rules, *normalizers], splitters
    space, others = metaspace["replacement"], [step for step in normalizers if step.get("pattern") != _LEADING_SPACE]
    rules += [replace({"Regex": f"{_SPACED}\\z"}, ""), *others, replace({"String": " "}, space)]
    # Metaspace adds no space before one. To add it all the same, converters first double a leading space.
    if others == normalizers:
        rules.append(replace({"String": _SPACED + space}, space))
    split = {"type": "Split", "pattern": {"Regex": f"{space}[^{space}]*"}, "behavior": "Isolated", "invert": False}
    return [*rules, replace({"String": _SPACED}, space)], [split] * metaspace["split"] + splitters[1:]


def _stretches(chat: str, added: list[Step]) -> Iterator[_Stretch]:
    tokens = {token["content"]: token for token in added if token["content"] and token["content"] in chat}
    pieces = (
        re.split(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})", chat) if tokens else [chat]
    )
    around = [{}, *(tokens[text] for text in pieces[1::2]), {}]
    for text, before, after in zip(pieces[::2], around, around[1:], strict=False):
        if text:
            yield _Stretch(text, not before, before.get("rstrip", False), after.get("lstrip", False))


def _end_rules(stretches: list[_Stretch]) -> list[Step]:
    if not any(stretch.loses_end for stretch in stretches):
        return []
    known, otherwise = dict[str, str](), dict[str, str]()
    for stretch in stretches:
        tail = (_START + stretch.text).rpartition(CONTENT)[2]
        blanks, word = tail[len(tail.rstrip()) :], (tail.split() or [""])[-1]
        if word and blanks:
            known.setdefault(re.escape(word + blanks), word if stretch.loses_end else word + blanks + _KEEP)
        elif not word and stretch.loses_end:
            otherwise[f"{_BLANK}*{re.escape(blanks)}" if blanks else f"{_BLANK}+"] = ""
    rules = [replace({"Regex": f"{pattern}\\z"}, text) for pattern, text in (known | otherwise).items()]
    return [*rules, replace({"String": _KEEP}, "")]


def _start_rules(stretches: list[_Stretch], scheme: str) -> list[Step]:
    """Each stretch meets one rule, which takes its mark away."""

    def lead(is_first: bool) -> str:
        return _SPACED if scheme == "always" or (scheme == "first" and is_first) else ""

    if scheme != "first" and not any(stretch.loses_start for stretch in stretches):
        stretches = []
    known, otherwise = dict[str, str](), dict[str, str]()
    for stretch in stretches:
        head, content, _ = stretch.text.partition(CONTENT)
        blanks, word = head[: len(head) - len(head.lstrip())], "".join(re.findall(r"\S+\s?", head)[:1])
        start = lead(stretch.is_first) + ("" if stretch.loses_start else blanks)
        if word or not content:
            known.setdefault(re.escape(blanks + word) + ("" if word else "\\z"), start + word)
        else:
            otherwise.setdefault(re.escape(blanks) + f"{_BLANK}*" * stretch.loses_start, start)
    otherwise.setdefault("", lead(is_first=True))  # text without the template
    ordered = [*known.items(), *sorted(otherwise.items(), reverse=True, key=lambda rule: len(rule[0]))]
    return [replace({"Regex": _START + pattern}, text) for pattern, text in ordered]
