"""Finding a checkpoint's chat templates, and making the one template that ships."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, meta, nodes

from pteline.checkpoint.chat import TEMPLATE_DATE, filling
from pteline.documents import read_json, read_text
from pteline.errors import InputError, suggestion

TEMPLATE_FILE = "chat_template.jinja"
TOOLS_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"

# Voxtral comes without one, since Mistral's library builds its prompts. Model-written, from that library's format.
VOXTRAL_TEMPLATE = (
    "<s>{% for message in messages %}"
    "{% if message.role == 'user' %}[INST]{{ message.content }}[/INST]"
    "{% elif message.role == 'system' %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
    "{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
)
_NOT_OPTIONS = {"messages", "add_generation_prompt", "raise_exception", "strftime_now"}


def find_template(folders: Sequence[Path], prefers_processors: bool = False) -> tuple[str, Path] | tuple[None, None]:
    """Return the first template in these folders, and its file. One for tools, if there is one, is part of it."""
    names = ["tokenizer_config.json", PROCESSOR_TEMPLATE_FILE][:: -1 if prefers_processors else 1]
    for path in (folder / name for folder in folders for name in (TEMPLATE_FILE, *names)):
        named = _templates_in(path) if path.exists() else {}
        if template := named.get("default"):
            if with_tools := named.get("tool_use"):
                # Jinja drops a line end after a block, and one at the end of a template.
                branches = [str(each).removesuffix("\n") for each in (with_tools, template)]
                template = "{% if tools is defined and tools is not none %}\n" + "{% else %}\n".join(branches)
                template += "{% endif %}"
            try:
                _parsed(str(template))
            except (TemplateSyntaxError, RecursionError) as error:
                raise InputError(f"{path}: the chat template is not valid Jinja ({error}). Fix or remove it.") from None
            return str(template), path
    return None, None


def with_options(template: str | None, options: Mapping[str, Any]) -> str | None:
    """Write the options into the template as its defaults, so that every program that fills it gets them."""
    if not options:
        return template
    if template is None:
        raise InputError("model.template_options: this model has no chat template. Remove the key.")
    with filling(TEMPLATE_DATE):  # Jinja works out constant expressions here
        variables = sorted(meta.find_undeclared_variables(_parsed(template)) - _NOT_OPTIONS)
    for name, value in options.items():
        if name not in variables:
            advice = suggestion(name, variables) if variables else "Remove it."
            raise InputError(f"model.template_options.{name}: the chat template has no such option. {advice}")
        is_word = isinstance(value, str) and value.lower() in ("no", "off", "false", "yes", "on", "true")
        if is_word and not re.search(f"['\"]{value}['\"]", template):
            raise InputError(
                f"model.template_options.{name}: '{value}' is text, which a template counts as true. "
                "Write true or false, without quotes."
            )
    return (
        "".join(
            f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in sorted(options.items())
        )
        + template
    )


def _templates_in(path: Path) -> dict[Any, Any]:
    if path.name == TEMPLATE_FILE:
        files = {"default": path, "tool_use": path.parent / TOOLS_TEMPLATE_FILE}
        return {name: read_text(file) for name, file in files.items() if file.exists()}
    given = read_json(path).get("chat_template")
    if isinstance(given, list):
        return {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
    return given if isinstance(given, dict) else {"default": given}


def _parsed(template: str) -> nodes.Template:
    # transformers adds the block `generation`, which parses as `with` does.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
