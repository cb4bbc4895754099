"""Respelling a `tokenizer.json`, so that ExecuTorch's tokenizer gives the ids and the text of transformers.

The result uses nothing that ExecuTorch lacks or misreads, so it means the same to it and to the `tokenizers` library.
"""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from pteline.checkpoint.edge_rules import Step, edge_rules, replace

SECTIONS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# How an added token may match. ExecuTorch ignores them all.
MATCHING_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")


def portable_json(source: tokenizers.Tokenizer, chats: Sequence[str], rows: int | None = None) -> str:
    """Return the file that ships. `chats` are what the template writes, and `rows` those of the embedding."""
    content = json.loads(source.to_str())
    steps = {section: steps_of(content, section) for section in SECTIONS}
    added = [token for token in _not_merged_into(content, source) if rows is None or token["id"] < rows]
    # Its NFC strips accents and drops most of each Korean syllable. Nearly all text is composed already.
    normalizers = [step for step in steps["normalizer"] if step["type"] != "NFC"]
    steps["normalizer"], steps["pre_tokenizer"] = edge_rules(normalizers, steps["pre_tokenizer"], added, chats)
    # A runner decodes each token alone, so Strip would take the space from every word. It also throws on a byte.
    steps["decoder"] = [
        replace({"String": step["replacement"]}, " ") if step["type"] == "Metaspace" else step
        for step in steps["decoder"]
        if step["type"] != "Strip"
    ]
    for step in steps["post_processor"]:
        if step["type"] == "TemplateProcessing":  # a runner that asks for BOS would also get an EOS after its prompt
            while step["single"] and "SpecialToken" in step["single"][-1]:
                step["single"].pop()
    content["added_tokens"] = [token | dict.fromkeys(MATCHING_FLAGS, False) for token in added]
    for section, found in steps.items():
        content[section] = {"type": "Sequence", SECTIONS[section]: found} if found[1:] else next(iter(found), None)
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def steps_of(content: dict[str, Any], section: str) -> list[Step]:
    """Return the steps in one section of a `tokenizer.json`, with every Sequence opened."""

    def flat(step: Step | None) -> list[Step]:
        if step and step["type"] == "Sequence":
            return [inner for each in step[SECTIONS[section]] for inner in flat(each)]
        return [step] if step else []

    return flat(content[section])


def _not_merged_into(content: dict[str, Any], source: tokenizers.Tokenizer) -> list[Step]:
    """Return the added tokens, less those that ordinary text reaches, as spaces reach Gemma's runs of `▁`.

    ExecuTorch takes each added token out of the vocabulary, so no merge could end in one.
    """
    vocabulary, decoder = content["model"]["vocab"], source.decoder
    return [
        token
        for token in content["added_tokens"]
        if token["special"]
        or token["content"] not in vocabulary
        or not decoder
        or decoder.decode([token["content"]]) == token["content"]
    ]
