"""A Hugging Face Llama checkpoint in the form that ExecuTorch's scripts read.

The wheel lacks the `params` files and its weight converters need torchtune, so both are made here.
"""

import json
from pathlib import Path

_LAYER_NAMES = {
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def write_meta_checkpoint(checkpoint: Path, folder: Path) -> dict:
    """Write `weights.pth` and `params.json` in `folder`, and return the Hugging Face config."""
    config = json.loads((checkpoint / "config.json").read_text())
    folder.mkdir(parents=True, exist_ok=True)
    _convert_weights(checkpoint, config, folder / "weights.pth")
    params = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "n_layers": config["num_hidden_layers"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": float(config["rope_theta"]),
        "vocab_size": config["vocab_size"],
    }
    (folder / "params.json").write_text(json.dumps(params))
    return config


def _convert_weights(checkpoint: Path, config: dict, destination: Path) -> None:
    import torch
    from safetensors.torch import load_file

    source = load_file(checkpoint / "model.safetensors")
    embedding = source["model.embed_tokens.weight"]
    converted = {
        "tok_embeddings.weight": embedding,
        "norm.weight": source["model.norm.weight"],
        "output.weight": source.get("lm_head.weight", embedding),
    }
    rotated_heads = {"attention.wq": config["num_attention_heads"], "attention.wk": config["num_key_value_heads"]}
    for layer in range(config["num_hidden_layers"]):
        for theirs, metas in _LAYER_NAMES.items():
            weight = source[f"model.layers.{layer}.{theirs}.weight"]
            if metas in rotated_heads:
                # Meta's RoPE pairs neighbouring channels; Hugging Face's pairs the two halves of a head.
                halves = weight.view(rotated_heads[metas], 2, -1, weight.shape[1])
                weight = halves.transpose(1, 2).reshape(weight.shape)
            converted[f"layers.{layer}.{metas}.weight"] = weight
    torch.save(converted, destination)
