"""A model's chat template: finding it, and filling it in a sandbox."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from pteline.documents import read_json, read_text
from pteline.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"
# Some templates print the date, and the same text must give the same tokens on any day.
TEMPLATE_DATE = datetime(2025, 1, 1)

Conversation = list[dict[str, str]]


def read_chat_template(folders: Sequence[Path]) -> str | None:
    for folder in folders:
        if (folder / TEMPLATE_FILE).exists():
            return _checked(read_text(folder / TEMPLATE_FILE), folder / TEMPLATE_FILE)
        for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
            template = read_json(path, required=False).get("chat_template")
            if isinstance(template, list):
                template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            if template := template.get("default") if isinstance(template, dict) else template:
                return _checked(str(template), path)
    return None


def render(
    template: str, tokens: Mapping[str, str], messages: Conversation, ask_reply: bool, now: datetime = TEMPLATE_DATE
) -> str:
    """In the sandbox of transformers. `tokens` has `bos_token` and its like."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        rendered, _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=ask_reply, strftime_now=now.strftime, **tokens
        )
    except Exception as error:  # a template can raise anything
        roles = [message["role"] for message in messages]
        if roles[:2] == ["system", "user"]:  # some have no system role, and expect its text in the first turn
            first = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
            return render(template, tokens, [first, *messages[2:]], ask_reply, now)
        raise InputError(
            f"The model's chat template failed on a conversation with the roles {', '.join(roles[:8])}: {error}. "
            "Fix the conversation or the template."
        ) from None
    return rendered[0]


def _checked(template: str, path: Path) -> str:
    from jinja2 import Environment, TemplateSyntaxError

    # transformers adds the block `generation`, which parses as `with` does.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (TemplateSyntaxError, RecursionError) as error:
        raise InputError(f"{path}: the chat template is not valid Jinja ({error}). Fix or remove it.") from None
    return template
