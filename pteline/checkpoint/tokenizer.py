"""The tokenizer that ships, with its chat template and stop tokens. Every stage uses this one."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated

import tokenizers

from pteline.checkpoint.chat import Conversation, Placeholder, Tools, render
from pteline.checkpoint.templates import TEMPLATE_FILE, find_template
from pteline.checkpoint.tokenizer_files import TOKENIZER_CONFIG, TOKENIZER_FILE
from pteline.documents import read_text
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
        self._tokenizer = tokenizers.Tokenizer.from_str(json_text)
        # Bundles of the first release keep a trainer's settings, which would cut or pad every text.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.json_text = json_text
        self.settings = settings
        self.chat_template = chat_template

    @classmethod
    def of_bundle(cls, folder: Path, settings: TokenSettings) -> "Tokenizer":
        return cls(read_text(folder / TOKENIZER_FILE), settings, find_template([folder])[0])

    @property
    def config_text(self) -> str:
        # With `added_tokens_decoder`, transformers ignores the special_tokens_map.json of a Qualcomm bundle.
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {}}
        config |= self.settings.special_tokens | ({"chat_template": self.chat_template} if self.chat_template else {})
        return json.dumps(config, indent=2, ensure_ascii=False)

    def write(self, folder: Path) -> None:
        """Write the files from which runners, apps and transformers load it."""
        texts = {TOKENIZER_FILE: self.json_text, TOKENIZER_CONFIG: self.config_text}
        for name, text in (texts | {TEMPLATE_FILE: self.chat_template or ""}).items():
            if text:
                (folder / name).write_text(text, encoding="utf-8")

    @cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    @property
    def text_prefix(self) -> list[int]:
        """The tokens that this tokenizer starts plain text with: mostly BOS, or none."""
        encoding = self._tokenizer.encode("a")
        return encoding.ids[: encoding.sequence_ids.index(0)]

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with none added."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the characters that each token of `encode` stands for."""
        return self._tokenizer.encode(text, add_special_tokens=False).offsets

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def piece(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)

    def render_chat(self, messages: Conversation, *, ask_reply: bool, now: datetime, tools: Tools = None) -> str:
        names, placeholder = self.settings.special_tokens, self.settings.placeholder
        return render(self.chat_template or "", names, messages, ask_reply, now, placeholder, tools)

    def with_prefix(self, tokens: list[int]) -> list[int]:
        prefix = self.text_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def encode_chat(self, text: str) -> list[int]:
        """A template writes its own BOS token. Only a processor adds one that it left out."""
        return self.with_prefix(self.encode(text)) if self.settings.placeholder else self.encode(text)

    def prompt_text(
        self, messages: Conversation, raw: bool, now: datetime, tools: Tools = None, ask_reply: bool = True
    ) -> str:
        """Without a template, the turns' texts follow one another."""
        if raw or self.chat_template is None:
            return "".join(str(message["content"] or "") for message in messages)
        return self.render_chat(messages, ask_reply=ask_reply, now=now, tools=tools)

    def encode_opening(self, text: str, raw: bool = False) -> list[int]:
        """Return the tokens of a `prompt_text` that starts a conversation."""
        return self.with_prefix(self.encode(text)) if raw or self.chat_template is None else self.encode_chat(text)

    def encode_prompt(self, prompt: str, raw: bool, now: datetime | None = None) -> list[int]:
        return self.encode_opening(
            self.prompt_text([{"role": "user", "content": prompt}], raw, now or datetime.now()), raw
        )
