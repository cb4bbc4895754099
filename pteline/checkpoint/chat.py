"""A model's chat template: finding it, and filling it in a sandbox."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from pteline.documents import read_json, read_text
from pteline.errors import InputError
from pteline.model.encoder_spec import Medium
from pteline.records import Record

TEMPLATE_FILE = "chat_template.jinja"
# Some templates print the date, and the same text must give the same tokens on any day.
TEMPLATE_DATE = datetime(2025, 1, 1)

# Voxtral comes without one, since Mistral's library builds its prompts. Model-written, from that library's format.
VOXTRAL_TEMPLATE = (
    "<s>{% for message in messages %}"
    "{% if message.role == 'user' %}[INST]{{ message.content }}[/INST]"
    "{% elif message.role == 'system' %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
    "{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
)

Conversation = list[dict[str, str]]


class Placeholder(Record):
    """The token that a template writes where a medium goes."""

    medium: Medium
    text: str
    id: int


def mark_of(medium: Medium) -> str:
    """What people write for it, whatever the model."""
    return f"<{medium}>"


def read_chat_template(folders: Sequence[Path], prefers_processors: bool = False) -> str | None:
    names = ["tokenizer_config.json", "chat_template.json"][:: -1 if prefers_processors else 1]
    for folder in folders:
        if (folder / TEMPLATE_FILE).exists():
            return _checked(read_text(folder / TEMPLATE_FILE), folder / TEMPLATE_FILE)
        for path in (folder / name for name in names):
            template = read_json(path, required=False).get("chat_template")
            if isinstance(template, list):
                template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            if template := template.get("default") if isinstance(template, dict) else template:
                return _checked(str(template), path)
    return None


def render(
    template: str,
    tokens: Mapping[str, str],
    messages: Conversation,
    ask_reply: bool,
    now: datetime = TEMPLATE_DATE,
    placeholder: Placeholder | None = None,
) -> str:
    """In the sandbox of transformers. `tokens` has `bos_token` and its like."""
    given = [m | {"content": _content(m["content"], template, placeholder)} for m in messages]
    try:
        return _rendered(template, given, add_generation_prompt=ask_reply, strftime_now=now.strftime, **tokens)
    except Exception as error:  # a template can raise anything
        roles = [message["role"] for message in messages]
        if roles[:2] == ["system", "user"]:  # some have no system role, and expect its text in the first turn
            first = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            return render(template, tokens, [first, *messages[2:]], ask_reply, now, placeholder)
        raise InputError(
            f"The model's chat template failed on a conversation with the roles {', '.join(roles[:8])}: {error}. "
            "Fix the conversation or the template."
        ) from None


def _rendered(template: str, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template([messages], chat_template=template, **variables)[0][0]


def _content(text: str, template: str, placeholder: Placeholder | None) -> Any:
    if placeholder is None:
        return text
    mark = mark_of(placeholder.medium)
    if not _takes_parts(template, placeholder):
        return text.replace(mark, placeholder.text)
    pieces = list(filter(None, re.split(f"({mark})", text))) or [""]
    return [{"type": placeholder.medium} if piece == mark else {"type": "text", "text": piece} for piece in pieces]


@cache
def _takes_parts(template: str, placeholder: Placeholder) -> bool:
    probe = [{"role": "user", "content": [{"type": placeholder.medium}, {"type": "text", "text": "a"}]}]
    try:
        return placeholder.text in _rendered(template, probe, bos_token="", eos_token="")
    except Exception:  # a template can raise anything
        return False


def _checked(template: str, path: Path) -> str:
    from jinja2 import Environment, TemplateSyntaxError

    # transformers adds the block `generation`, which parses as `with` does.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (TemplateSyntaxError, RecursionError) as error:
        raise InputError(f"{path}: the chat template is not valid Jinja ({error}). Fix or remove it.") from None
    return template
