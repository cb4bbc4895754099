"""A checkpoint's tokenizer, told apart by content, as the text of a `tokenizer.json`."""

import json
import os
import re
import shutil
import tempfile
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import tokenizers

from pteline.documents import check_not_a_pointer, read_json, read_text
from pteline.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_NAMES = (TOKENIZER_FILE, "tokenizer.model", "tekken.json")
SIDE_FILES = ("special_tokens_map.json", "tokenizer_config.json", "added_tokens.json")
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# A tiktoken file has no special tokens. These are Llama 3's, which follow its last rank.
LLAMA_3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
_LLAMA_3_SPECIALS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag", *(f"reserved_special_token_{number}" for number in range(3, 248))),
    )
]
_SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer")

Kind = Literal["json", "sentencepiece", "tiktoken", "tekken"]


def kind_of(path: Path) -> Kind:
    with path.open("rb") as file:
        head = file.read(200)
    check_not_a_pointer(head, path)
    if re.match(rb"\n[\x01-\x7f]\n[\x01-\x7f]", head) and not head.lstrip().startswith(b"{"):
        return "sentencepiece"  # a protobuf's first piece, and that piece's text
    if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", head):
        return "tiktoken"
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        return "tekken" if path.name.startswith("tekken") else "json"
    raise InputError(f"{path} is not a tokenizer.json, a SentencePiece model or a tiktoken file. Give one of those.")


def named_tokens(path: Path) -> dict[str, str]:
    """The texts of the BOS token and its like."""
    named, kind = _side_settings(path.parent), kind_of(path)
    given = {name: text for name in SPECIAL_TOKENS if (text := _text_of(named.get(name)))}
    if kind == "tiktoken":
        return {"bos_token": _LLAMA_3_SPECIALS[0], "eos_token": _LLAMA_3_SPECIALS[1]} | given
    if kind == "tekken":
        return {"bos_token": "<s>", "eos_token": "</s>"} | given
    return _sentencepiece_names(path) | given if kind == "sentencepiece" else given


def source_json(path: Path) -> tuple[str, bool]:
    """The text, and whether the side files shaped it. transformers is slow to import, so most files go without it."""
    if kind_of(path) == "json":
        tokenizer = parsed(text := read_text(path), path)
        if all(tokenizer.token_to_id(_text_of(token)) is not None for token in _added_tokens(path.parent).values()):
            return text, False
    return in_transformers(path).backend_tokenizer.to_str(), True


@lru_cache(maxsize=2)
def parsed(text: str, origin: Path) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise InputError(f"{origin} is not a valid tokenizer ({error}). Copy or download it again.") from None
    # Trainers often save these switched on, and they would cut or pad every text.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def in_transformers(path: Path) -> Any:
    """It loads a copy with only the settings that shape ids, so that no class or code of the checkpoint's is run."""
    import transformers

    transformers.logging.set_verbosity_error()
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # it would keep a copy of each file
    kind, given = kind_of(path), _side_settings(path.parent)
    settings: dict[str, Any] = {"add_bos_token": True, **named_tokens(path)}
    settings |= {
        key: given[key] for key in ("add_bos_token", "add_prefix_space", "legacy") if given.get(key) is not None
    }
    added = _added_tokens(path.parent)
    if kind == "tiktoken" and not added:
        first = len(path.read_bytes().split()) // 2
        added = {str(n): {"content": text, "special": True} for n, text in enumerate(_LLAMA_3_SPECIALS, first)}
    name = str(given.get("tokenizer_class")).removesuffix("Fast")
    has_class = kind == "sentencepiece" and name in _SENTENCEPIECE_CLASSES
    with tempfile.TemporaryDirectory() as folder:
        if kind in ("json", "tekken"):
            text = read_text(path) if kind == "json" else _from_tekken(path)
            Path(folder, TOKENIZER_FILE).write_text(text, encoding="utf-8")
        else:
            shutil.copyfile(path, Path(folder, "tokenizer.model"))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings | {"added_tokens_decoder": added}))
        try:
            return getattr(transformers, name if has_class else "PreTrainedTokenizerFast").from_pretrained(folder)
        except Exception as error:  # each converter has its own
            raise InputError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def _from_tekken(path: Path) -> str:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    try:
        tokenizer = MistralConverter(str(path)).converted()
    except Exception as error:  # whatever a missing key raises
        raise InputError(f"{path} is cut short or damaged ({error!r}). Copy or download it again.") from None
    start = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    tokenizer.post_processor = start
    return tokenizer.to_str()


def _side_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / SIDE_FILES[0], required=False) | read_json(folder / SIDE_FILES[1], required=False)


def _added_tokens(folder: Path) -> dict[str, dict[str, Any]]:
    """By id."""
    older = read_json(folder / SIDE_FILES[2], required=False)
    newer = _side_settings(folder).get("added_tokens_decoder") or {}
    return {str(number): {"content": text} for text, number in older.items()} | newer


def _sentencepiece_names(path: Path) -> dict[str, str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    return {name: model.id_to_piece(number) for name, number in ids.items() if number >= 0}


def _text_of(token: Any) -> str:
    return str((token.get("content") if isinstance(token, dict) else token) or "")
