"""A model's tokenizer, with its chat template and stop tokens."""

from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pteline.checkpoint.chat import Conversation, Placeholder, mark_of, render
from pteline.checkpoint.portable_tokenizer import CONTENT, portable_json
from pteline.checkpoint.tokenizer_files import LLAMA_3_STOPS, TOKENIZER_FILE, kind_of, named_tokens, parsed
from pteline.documents import read_json
from pteline.errors import InputError
from pteline.records import Record, UnlessNone


class TokenSettings(Record):
    """What `tokenizer.json` does not say."""

    special_tokens: dict[str, str]
    bos_id: int | None
    stop_ids: list[int]
    placeholder: Annotated[Placeholder | None, UnlessNone] = None

    def as_metadata(self) -> dict[str, object]:
        """The constant methods in which runners look for these."""
        bos = {} if self.bos_id is None else {"get_bos_id": self.bos_id}
        return bos | ({"get_eos_ids": self.stop_ids} if self.stop_ids else {})


class Tokenizer:
    def __init__(self, json_text: str, settings: TokenSettings, chat_template: str | None) -> None:
        self._tokenizer = parsed(json_text, Path(TOKENIZER_FILE))
        self.json_text = json_text
        self.settings = settings
        self.chat_template = chat_template

    @cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    @property
    def text_prefix(self) -> list[int]:
        """The BOS token, if this tokenizer starts plain text with one."""
        encoding = self._tokenizer.encode("a")
        return encoding.ids[:1] if encoding.special_tokens_mask[:1] == [1] else []

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with none added."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def render_chat(self, messages: Conversation, *, ask_reply: bool, now: datetime) -> str:
        settings = self.settings
        return render(self.chat_template or "", settings.special_tokens, messages, ask_reply, now, settings.placeholder)

    def with_prefix(self, tokens: list[int]) -> list[int]:
        prefix = self.text_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def encode_chat(self, text: str) -> list[int]:
        """A template writes its own BOS token. Only a processor adds one that it left out."""
        return self.with_prefix(self.encode(text)) if self.settings.placeholder else self.encode(text)

    def encode_prompt(self, prompt: str, raw: bool, now: datetime | None = None) -> list[int]:
        if raw or self.chat_template is None:
            return self.with_prefix(self.encode(prompt))
        return self.encode_chat(
            self.render_chat([{"role": "user", "content": prompt}], ask_reply=True, now=now or datetime.now())
        )


def make_portable(source: str, settings: TokenSettings, template: str | None) -> Tokenizer:
    """The tokenizer that ships, and so the one that every stage uses."""
    turns = [{"role": role, "content": CONTENT} for role in ("user", "assistant", "user")]
    if placeholder := settings.placeholder:
        turns[0]["content"] = mark_of(placeholder.medium) + CONTENT

    def sample() -> str:
        return render(template, settings.special_tokens, turns, True, placeholder=placeholder) if template else ""

    return Tokenizer(portable_json(source, sample), settings, template)


def read_token_settings(source: str, path: Path, folders: Sequence[Path]) -> TokenSettings:
    """`source` is the JSON of the tokenizer at `path`, and `folders` have the model's configs."""
    tokenizer, special = parsed(source, path), named_tokens(path)
    if (model := type(tokenizer.model).__name__) != "BPE":
        raise InputError(f"{path} is a {model} tokenizer, and ExecuTorch reads only BPE. Use a model with such a one.")
    names = [special.get("eos_token", ""), *(LLAMA_3_STOPS if kind_of(path) == "tiktoken" else ())]
    stops = [tokenizer.token_to_id(name) for name in names]
    for config in (folder / name for folder in folders for name in ("config.json", "generation_config.json")):
        given = read_json(config, required=False).get("eos_token_id")
        stops += given if isinstance(given, list) else [given]
    return TokenSettings(
        special_tokens=special,
        bos_id=tokenizer.token_to_id(special.get("bos_token", "")),
        stop_ids=sorted({stop for stop in stops if isinstance(stop, int) and stop >= 0}),
    )
