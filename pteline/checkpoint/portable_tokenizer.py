"""Spelling a `tokenizer.json` so that ExecuTorch's tokenizer gives its ids.

ExecuTorch has no Metaspace step, and ignores that an added token may swallow the whitespace after it. It does run the
normalizer on each stretch of text between added tokens, so both become rules for the start of a stretch.
Its NFC strips accents and drops most of each Korean syllable, so that step goes: nearly all text is composed already.
"""

import json
import re
from collections.abc import Callable
from typing import Any

CONTENT = "\ufdd1"  # stands for what people write, in a sample conversation
_START = "\ufdd0"  # Unicode keeps these two for a program's own use
_LEADING_SPACE = {"Regex": "\\A▁"}

Step = dict[str, Any]


def portable_json(text: str, sample_chat: Callable[[], str]) -> str:
    """Most files come back as they are. `sample_chat` is the chat template's own text, or empty."""
    text = _without_nfc(text)
    if not re.search(r'"Metaspace"|"rstrip":\s*true', text):
        return text
    content = json.loads(text)
    normalizers, splitters = (
        _steps(content["normalizer"], "normalizers"),
        _steps(content["pre_tokenizer"], "pretokenizers"),
    )
    stretches = _after_added_tokens(sample_chat(), content["added_tokens"])
    swallowed = {stretch[0] for token, stretch in stretches if token["rstrip"] and stretch[0].isspace()}
    blanks = f"[{''.join(sorted(swallowed))}]\\s*" if swallowed else None
    if splitters and splitters[0]["type"] == "Metaspace":
        openings = [stretch for _, stretch in stretches if stretch[0] not in swallowed]
        changed, splitters = _without_metaspace(normalizers, splitters, openings, blanks)
    else:
        changed = [_replace({"Regex": f"\\A{blanks}"}, ""), *normalizers] if blanks else normalizers
    if changed == normalizers:
        return text
    content["added_tokens"] = [token | {"rstrip": False} for token in content["added_tokens"]]
    content["normalizer"] = {"type": "Sequence", "normalizers": changed}
    content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters} if splitters else None
    if (content["decoder"] or {}).get("type") == "Metaspace":
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        steps = [_replace({"String": content["decoder"]["replacement"]}, " "), {"type": "Fuse"}, strip]
        content["decoder"] = {"type": "Sequence", "decoders": steps}
    return json.dumps(content, ensure_ascii=False)


def _without_nfc(text: str) -> str:
    if not re.search(r'"type":\s*"NFC"', text):
        return text
    content = json.loads(text)
    kept = [step for step in _steps(content["normalizer"], "normalizers") if step["type"] != "NFC"]
    content["normalizer"] = {"type": "Sequence", "normalizers": kept} if kept else None
    return json.dumps(content, ensure_ascii=False)


def _without_metaspace(
    normalizers: list[Step], splitters: list[Step], openings: list[str], blanks: str | None
) -> tuple[list[Step], list[Step]]:
    """A mark goes before each stretch, and becomes a space unless a rule takes it away."""
    metaspace, *splitters = splitters
    space = metaspace["replacement"]
    scheme = metaspace.get("prepend_scheme") or ("always" if metaspace.get("add_prefix_space", True) else "never")
    # Metaspace adds no space before one. To add it all the same, converters first double a leading space.
    others = [step for step in normalizers if step.get("pattern") != _LEADING_SPACE]
    unspaced = [space] if others == normalizers else []
    if scheme == "first":  # only the very first stretch gets one, so none of those that the template starts
        unspaced += [re.findall(r"\s|\S+", opening)[0].partition(CONTENT)[0] for opening in openings]
    starts = dict.fromkeys(start.replace(" ", space) for start in ([""] if scheme == "never" else unspaced))
    kept = [{"type": "Prepend", "prepend": _START}]
    if blanks:
        kept.append(_replace({"Regex": f"{_START}{blanks}\\z"}, ""))
        kept.append(_replace({"Regex": f"{_START}{blanks}"}, "" if scheme == "first" else _START))
    kept += [*others, _replace({"String": " "}, space)]
    kept += [_replace({"String": _START + start}, start) for start in starts]
    kept.append(_replace({"String": _START}, space))
    if metaspace.get("split", True):
        pattern = {"Regex": f"{space}[^{space}]*"}
        splitters.insert(0, {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
    return kept, splitters


def _after_added_tokens(chat: str, added: list[Step]) -> list[tuple[Step, str]]:
    tokens = {token["content"]: token for token in added if token["content"] and token["content"] in chat}
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})", chat) if tokens else []
    return [(tokens[text], stretch) for text, stretch in zip(pieces[1::2], pieces[2::2], strict=True) if stretch]


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _steps(each, key)] if step["type"] == "Sequence" else [step]


def _replace(pattern: dict[str, str], content: str) -> Step:
    return {"type": "Replace", "pattern": pattern, "content": content}
