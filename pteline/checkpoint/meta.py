"""Meta's `consolidated.*.pth` with `params.json`, and llama2.c's `stories*.pt`, as transformers would save them."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from pteline.checkpoint.tensor_files import TensorEntry, entries_in, saved_beside_tensors
from pteline.checkpoint.tensor_index import FoundTensor, unwrapped
from pteline.documents import describe_problems, read_json, refuse
from pteline.errors import InputError

PARAMS_FILE = "params.json"

_SHARD = re.compile(r"consolidated\.(\d\d)\.pth")
_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
# The tensors' shapes say more than the first three, and the others are for training or serving.
_IGNORED = ("hidden_dim", "multiple_of", "ffn_dim_multiplier", "dropout", "max_batch_size", "use_kv_cache")
# params.json does not say that Llama 3.2 1B and 3B stretch RoPE further. By width and layers:
_ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0}
_LLAMA_3_VOCABULARY = 128_000


class _Params(BaseModel):
    dim: PositiveInt
    n_layers: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: int = -1  # Llama 2 leaves it to the tokenizer
    norm_eps: PositiveFloat = 1e-5
    max_seq_len: PositiveInt | None = None
    rope_theta: PositiveFloat = 10000.0
    use_scaled_rope: bool = False
    rope_scale_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat = 4.0
    sliding_window: PositiveInt | None = None


def has_metas_names(weights: Path) -> bool:
    return any(unwrapped(name) == "tok_embeddings.weight" for name in entries_in(weights))


def read_meta(weights: Path, params_file: Path | None) -> tuple[dict[str, Any], dict[str, FoundTensor]]:
    """The content of a config.json, and the tensors."""
    params, shards = _read_params(weights, params_file), [entries_in(path) for path in _shards(weights)]
    head_dim = params.head_dim or params.dim // params.n_heads
    heads = {"q_proj": params.n_heads, "k_proj": params.n_kv_heads or params.n_heads}
    found = {}
    for stored_name in shards[0]:
        if any(
            stored_name not in shard or shard[stored_name].shape != shards[0][stored_name].shape for shard in shards
        ):
            raise InputError(f"{weights.parent}: the consolidated files differ on {stored_name}. Copy them again.")
        name = _their_name(unwrapped(stored_name))
        found[name] = _joined(name, [shard[stored_name] for shard in shards], params.dim, heads)

    def rows(name: str) -> int:
        return found[name].shape[0] if name in found and found[name].shape else 1

    vocabulary = params.vocab_size if params.vocab_size > 0 else rows("model.embed_tokens.weight")
    trained = 131072 if params.use_scaled_rope else 8192 if vocabulary >= _LLAMA_3_VOCABULARY else 4096
    config = {
        "model_type": "mistral" if params.sliding_window else "llama",
        "vocab_size": vocabulary,
        "hidden_size": params.dim,
        "intermediate_size": rows("model.layers.0.mlp.gate_proj.weight"),
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": heads["k_proj"],
        "head_dim": head_dim,
        "max_position_embeddings": params.max_seq_len or trained,
        "rms_norm_eps": params.norm_eps,
        "tie_word_embeddings": True,  # until the head is seen to differ
        "rope_parameters": {"rope_theta": params.rope_theta, **_rope_scaling(params)},
    }
    return config | ({"sliding_window": params.sliding_window} if params.sliding_window else {}), found


def _read_params(weights: Path, path: Path | None) -> _Params:
    inside = saved_beside_tensors(weights).get("model_args")
    if not path and not isinstance(inside, dict):
        raise InputError(f"{weights} has Meta's layout, but no {PARAMS_FILE} beside it. Give that as model.params.")
    content = (inside if isinstance(inside, dict) else {}) | (read_json(path) if path else {})
    if content.get("quantization_args"):
        raise InputError(f"{path}: this checkpoint is already quantized. Use the float checkpoint that it came from.")
    for key, value in content.items():
        if value and key not in _Params.model_fields and key not in _IGNORED:
            raise InputError(
                f"{path or weights}: {key} is set, but pteline does not implement it for Meta's layout. "
                "Use the model's Hugging Face checkpoint."
            )
    try:
        return _Params.model_validate({key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        raise refuse(path or weights, describe_problems(error, _Params)) from None


def _rope_scaling(params: _Params) -> dict[str, Any]:
    if not params.use_scaled_rope:
        return {"rope_type": "default"}
    return {
        "rope_type": "llama3",
        "factor": params.rope_scale_factor or _ROPE_FACTORS.get((params.dim, params.n_layers), 8.0),
        "low_freq_factor": 1.0,
        "high_freq_factor": params.high_freq_factor,
        "original_max_position_embeddings": 8192,
    }


def _shards(weights: Path) -> list[Path]:
    if not _SHARD.fullmatch(weights.name):
        return [weights]
    last = max(int(match[1]) for path in weights.parent.iterdir() if (match := _SHARD.fullmatch(path.name)))
    return [weights.with_name(f"consolidated.{number:02}.pth") for number in range(last + 1)]


def _their_name(name: str) -> str:
    layer, module, role = match.groups() if (match := re.fullmatch(r"(layers\.\d+\.)?(.+)\.(\w+)", name)) else [""] * 3
    return f"{'model.' + layer if layer else ''}{_NAMES[module]}.{role}" if module in _NAMES else name


def _joined(name: str, pieces: list[TensorEntry], width: int, heads: dict[str, int]) -> FoundTensor:
    """Each file has every norm whole, and a slice of every matrix."""
    if len(pieces[0].shape) != 2:
        return FoundTensor((pieces[0],))
    module = name.split(".")[-2] if "." in name else name
    by_columns = module in ("o_proj", "down_proj") or (module == "embed_tokens" and pieces[0].shape[1] != width)
    return FoundTensor(tuple(pieces), axis=int(by_columns and len(pieces) > 1), interleaved_heads=heads.get(module, 0))
