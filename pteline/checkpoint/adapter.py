"""A PEFT adapter: which tensors it replaces, and which get a low-rank update. Nothing is merged until it is read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from pteline.checkpoint.names import THEIR_EMBEDDING, THEIR_HEAD, shared_name
from pteline.checkpoint.tensor_files import TensorEntry, entries_in
from pteline.checkpoint.tensor_index import FoundTensor
from pteline.documents import describe_problems, read_json, refuse
from pteline.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(
    r"(?:_orig_mod\.)?base_model\.model\.(?P<module>.+?)(?P<wrapper>\.base_layer|\.modules_to_save|\.original_module)?\."
    r"(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|weight|bias)"
)
# These steer training, or say which tensors the file has. Any other setting that is switched on is refused.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode", "r"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern", "bias"),
    *("lora_dropout", "lora_bias", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"),
    *("runtime_config", "velora_config"),
}


class _AdapterConfig(BaseModel):
    peft_type: Literal["LORA"]
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    # The other kinds also change the base's weights, which the adapter does not hold.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True


@dataclass(frozen=True)
class LoraUpdate:
    """`scaling` times `b` @ `a`, transposed for an embedding; then DoRA's `magnitude` sets each output's length."""

    a: TensorEntry
    b: TensorEntry
    scaling: float
    magnitude: TensorEntry | None = None


@dataclass(frozen=True)
class Adapter:
    tensors: dict[str, FoundTensor]  # the base's, with those that the adapter replaces
    updates: dict[str, LoraUpdate]
    skipped: list[str]


def base_of(folder: Path) -> tuple[str, str | None]:
    """The source and revision that the adapter was trained on."""
    config = read_json(folder / ADAPTER_CONFIG)
    source, revision = config.get("base_model_name_or_path"), config.get("revision")
    return str(source or ""), str(revision) if revision else None


def check_is_pefts(folder: Path) -> None:
    """mlx-lm gives its adapter's config the same name."""
    config = read_json(folder / ADAPTER_CONFIG, required=False)
    if "peft_type" not in config and {"lora_parameters", "fine_tune_type", "lora_layers"} & config.keys():
        raise InputError(
            f"{folder} holds an adapter of mlx-lm, and pteline merges only PEFT's. Merge it with `mlx_lm.fuse --model "
            "BASE --adapter-path FOLDER`, with --dequantize for a quantized base, and give the result as model.source."
        )


def read_adapter(folder: Path, base: Mapping[str, FoundTensor], is_skipped: Callable[[str], bool]) -> Adapter:
    """`base` has been checked, and holds one tensor under both names if its tables are tied."""
    config, (modules, skipped) = _read_config(folder / ADAPTER_CONFIG), _read_modules(folder, is_skipped)
    tensors, updates, replaced = dict(base), {}, set()
    for module, entries in modules.items():
        for role in ("weight", "bias"):
            if role in entries:
                tensors[name := shared_name(f"{module}.{role}")] = FoundTensor((entries.pop(role),))
                replaced.add(name)
    tables = {THEIR_EMBEDDING, THEIR_HEAD}
    if base[THEIR_EMBEDDING] == base[THEIR_HEAD] and len(replaced & tables) == 1:
        (name,) = replaced & tables
        is_a_copy = any(name.removesuffix(".weight").endswith(saved) for saved in config.modules_to_save)
        if config.ensure_weight_tying or not is_a_copy:
            tensors |= dict.fromkeys(tables, tensors[name])
    for module, entries in modules.items():
        if entries:
            updates[shared_name(f"{module}.weight")] = _update_of(module, entries, tensors, config)
    return Adapter(tensors, updates, skipped)


def _read_config(path: Path) -> _AdapterConfig:
    content = {key: value for key, value in read_json(path).items() if value is not None}
    try:
        config = _AdapterConfig.model_validate(content)
    except ValidationError as error:
        problem = describe_problems(error, _AdapterConfig)[-1]
        raise refuse(path, [f"{problem} Merge it with PEFT's merge_and_unload(), and export that."]) from None
    for key, value in content.items():
        if value and key not in _AdapterConfig.model_fields and key not in _IGNORED:
            raise InputError(
                f"{path}: {key} is set, which pteline does not implement. "
                "Merge the adapter with PEFT's merge_and_unload(), and export that."
            )
    return config


def _read_modules(
    folder: Path, is_skipped: Callable[[str], bool]
) -> tuple[dict[str, dict[str, TensorEntry]], list[str]]:
    path = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), folder / _WEIGHT_FILES[0])
    modules: dict[str, dict[str, TensorEntry]] = {}
    skipped = []
    for name, entry in entries_in(path).items():
        if is_skipped(in_base := shared_name(name.rpartition("base_model.model.")[2])):
            skipped.append(in_base)
            continue
        if not (match := _TENSOR.fullmatch(name)):
            raise InputError(f"{path}: pteline does not know the tensor {name}. Merge the adapter with PEFT.")
        if match["wrapper"] == ".original_module":
            continue  # the table as it was before its trained copy
        role = match["role"].replace("embedding_", "").removesuffix(".weight")
        modules.setdefault(match["module"], {})[role] = entry
    if not modules:
        raise InputError(f"{path} holds no tensors. Save the adapter again.")
    return modules, skipped


def _update_of(
    module: str, entries: dict[str, TensorEntry], tensors: Mapping[str, FoundTensor], config: _AdapterConfig
) -> LoraUpdate:
    path, name = next(iter(entries.values())).path, shared_name(f"{module}.weight")
    advice = "Give the model that the adapter was trained on as model.source."
    if name not in tensors or len(tensors[name].shape) != 2:
        raise InputError(f"{path} adapts {module}, which the base model does not have. {advice}")
    for role in ["lora_A", "lora_B", *(["lora_magnitude_vector"] if config.use_dora else [])]:
        if role not in entries:
            raise InputError(f"{path}: the tensor {module}.{role} is missing. Save the adapter again.")
    outputs, inputs = tensors[name].shape[:: -1 if name == THEIR_EMBEDDING else 1]
    rank = max((*entries["lora_A"].shape[:1], 1))
    shapes: dict[str, tuple[int, ...]] = {"lora_A": (rank, inputs), "lora_B": (outputs, rank)}
    shapes |= {"lora_magnitude_vector": (outputs,)} if config.use_dora else {}
    for role, entry in entries.items():
        if role not in shapes:
            raise InputError(f"{path}: pteline cannot merge {entry.name}. Merge the adapter with PEFT.")
        if entry.shape != shapes[role]:
            raise InputError(
                f"{path}: {entry.name} has shape {list(entry.shape)}, but the base needs {list(shapes[role])}. {advice}"
            )
        entry.check_numbers()
    alphas = (alpha for key, alpha in config.alpha_pattern.items() if re.match(rf"(.*\.)?({key.pattern})$", module))
    scaling = next(alphas, config.lora_alpha) / (rank**0.5 if config.use_rslora else rank)
    return LoraUpdate(entries["lora_A"], entries["lora_B"], scaling, entries.get("lora_magnitude_vector"))
