"""What stands before a model's weights: its tokenizer, its chat template, and how it takes media."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pteline.checkpoint.chat import VOXTRAL_TEMPLATE, Placeholder, read_chat_template
from pteline.checkpoint.encoder_config import MEDIA_FAMILIES, placeholder_id, split_config
from pteline.checkpoint.model_config import CONFIG_FILE
from pteline.checkpoint.preprocessing import Preprocessing, preprocessing_of, processor_settings
from pteline.checkpoint.tokenizer import Tokenizer, make_portable, read_token_settings
from pteline.checkpoint.tokenizer_files import SIDE_FILES, TOKENIZER_NAMES, parsed, source_json
from pteline.documents import read_json
from pteline.errors import InputError
from pteline.model.encoder_spec import NOUNS, EncoderSpec
from pteline.records import Record


class MediaSetup(Record):
    preprocessing: Preprocessing
    processor: dict[str, Any]  # the settings of transformers' own, which `preprocessing` is checked against


@dataclass(frozen=True)
class Frontend:
    tokenizer: Tokenizer
    media: MediaSetup | None
    side_files: list[Path]  # those that shaped it, beside the tokenizer's own


def read_bare_frontend(folder: Path) -> Frontend:
    """For a file that someone else exported. Its decoder may be of any family."""
    if not (path := next((folder / name for name in TOKENIZER_NAMES if (folder / name).exists()), None)):
        raise InputError(f"{folder} has no {TOKENIZER_NAMES[0]}. Name the file's checkpoint with --model.")
    config = read_json(origin := folder / CONFIG_FILE, required=False)
    encoder = split_config(config, origin)[1] if config.get("model_type") in MEDIA_FAMILIES else None
    return read_frontend(path, [folder], config, encoder)


def read_frontend(path: Path, folders: list[Path], config: dict[str, Any], encoder: EncoderSpec | None) -> Frontend:
    """`path` is the tokenizer, and `folders` have the model's other small files."""
    source, has_side_files = source_json(path)
    tokens, template = read_token_settings(source, path, folders), read_chat_template(folders, bool(encoder))
    side_files = [path.with_name(name) for name in SIDE_FILES if has_side_files]
    if encoder is None:
        return Frontend(make_portable(source, tokens, template), None, side_files)
    settings, origin = processor_settings(folders, encoder)
    media = MediaSetup(preprocessing=preprocessing_of(settings, origin, encoder), processor=settings)
    number, tokenizer = placeholder_id(config), parsed(source, path)
    text = tokenizer.id_to_token(number) if isinstance(number, int) and 0 <= number < 2**32 else None
    if number is None or not text or tokenizer.encode(text * 2, add_special_tokens=False).ids[-2:] != [number] * 2:
        raise InputError(
            f"{path} has no special token {number}, which the config says stands for a {NOUNS[encoder.medium]}. "
            "Use the tokenizer that was saved with this model."
        )
    tokens = tokens.model_copy(update={"placeholder": Placeholder(medium=encoder.medium, text=text, id=number)})
    template = template or (VOXTRAL_TEMPLATE if encoder.family == "voxtral" else None)
    return Frontend(make_portable(source, tokens, template), media, [*side_files, origin])
