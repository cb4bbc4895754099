"""A model's tokenizer, chat template and stop tokens."""

from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from pteline.checkpoint.hugging_face import read_json
from pteline.documents import read_text
from pteline.errors import InputError
from pteline.records import Record

TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class TokenSettings(Record):
    """What `tokenizer.json` does not say."""

    special_tokens: dict[str, str]
    bos_id: int | None
    stop_ids: list[int]

    def as_metadata(self) -> dict[str, object]:
        """The constant methods in which runners look for these."""
        bos = {} if self.bos_id is None else {"get_bos_id": self.bos_id}
        return bos | ({"get_eos_ids": self.stop_ids} if self.stop_ids else {})


class Tokenizer:
    def __init__(self, folder: Path, settings: TokenSettings, chat_template: str | None) -> None:
        self._tokenizer = _load(folder / TOKENIZER_FILE)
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

    def render_chat(self, messages: list[dict[str, str]], *, ask_reply: bool, now: datetime) -> str:
        """Fill the model's template, in the sandbox of transformers. Some templates print the date."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered, _ = render_jinja_template(
                [messages],
                chat_template=self.chat_template,
                add_generation_prompt=ask_reply,
                strftime_now=now.strftime,
                **self.settings.special_tokens,
            )
        except Exception as error:  # a template can raise anything
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template failed on a conversation with the roles {roles}: {error}. "
                "Fix the conversation or the template."
            ) from None
        return rendered[0]

    def encode_prompt(self, prompt: str, raw: bool, now: datetime | None = None) -> list[int]:
        if raw or self.chat_template is None:
            tokens, prefix = self.encode(prompt), self.text_prefix
            return tokens if tokens[: len(prefix)] == prefix else prefix + tokens
        return self.encode(
            self.render_chat([{"role": "user", "content": prompt}], ask_reply=True, now=now or datetime.now())
        )


def read_token_settings(folder: Path) -> TokenSettings:
    tokenizer = _load(folder / TOKENIZER_FILE)
    named = read_json(folder / "special_tokens_map.json", required=False)
    named |= read_json(folder / "tokenizer_config.json", required=False)
    special = {name: text for name in _SPECIAL_TOKENS if (text := _token_text(named.get(name)))}
    ids = {name: tokenizer.token_to_id(text) for name, text in special.items()}
    stops = [ids.get("eos_token")]
    for file in ("config.json", "generation_config.json"):
        given = read_json(folder / file, required=False).get("eos_token_id")
        stops += given if isinstance(given, list) else [given]
    stop_ids = sorted({stop for stop in stops if isinstance(stop, int)})
    return TokenSettings(special_tokens=special, bos_id=ids.get("bos_token"), stop_ids=stop_ids)


def read_chat_template(folder: Path) -> str | None:
    if (folder / TEMPLATE_FILE).exists():
        return read_text(folder / TEMPLATE_FILE)
    template = read_json(folder / "tokenizer_config.json", required=False).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry.get("name") == "default"), None)
    return template or None


def _token_text(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _load(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise InputError(f"{path} is missing. Save the tokenizer there with AutoTokenizer's save_pretrained().")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:  # the library raises plain Exception
        raise InputError(f"{path} is not a valid tokenizer ({error}). Copy or download it again.") from None
    # Trainers often save these switched on, and they would cut or pad every text.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
