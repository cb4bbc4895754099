"""The tokens that end an answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pteline.documents import read_json

GENERATION_CONFIG = "generation_config.json"


def configured_stops(folders: Sequence[Path], config: dict[str, Any], tokenizer_folder: Path) -> list[int]:
    """Return the ids at which transformers stops: those of the generation config, or else those of the model's.

    Meta's layout has neither, so a generation config beside the tokenizer comes last.
    """
    *generation, last = (read_json(each / GENERATION_CONFIG, required=False) for each in (*folders, tokenizer_folder))
    for settings in (*generation, config, config.get("text_config") or {}, last):
        given = settings.get("eos_token_id")
        if stops := [s for s in (given if isinstance(given, list) else [given]) if isinstance(s, int) and s >= 0]:
            return stops
    return []


def choose_stops(theirs: Any, configured: list[int], after_answer: str) -> tuple[list[int], list[str]]:
    """Return the stop ids, the one that ends a turn first, and warnings.

    `theirs` is transformers' tokenizer, and `after_answer` what the chat template writes after an answer.
    """
    eos, added, text_of = theirs.eos_token_id, theirs.added_tokens_decoder, theirs.convert_ids_to_tokens
    stops = [stop for stop in configured if stop < len(theirs)] or ([] if eos is None else [eos])
    ending = [token for token in theirs.encode(after_answer, add_special_tokens=False) if token in added]
    fix = f"Correct eos_token_id in {GENERATION_CONFIG}."
    warnings = [
        f"Answers end at each {theirs.decode([stop])!r}, as in transformers: that is stop id {stop}. {fix}"
        for stop in stops
        if stop not in added
    ]
    if eos in ending and not set(ending) & set(stops):
        stops.append(eos)
        warnings.append(
            f"The chat template ends a turn with the tokenizer's {text_of(eos)} (id {eos}), which transformers would "
            f"not stop at. The bundle stops there too. {fix}"
        )
    elif not set(ending) & set(stops) and (tags := [token for token in ending if added[token].special]):
        warnings.append(
            f"The chat template ends a turn with {text_of(tags[0])} (id {tags[0]}), which is no stop token, so answers "
            f"may run on. {fix}"
        )
    elif not stops:
        warnings.append(f"The model has no stop token, so answers run to their limit. {fix}")
    return sorted(dict.fromkeys(stops), key=lambda stop: stop not in ending), warnings
