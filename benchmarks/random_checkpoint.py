"""A checkpoint of Llama-3-8B's shape with random weights, written one layer at a time."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # it has Llama 3's vocabulary, and no gate
_SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
}
# Embeddings are larger than what a layer adds, so that errors do not grow from layer to layer more than when trained.
_DEVIATION, _EMBEDDING_DEVIATION = 0.01, 1.0


def write_random_8b(folder: Path) -> Path:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    (tokenizer := AutoTokenizer.from_pretrained(_TOKENIZER)).save_pretrained(folder)
    config = LlamaConfig(**_SHAPE, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, dtype="bfloat16")
    with torch.device("meta"):
        empty = LlamaForCausalLM(config).state_dict()
    config.save_pretrained(folder)
    files, random = defaultdict(list), torch.Generator().manual_seed(0)
    for name in empty:
        files[".".join(name.split(".")[:3]) + ".safetensors"].append(name)

    def drawn(name: str) -> torch.Tensor:
        deviation = _EMBEDDING_DEVIATION if "embed_tokens" in name else _DEVIATION
        tensor = torch.ones(empty[name].shape)
        return (tensor if tensor.dim() == 1 else tensor.normal_(0, deviation, generator=random)).bfloat16()

    for file, names in files.items():
        save_file({name: drawn(name) for name in names}, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
