"""Tiny random models of the families that are traced from transformers, and of some that have a decoder of ours."""

import copy

import torch

from tiny import SHAPE, randomize, save_tokenizer, write_config

CONTEXT = 64
_TOKENS = {name: SHAPE[name] for name in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
_PLAIN = _TOKENS | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LONG = _PLAIN | {"max_position_embeddings": 128}
_WIDE = _LONG | {"intermediate_size": 96}
_GROUPED = _WIDE | {"num_key_value_heads": 2}

# Each has its model_type, its config, and the KV heads, window and ALiBi that the pass must find in each layer.
ROWS = {
    "bloom": ("bloom", _PLAIN, (4, None, True)),
    "falcon": ("falcon", _LONG | {"multi_query": True}, (1, None, False)),
    "falcon-grouped": ("falcon", _LONG | {"new_decoder_architecture": True, "num_kv_heads": 2}, (2, None, False)),
    "falcon-alibi": ("falcon", _LONG | {"alibi": True, "multi_query": False, "parallel_attn": False}, (4, None, True)),
    "starcoder2": ("starcoder2", _GROUPED | {"sliding_window": 12}, (2, 12, False)),
    "gptj": ("gptj", _LONG | {"rotary_dim": 8}, (4, None, False)),
    "stablelm": ("stablelm", _GROUPED, (2, None, False)),
    "llama": ("llama", _GROUPED, (2, None, False)),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 12}, (2, 12, False)),
    "mpt": ("mpt", _PLAIN | {"max_seq_len": 128}, (4, None, True)),
    "opt": ("opt", _LONG | {"ffn_dim": 96, "word_embed_proj_dim": 32, "pad_token_id": 1}, (4, None, False)),
    "phi": ("phi", _WIDE, (4, None, False)),
    "gpt2": ("gpt2", _LONG | {"scale_attn_by_inverse_layer_idx": True}, (4, None, False)),
    "gpt_neox": ("gpt_neox", _WIDE, (4, None, False)),
    "qwen2": ("qwen2", _GROUPED, (2, None, False)),
    "gemma": ("gemma", _WIDE | {"num_key_value_heads": 1, "head_dim": 32}, (1, None, False)),
    "olmo": ("olmo", _GROUPED | {"clip_qkv": 1.5}, (2, None, False)),
}


def new_model(row, attention=None, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, config, _ = ROWS[row]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(config | changes))
    model = randomize(AutoModelForCausalLM.from_config(config, attn_implementation=attention))
    with torch.no_grad():
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.LayerNorm)):
            norm.weight.normal_(1.0, 0.3)
    return model.eval().requires_grad_(False)


def save_traced(folder, row, **targets):
    """A checkpoint and a config."""
    (model := new_model(row, "eager")).save_pretrained(folder / "checkpoint")
    save_tokenizer(folder / "checkpoint")
    write_config(folder, **targets)
    return model
