"""A checkpoint's tokenizer files, told apart by content and loaded by transformers."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

import tokenizers

from pteline.checkpoint.templates import TEMPLATE_FILE, TOOLS_TEMPLATE_FILE
from pteline.documents import check_not_a_pointer, read_json, read_text
from pteline.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_NAMES = (TOKENIZER_FILE, "tokenizer.model", "tekken.json")
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
SIDE_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, "added_tokens.json")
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
_CODE_AND_PATHS = re.compile(r"auto_map|init_inputs|.*_files?")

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


def eos_config(eos_token: str) -> str:
    """Return a special_tokens_map.json that gives ExecuTorch this EOS. It wins over the config only if it is whole."""
    return json.dumps({"bos_token": eos_token, "eos_token": eos_token, "unk_token": None})


def in_transformers(path: Path, model_type: str | None = None) -> Any:
    """Return what `AutoTokenizer` makes of the tokenizer at `path` and the files beside it.

    It loads a copy, which lacks the keys that name code or other files. If the files name no class, the generic one
    reads them: the model's usual class would put its own rules in place of the file's.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # it would keep a copy of each file
    kind, sides = kind_of(path), {name: read_json(path.with_name(name), required=False) for name in SIDE_FILES}
    given = {key: value for key, value in sides[TOKENIZER_CONFIG].items() if not _CODE_AND_PATHS.fullmatch(key)}
    sides[TOKENIZER_CONFIG] = _implied_settings(path, kind, has_added_tokens=bool(sides[SIDE_FILES[2]])) | given
    texts = {name: json.dumps(content) for name, content in sides.items() if content}
    texts |= {
        name: read_text(file) for name in (TEMPLATE_FILE, TOOLS_TEMPLATE_FILE) if (file := path.parent / name).exists()
    }
    if kind in ("json", "tekken"):
        texts[TOKENIZER_FILE] = read_text(path) if kind == "json" else _from_tekken(path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, TOOLS_TEMPLATE_FILE).parent.mkdir()
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        if TOKENIZER_FILE not in texts:
            shutil.copyfile(path, Path(folder, "tokenizer.model"))
        try:
            if kind in ("json", "sentencepiece") and "Tokenizer" in str(given.get("tokenizer_class")):
                config = transformers.PreTrainedConfig()
                config.model_type = model_type or ""
                theirs = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            else:
                theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            # Trainers often save these switched on, and they would cut or pad every text.
            theirs.backend_tokenizer.no_truncation()
            theirs.backend_tokenizer.no_padding()
        except Exception as error:  # each class and converter has its own
            raise InputError(
                f"transformers cannot load {path} with the files beside it ({error}). Copy or download them again."
            ) from None
    return theirs


def _implied_settings(path: Path, kind: Kind, has_added_tokens: bool) -> dict[str, Any]:
    """Return what a `tokenizer_config.json` would say, for the kinds of file that often come without one."""
    if kind == "json":
        return {}
    if kind == "sentencepiece":
        return {"add_bos_token": True, **_sentencepiece_names(path)}
    if kind == "tekken":
        return {"bos_token": "<s>", "eos_token": "</s>"}
    first = len(path.read_bytes().split()) // 2
    added = {str(n): {"content": text, "special": True} for n, text in enumerate(_LLAMA_3_SPECIALS, first)}
    names = {"add_bos_token": True, "bos_token": _LLAMA_3_SPECIALS[0], "eos_token": _LLAMA_3_SPECIALS[1]}
    return names | ({} if has_added_tokens else {"added_tokens_decoder": added})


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


def _sentencepiece_names(path: Path) -> dict[str, str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None
    ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    return {name: model.id_to_piece(number) for name, number in ids.items() if number >= 0}
