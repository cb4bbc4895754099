"""Checkpoints of real models' shapes with random weights, written one layer at a time."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

_LLAMA_3, _SMOLLM2 = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolLM2-135M-Instruct"  # tokenizers with no gate
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def _shape(model_type: str, *sizes: int, **settings: object) -> dict:
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **settings}


SHAPES = {
    "8B": _shape(
        "llama",
        128256,
        4096,
        14336,
        32,
        32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_theta=5e5,
        rms_norm_eps=1e-5,
    ),
    "LFM2-350M": _shape("lfm2", 65536, 1024, 6656, 16, 16, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "Qwen3.5-0.8B": _shape(
        "qwen3_5_text",
        248320,
        1024,
        3584,
        24,
        8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Gemma-4-E2B": _shape(
        "gemma4_text",
        262144,
        1536,
        6144,
        35,
        8,
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    ),
}
# Embeddings are larger than what a layer adds, so that errors do not grow from layer to layer more than when trained.
# A table that is also the head would then always repeat its input, so it is smaller.
_DEVIATION, _EMBEDDING_DEVIATION, _TIED_DEVIATION, _QUIET = 0.01, 1.0, 0.02, 0.1


def write_random(name: str, folder: Path) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    source = _LLAMA_3 if SHAPES[name]["vocab_size"] >= SHAPES["8B"]["vocab_size"] else _SMOLLM2
    (tokenizer := AutoTokenizer.from_pretrained(source)).save_pretrained(folder)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model(**SHAPES[name], **ids, dtype="bfloat16")
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config).state_dict()
    if is_tied := config.tie_word_embeddings:
        del empty["lm_head.weight"]
    config.save_pretrained(folder)
    files, random = defaultdict(list), torch.Generator().manual_seed(0)
    for name in empty:
        files[".".join(name.split(".")[:3]) + ".safetensors"].append(name)

    def drawn(name: str) -> torch.Tensor:
        tensor, deviation = torch.empty(empty[name].shape, dtype=torch.bfloat16), _DEVIATION
        if tensor.dim() == 1:
            is_offset = config.model_type == "qwen3_5_text" and "linear_attn.norm" not in name
            is_quiet = config.model_type == "gemma4_text" and ("post_" in name or "k_norm" in name)
            return tensor.fill_(0 if is_offset else _QUIET if is_quiet else 1)
        if "embed_tokens" in name:
            deviation = _TIED_DEVIATION if is_tied else _EMBEDDING_DEVIATION
        return tensor.normal_(0, 0.3 if tensor.dim() == 3 else deviation, generator=random)

    for file, names in files.items():
        save_file({name: drawn(name) for name in names}, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
