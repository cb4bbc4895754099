"""What stands before a model's weights: its tokenizer, chat template and stop tokens, in the form that ships."""

from datetime import datetime
from pathlib import Path
from typing import Any

from pteline.checkpoint.chat import Placeholder, RunawayTemplateError, render
from pteline.checkpoint.edge_rules import CONTENT
from pteline.checkpoint.medium import NOUNS, Medium
from pteline.checkpoint.portable_tokenizer import portable_json
from pteline.checkpoint.sample_chats import sample_chats
from pteline.checkpoint.stops import GENERATION_CONFIG, choose_stops, configured_stops
from pteline.checkpoint.templates import (
    PROCESSOR_TEMPLATE_FILE,
    TEMPLATE_FILE,
    find_template,
    with_options,
)
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.checkpoint.tokenizer_files import LLAMA_3_STOPS, SIDE_FILES, in_transformers, kind_of
from pteline.errors import InputError
from pteline.records import Record

STORY_PROMPT = "Once upon a time"
# Those that shape a frontend, beside the tokenizer's own file and the model's config.
FRONTEND_FILES = (*SIDE_FILES, TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE, GENERATION_CONFIG)


class MediumToken(Record):
    """What a model's config says stands for a picture or a sound."""

    medium: Medium
    id: Any
    template: str | None = None  # for a checkpoint that has none


class FrontendSource(Record):
    tokenizer: Path
    folders: list[Path]  # with the model's other small files, in order
    tokenizer_folder: Path | None = None  # of model.tokenizer, whose template comes before the model's
    config: dict[str, Any]
    medium_token: MediumToken | None = None
    rows: int | None = None  # of the embedding
    template_options: dict[str, Any] = {}


class Probe(Record):
    """A text and its ids."""

    text: str
    starts_a_text: bool  # so it gets a BOS token, if the tokenizer adds one; a template writes its own
    ids: list[int]


class Frontend(Record):
    tokenizer_json: str
    tokens: TokenSettings
    chat_template: str | None
    adds_bos: bool  # to plain text
    stops: dict[str, bool]  # whether each stop token is an added token; the one that ends a turn comes first
    examples: list[Probe]  # a prompt as `pteline generate` takes it today: with any template, and then raw
    warnings: list[str]
    probes: list[Probe] = []  # by transformers, once the frontend is checked

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_json, self.tokens, self.chat_template)


def their_tokenizer(source: FrontendSource) -> Any:
    """Return transformers' tokenizer. It finds its own template, unless that is a processor's or lies elsewhere."""
    theirs = in_transformers(source.tokenizer, source.config.get("model_type"))
    if (model := type(theirs.backend_tokenizer.model).__name__) != "BPE":
        raise InputError(
            f"{source.tokenizer} is a {model} tokenizer, and ExecuTorch reads only BPE. Use a model with such a one."
        )
    template, path = _template_of(source)
    if not path or path.parent != source.tokenizer.parent or path.name == PROCESSOR_TEMPLATE_FILE:
        theirs.chat_template = template
    return theirs


def read_frontend(source: FrontendSource, theirs: Any = None) -> Frontend:
    """`theirs` is the result of `their_tokenizer`, if the caller has it."""
    theirs = their_tokenizer(source) if theirs is None else theirs
    template, placeholder = with_options(_template_of(source)[0], source.template_options), _placeholder(source, theirs)
    chats = _written_chats(template, theirs.special_tokens_map, placeholder) if template else []
    configured = configured_stops(source.folders, source.config, source.tokenizer.parent)
    if not configured and kind_of(source.tokenizer) == "tiktoken":
        configured = [token for name in LLAMA_3_STOPS if (token := theirs.added_tokens_encoder.get(name))]
    stops, warnings = choose_stops(theirs, configured, chats[1].rpartition(CONTENT)[2] if chats else "")
    warnings += _rows_lacking(source, theirs, chats, stops)
    tokens = TokenSettings(
        special_tokens=theirs.special_tokens_map,
        bos_id=theirs.bos_token_id,
        stop_ids=sorted(stops),
        placeholder=placeholder,
    )
    ours = Tokenizer(portable_json(theirs.backend_tokenizer, chats, source.rows), tokens, template)
    examples = [Probe(text=STORY_PROMPT, starts_a_text=True, ids=ours.encode_prompt(STORY_PROMPT, raw=True))]
    if template:
        text = ours.render_chat([{"role": "user", "content": STORY_PROMPT}], ask_reply=True, now=datetime.now())
        examples.insert(0, Probe(text=text, starts_a_text=False, ids=ours.encode_chat(text)))
    return Frontend(
        tokenizer_json=ours.json_text,
        tokens=tokens,
        chat_template=template,
        adds_bos=bool(ours.text_prefix),
        stops={theirs.convert_ids_to_tokens(stop): stop in theirs.added_tokens_decoder for stop in stops},
        examples=examples,
        warnings=warnings,
    )


def _template_of(source: FrontendSource) -> tuple[str | None, Path | None]:
    folders = [*filter(None, [source.tokenizer_folder]), *source.folders]
    template, path = find_template(folders, prefers_processors=bool(source.medium_token))
    return template or (source.medium_token.template if source.medium_token else None), path


def _written_chats(template: str, names: dict[str, str], placeholder: Placeholder | None) -> list[str]:
    """Return what the template writes around CONTENT. It must take the first sample, and may refuse any other."""
    first, *others = sample_chats([CONTENT], placeholder)
    chats = [render(template, names, first.messages, first.ask_reply, placeholder=placeholder), *[""] * len(others)]
    for index, chat in enumerate(others, 1):
        try:
            chats[index] = render(
                template, names, chat.messages, chat.ask_reply, placeholder=placeholder, tools=chat.tools
            )
        except RunawayTemplateError:
            raise
        except InputError:
            continue
    return chats


def _placeholder(source: FrontendSource, theirs: Any) -> Placeholder | None:
    if not source.medium_token:
        return None
    number, medium = source.medium_token.id, source.medium_token.medium
    text = theirs.backend_tokenizer.id_to_token(number) if isinstance(number, int) and 0 <= number < 2**32 else None
    if number is None or not text or theirs.encode(text * 2, add_special_tokens=False)[-2:] != [number] * 2:
        raise InputError(
            f"{source.tokenizer} has no special token {number}, which the config says stands for a {NOUNS[medium]}. "
            "Use the tokenizer that was saved with this model."
        )
    return Placeholder(medium=medium, text=text, id=number)


def _rows_lacking(source: FrontendSource, theirs: Any, chats: list[str], stops: list[int]) -> list[str]:
    """Return a warning if special tokens that text never needs lie past the embedding. Any other there is refused."""
    vocabulary, added = theirs.get_vocab(), theirs.added_tokens_decoder
    if source.rows is None or not (past := sorted((n, text) for text, n in vocabulary.items() if n >= source.rows)):
        return []
    needed = {*stops, *theirs.encode(" ".join(chats))}
    for number, text in past:
        if number in needed or number not in added or not added[number].special:
            raise InputError(
                f"{source.tokenizer} has {past[-1][0] + 1} tokens, but the embedding has {source.rows} rows, and so "
                f"none for {text!r}. Use the model's own tokenizer, or call resize_token_embeddings() before saving."
            )
    names = ", ".join(text for _, text in past[:8]) + f" and {len(past) - 8} more" * (len(past) > 8)
    return [f"The embedding has no row for {names}, so the bundle's tokenizer reads that as ordinary text."]
