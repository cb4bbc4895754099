"""A model that has no decoder of ours, in transformers' own code. This holds all of it in memory."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pteline.checkpoint.tensor_index import FoundTensor
from pteline.errors import InputError
from pteline.ir.graph import Part
from pteline.model.spec import EMBEDDING, HEAD, Attention, ModelSpec, layer_name
from pteline.model.their_config import quiet_imports, transformers_config

if TYPE_CHECKING:
    from torch import Tensor

_IN_LAYER = re.compile(r"(?:\w+\.)+?(\d+)\.(.+)")
_UNLIMITED_CONTEXT = 2048  # with ALiBi, a config may name none
# Old checkpoints carry masks and frequencies, which follow from the config.
_DERIVED = re.compile(r".*(\.(attn|attention)\.bias|masked_bias|causal_mask|inv_freq)")


def is_decoder(model_type: object) -> bool:
    from transformers.models.auto import modeling_auto as auto

    others = {*auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    return isinstance(model_type, str) and model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - others


def traced_spec(content: dict[str, Any], path: Path) -> ModelSpec:
    import torch

    try:
        config = transformers_config(content)
        if config.get_text_config() is not config:
            raise ValueError("it has more than a decoder of text")
        with quiet_imports(), torch.device("meta"):
            model = _class_of(config)(config)
        hidden, heads, count = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    except Exception as error:  # each config class has its own checks
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path}: pteline cannot trace this {content['model_type']} ({reason}). Use another model."
        ) from None
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    blocks = _blocks(model, count)
    return ModelSpec(
        model_type=config.model_type,
        vocab_size=len(head),
        hidden_size=hidden,
        intermediate_size=max(part.shape[-1] for part in blocks[layer_name(0)]),
        num_hidden_layers=count,
        num_attention_heads=heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=hidden // heads,
        max_position_embeddings=next(filter(None, limits), _UNLIMITED_CONTEXT),
        rms_norm_eps=0,
        tie_word_embeddings=embedding is head,
        attention=[Attention(rope=None, window=None)] * count,
        traced=blocks,
    )


def linears_of(model: Any) -> dict[str, Any]:
    """By our names, which are those that recipes match."""
    import torch
    from transformers.pytorch_utils import Conv1D

    modules = {path: each for path, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    return {HEAD if each is model.get_output_embeddings() else _name_of(path): each for path, each in modules.items()}


def _name_of(path: str) -> str:
    inside = _IN_LAYER.fullmatch(path)
    return f"{layer_name(int(inside[1]))}.{inside[2]}" if inside else ".".join(path.split(".")[1:] or [path])


def _blocks(model: Any, count: int) -> dict[str, list[Part]]:
    table, linears = model.get_input_embeddings().weight, linears_of(model)
    parts = [Part(EMBEDDING, "embedding", tuple(table.shape))]
    for name, linear in linears.items():
        shape = tuple(linear.weight.shape)[:: 1 if hasattr(linear, "in_features") else -1]
        parts.append(Part(name, "linear", shape, linear.bias is not None))
    counted = {id(table), *(id(tensor) for linear in linears.values() for tensor in linear.parameters())}
    others = ((path, tensor) for path, tensor in model.named_parameters() if id(tensor) not in counted)
    parts += [Part(_name_of(path), "constant", tuple(tensor.shape)) for path, tensor in others]
    blocks: dict[str, list[Part]] = {name: [] for name in (EMBEDDING, *map(layer_name, range(count)), HEAD)}
    for part in parts:
        blocks.get(".".join(part.name.split(".")[:2]), blocks[EMBEDDING]).append(part)
    return blocks


def checked_for_tracing(
    found: Mapping[str, FoundTensor], content: dict[str, Any], weights: Path
) -> dict[str, FoundTensor]:
    """Transformers loads tensors of these shapes that take no memory, and says what it lacks or leaves."""
    import torch

    found = {name: tensor for name, tensor in found.items() if not _DERIVED.fullmatch(name)}
    for tensor in found.values():
        tensor.pieces[0].check_numbers()
    _, told = _loaded(content, {name: torch.zeros(()).expand(tensor.shape) for name, tensor in found.items()})
    kinds = {"missing_keys": "is missing", "mismatched_keys": "has another shape", "unexpected_keys": "has no place"}
    for kind, problem in kinds.items():
        if names := sorted(each if isinstance(each, str) else each[0] for each in told[kind]):
            raise InputError(
                f"{weights}: the tensor {names[0]} {problem}. Use the config.json that was saved with these weights."
            )
    return found


def their_model(content: dict[str, Any], tensors: Mapping[str, "Tensor"]) -> Any:
    """In float32."""
    return _loaded(content, {name: tensor.float() for name, tensor in tensors.items()})[0].eval().requires_grad_(False)


def _class_of(config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _loaded(content: dict[str, Any], tensors: dict[str, "Tensor"]) -> tuple[Any, dict[str, Any]]:
    import torch
    from transformers import logging

    config = transformers_config(content)
    logging.disable_progress_bar()
    # The fused operator would drop a soft cap unseen.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    options = {"attn_implementation": attention, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with quiet_imports():
        return _class_of(config).from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, **options
        )
