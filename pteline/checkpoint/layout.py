"""Finding a model's weights, config, adapter and tokenizer among the files that a source has."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pteline.checkpoint.adapter import ADAPTER_CONFIG, base_of, check_is_pefts
from pteline.checkpoint.meta import PARAMS_FILE, has_metas_names
from pteline.checkpoint.source import LOOSE_WEIGHTS, ModelSource, absolute_source, fetch
from pteline.checkpoint.tensor_files import entries_in
from pteline.checkpoint.tensor_index import SPARE_HEAD, WEIGHT_FILES
from pteline.checkpoint.tokenizer_files import TOKENIZER_NAMES
from pteline.errors import InputError

CONFIG_FILE = "config.json"
_NAME_THE_BASE = "Give the base model as model.source, and this folder as model.adapter."


@dataclass(frozen=True)
class Layout:
    folder: Path  # of model.source
    weights: Path  # a file of tensors, or the index of several
    is_metas: bool
    config: Path | None  # config.json or params.json; llama2.c keeps it with the weights
    adapter: Path | None
    tokenizer: Path
    folders: list[Path]  # the adapter's and the model's
    tokenizer_folder: Path | None  # of model.tokenizer
    warnings: list[str]


def locate(model: ModelSource, wants_weights: Callable[[Path], bool]) -> Layout:
    """Download what is on the hub. `wants_weights` sees the small files first, and can refuse them."""
    source = fetch(model.source, model.revision, wants_weights=wants_weights)
    adapter = _folder_of(fetch(model.adapter, key="model.adapter")) if model.adapter else None
    if adapter and not (adapter / ADAPTER_CONFIG).exists():
        raise InputError(f"model.adapter: {adapter} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved.")
    own = _folder_of(source)
    for each in filter(None, (adapter, own)):
        check_is_pefts(each)
    if (own / ADAPTER_CONFIG).exists() and (source == own or source.name.startswith("adapter_")):
        has_base = any(_holds_a_model(own / name) for name in WEIGHT_FILES)
        if adapter not in (None, own) or (has_base and not adapter):
            raise InputError(
                f"{own} has an {ADAPTER_CONFIG}, and pteline cannot tell whether to apply it. Move the file away, "
                "or give the base model as model.source and this folder as model.adapter."
            )
        source, adapter = own if has_base else _base_of(own, wants_weights), own
    weights = _weights_of(source)
    folder, is_metas = weights.parent, not weights.name.endswith(".json") and has_metas_names(weights)
    config = _config_of(model, folder, is_metas)
    folders = [adapter, folder] if adapter else [folder]
    if model.tokenizer:
        given = fetch(model.tokenizer, key="model.tokenizer", wants_weights=lambda folder: False)
        tokenizer = tokenizer_in([given]) if given.is_dir() else given
    else:  # Meta keeps one tokenizer above the folders of several sizes
        tokenizer = tokenizer_in(folders + [folder.parent] * is_metas)
    warnings = [] if weights == source else _passed_over(weights)
    beside = tokenizer.parent if model.tokenizer else None
    return Layout(own, weights, is_metas, config, adapter, tokenizer, folders, beside, warnings)


def _holds_a_model(path: Path) -> bool:
    """TRL saves a value head beside its adapter, under the name of a whole model's weights."""
    return path.exists() and (path.suffix == ".json" or not all(map(SPARE_HEAD.match, entries_in(path))))


def _passed_over(weights: Path) -> list[str]:
    """Return a warning if the folder has other weights too. Saving a model again can leave the old ones there."""
    others = [name for name in WEIGHT_FILES if name != weights.name and weights.with_name(name).exists()]
    if not others and weights.suffix != ".json":  # shards whose index is missing
        others = sorted(path.name for path in weights.parent.glob("*model-*-of-*"))[:1]
    return [
        f"The checkpoint has {' and '.join(others)} beside {weights.name}. As transformers does, pteline reads only "
        f"{weights.name}. If that is left from an earlier save, remove it."
    ] * bool(others)


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def base_source(adapter: Path) -> tuple[str, str | None]:
    """Return the path or the hub id of an adapter's base, and its revision on the hub."""
    name, revision = base_of(adapter)
    if not name:
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base model. {_NAME_THE_BASE}")
    # The trainer's working folder is unknown.
    sources = [absolute_source(name, folder) for folder in (adapter.parent, Path.cwd())]
    local = next((source for source in sources if Path(source).is_absolute() and Path(source).exists()), None)
    return (local, None) if local else (sources[0], revision)


def _base_of(adapter: Path, wants_weights: Callable[[Path], bool]) -> Path:
    source = base_source(adapter)
    try:
        return fetch(*source, "its base", wants_weights)
    except InputError as error:
        raise InputError(f"{adapter / ADAPTER_CONFIG} is an adapter; {error} {_NAME_THE_BASE}") from None


def _weights_of(source: Path) -> Path:
    if source.is_file() and source.name not in (CONFIG_FILE, PARAMS_FILE):
        return source
    folder = _folder_of(source)
    if named := next((name for name in (*WEIGHT_FILES, "consolidated.00.pth") if (folder / name).exists()), None):
        return folder / named
    if any(folder.glob("model-*-of-*.safetensors")):
        raise InputError(f"{folder / WEIGHT_FILES[1]} is missing. Copy or download it again.")
    loose = sorted(path for path in folder.iterdir() if path.suffix in LOOSE_WEIGHTS)
    if len(loose) == 1:
        return loose[0]
    names = ", ".join(path.name for path in [*loose, *sorted(folder.glob("checkpoint-*"))][:6])
    advice = f"Give one of these as model.source: {names}." if names else "Save the model there with save_pretrained()."
    raise InputError(f"{folder} has no model.safetensors, pytorch_model.bin or consolidated.00.pth. {advice}")


def _config_of(model: ModelSource, folder: Path, is_metas: bool) -> Path | None:
    if model.params and not is_metas:
        raise InputError(f"model.params is for Meta's layout, but {folder} has that of transformers. Remove the key.")
    if model.params:
        return Path(model.params).absolute()
    if is_metas:
        return folder / PARAMS_FILE if (folder / PARAMS_FILE).exists() else None
    if not (folder / CONFIG_FILE).exists():
        raise InputError(f"{folder} has no {CONFIG_FILE}. Give the folder that transformers' save_pretrained() wrote.")
    return folder / CONFIG_FILE


def tokenizer_in(folders: list[Path]) -> Path:
    paths = [folder / name for folder in folders for name in TOKENIZER_NAMES]
    if found := next((path for path in paths if path.exists()), None):
        return found
    raise InputError(
        f"{paths[0]} is missing, and so is tokenizer.model. Save the tokenizer there with save_pretrained(), or name "
        "it in model.tokenizer."
    )
