"""Every family and every form of checkpoint, as its own library saves it, with the logits that this library gives."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from tiny import edit_json, edit_tensors, load_model, randomize, save_tiny

WINDOW, CHUNK, CONTEXT = 12, 16, 64


@dataclass
class Row:
    # Fills a folder. Returns a config's `model`, less its default source, and the reference model.
    save: Callable
    # Each is a feature switched off in the spec, which must then no longer match.
    switches: list[dict] = field(default_factory=list)


def family(model_type, older_rope=None, **config):
    def save(folder):
        save_tiny(folder, model_type=model_type, **{"num_hidden_layers": 3} | config)
        if older_rope:
            edit_json(folder / "config.json", rope_parameters=None, layer_types=None, **older_rope)
        return {}, load_model(folder)

    return save


def rope(kind, theta=500.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {"short_factor": [1.0, 1.3, 1.7, 2.2, 3.0, 4.0], "long_factor": [9.0] * 6}
BIASED = {"attention_bias": True, "mlp_bias": True, "head_dim": 24}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 10, "sliding_window": WINDOW, "tie_word_embeddings": True}
# The start and the end of the real ones' patterns of layers.
LFM2 = {"num_hidden_layers": 4, "full_attn_idxs": [2], "intermediate_size": 130, "block_multiple_of": 32}
QWEN3_5 = {
    **{"num_hidden_layers": 4, "head_dim": 32, "tie_word_embeddings": True},
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_num_value_heads": 4, "linear_value_head_dim": 24},
}
GEMMA4 = {
    **{"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_key_value_heads": 1},
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    **{"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 3.0},
    **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512},
}
PLAIN_ROPE, NO_WINDOW = {"rope": {"rope_type": "default"}}, {"window": None}

FAMILIES = {
    "llama": Row(
        family("llama", **BIASED, rms_norm_eps=0.01, **rope("llama3", **LLAMA3)),
        [PLAIN_ROPE, {"qkv_bias": False}, {"output_bias": False}, {"mlp_bias": False}, {"rms_norm_eps": 1e-6}],
    ),
    "mistral": Row(
        family("mistral", sliding_window=WINDOW, **rope("linear", factor=4.0)),
        [NO_WINDOW, {"window": WINDOW + 1}, PLAIN_ROPE, {"rope": {"rope_theta": 10000.0}}],
    ),
    "qwen2": Row(
        family(
            "qwen2",
            {"rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}},
            use_sliding_window=True,
            sliding_window=CHUNK + 4,
            max_window_layers=1,
        ),
        [NO_WINDOW, {"window": CHUNK + 4}, PLAIN_ROPE, {"rope": {"attention_factor": 1.0}}, {"qkv_bias": False}],
    ),
    "qwen3": Row(
        family("qwen3", head_dim=24, tie_word_embeddings=True, **rope("yarn", **YARN, truncate=False, beta_fast=8)),
        [{"qk_norm": False}, {"rope": {"truncate": True}}, {"rope": {"beta_fast": 32.0}}],
    ),
    "phi3": Row(
        family(
            "phi3",
            original_max_position_embeddings=256,
            sliding_window=CHUNK + 4,
            **rope("longrope", partial_rotary_factor=0.75, **LONGROPE),
        ),
        [PLAIN_ROPE, {"rope": {"attention_factor": 1.0}}, {"rope": {"rotary_dim": 16, "rope_type": "default"}}],
    ),
    "granite": Row(
        family(
            "granite",
            embedding_multiplier=6.0,
            residual_multiplier=0.4,
            attention_multiplier=0.1,
            logits_scaling=2.0,
            **BIASED,
            tie_word_embeddings=True,
        ),
        [
            {"embedding_multiplier": 1},
            {"residual_multiplier": 1},
            {"attention_multiplier": None},
            {"logits_scaling": 1},
        ],
    ),
    "smollm3": Row(
        family("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=WINDOW),
        [{"rope": "of the first layer"}, NO_WINDOW],
    ),
    "gemma": Row(
        family("gemma", head_dim=24, num_key_value_heads=1, hidden_act="gelu"),
        [{"activation": "silu"}, {"norm_offset": 0}, {"embedding_multiplier": 1}],
    ),
    "gemma2": Row(
        family("gemma2", attn_logit_softcapping=4.0, final_logit_softcapping=3.0, **GEMMA),
        [{"attn_logit_softcapping": None}, {"final_logit_softcapping": None}, {"post_norms": False}, NO_WINDOW],
    ),
    "gemma3_text": Row(
        family(
            "gemma3_text",
            {
                "rope_theta": 5000,
                "rope_local_base_freq": 100,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
            **GEMMA,
        ),
        [{"rope": "of the first layer"}, PLAIN_ROPE, {"qk_norm": False}, {"attention_multiplier": None}, NO_WINDOW],
    ),
    "lfm2": Row(
        family("lfm2", **LFM2, conv_bias=True, conv_L_cache=4, norm_eps=0.01),
        [{"qk_norm": False}, {"rms_norm_eps": 1e-5}, {"layer_settings": {"conv_L_cache": 4, "conv_bias": 0}}],
    ),
    "qwen3_5_text": Row(
        family("qwen3_5_text", **QWEN3_5, attention_bias=True), [{"norm_offset": 0}, {"qk_norm": False}]
    ),
    "gemma4_text": Row(
        family("gemma4_text", **GEMMA4),
        [
            {"value_norm": None},
            {"layer_scalar": None},
            {"final_logit_softcapping": None},
            {"attention_multiplier": None},
            NO_WINDOW,
        ],
    ),
}


def switched_off(spec, switch):
    def of_layer(layer):
        if "window" in switch:
            return layer.model_copy(update=switch)
        if isinstance(switch["rope"], str):
            return layer.model_copy(update={"rope": spec.attention[0].rope})
        return layer.model_copy(update={"rope": layer.rope.model_copy(update=switch["rope"])})

    is_by_layer = switch.keys() & {"window", "rope"}
    return spec.model_copy(update={"attention": list(map(of_layer, spec.attention))} if is_by_layer else switch)


def pickled(folder, shards=1, **options):
    state = load_model(save_tiny(folder, tie_word_embeddings=True, dtype=torch.float16)).half().state_dict()
    (folder / "model.safetensors").unlink()
    names = (
        ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n:05}-of-{shards:05}.bin" for n in range(shards)]
    )
    weight_map = {key: names[number % shards] for number, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if weight_map[key] == name}, folder / name, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return {}, load_model(folder)


def untied_against_its_config(folder):
    edit_json(save_tiny(folder) / "config.json", tie_word_embeddings=True)
    return {}, load_model(folder)


def table_stored_as_the_head(folder):
    edit_json(save_tiny(folder) / "config.json", tie_word_embeddings=True)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("model.embed_tokens.weight"))
    return {}, load_model(folder)


def in_metas_layout(folder, **arguments):
    """ExecuTorch's own Llama reads this layout, so it is the reference. Its wheel has no converter that imports."""
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    save_tiny(folder)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).unlink()
    params = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32, "vocab_size": 512} | arguments
    model = randomize(construct_transformer(ModelArgs(**params, hidden_dim=96, generate_full_logits=True))).eval()
    return params, model


def metas(folder, shards=1, **arguments):
    params, model = in_metas_layout(folder, **arguments)
    model.bfloat16().float()
    model.rope = type(model.rope)(model.params)  # its tables were rounded too
    for layer in model.layers:
        layer.attention.rope = model.rope
    for number in range(shards):
        state = {}
        for name, tensor in model.state_dict().items():
            axis = 1 if name.endswith(("wo.weight", "w2.weight", "tok_embeddings.weight")) else 0
            state[name] = (tensor.chunk(shards, axis)[number] if tensor.dim() == 2 else tensor).bfloat16().contiguous()
        torch.save(state | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{number:02}.pth")
    (folder / "params.json").write_text(json.dumps(params | {"vocab_size": -1, "norm_eps": 1e-5}))
    return {}, model


def stories(folder):
    params, model = in_metas_layout(folder, max_seq_len=256)
    model.output.weight = model.tok_embeddings.weight
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    beside = {"model_args": params | {"dropout": 0.1}, "iter_num": 9, "best_val_loss": torch.tensor(1.0), "config": {}}
    torch.save({"model": state, **beside}, folder / "stories1M.pt")
    return {"source": str(folder / "stories1M.pt")}, model


def adapted(folder, base=None, new_tokens=0, is_source=False, safetensors=True, **settings):
    """The reference is the adapter as PEFT loads and runs it, unmerged."""
    from peft import LoraConfig, PeftModel, get_peft_model

    def base_model():
        model = load_model(folder)
        model.resize_token_embeddings(512 + new_tokens if new_tokens else None, mean_resizing=False)
        return model

    save_tiny(folder, **base or {})
    model = get_peft_model(base_model(), LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings))
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(adapter := folder.parent / "my lora", safe_serialization=safetensors)
    return {"source" if is_source else "adapter": str(adapter)}, PeftModel.from_pretrained(base_model(), adapter)


TIED = {"tie_word_embeddings": True}
FORMS = {
    "bf16, tied, padded": Row(family("llama", dtype=torch.bfloat16, vocab_size=576, num_hidden_layers=2, **TIED)),
    "fp16 in several files": Row(family("llama", dtype=torch.float16, max_shard_size="60KB", num_hidden_layers=2)),
    "untied against its config": Row(untied_against_its_config),
    "table stored as the head": Row(table_stored_as_the_head),
    "pytorch_model.bin, before torch 1.6": Row(partial(pickled, _use_new_zipfile_serialization=False)),
    "pytorch_model.bin in several files": Row(partial(pickled, shards=3)),
    "Meta, scaled RoPE": Row(partial(metas, use_scaled_rope=True, rope_theta=5e5), [PLAIN_ROPE]),
    "Meta in two files": Row(partial(metas, shards=2)),
    "llama2.c": Row(stories),
    "LoRA on bf16, by patterns": Row(
        partial(
            adapted,
            base={"dtype": torch.bfloat16},
            target_modules="all-linear",
            rank_pattern={"v_proj": 2},
            alpha_pattern={r"layers\.1\.mlp\.up_proj": 20},
        )
    ),
    "rsLoRA as the source, pickled": Row(partial(adapted, use_rslora=True, is_source=True, safetensors=False)),
    "DoRA, also on a tied embedding": Row(
        partial(adapted, base=TIED, use_dora=True, target_modules=["k_proj", "down_proj", "embed_tokens"])
    ),
    "modules_to_save with new tokens": Row(
        partial(adapted, base=TIED, new_tokens=64, modules_to_save=["embed_tokens", "lm_head", "input_layernorm"])
    ),
    "modules_to_save with one of two tied tables": Row(partial(adapted, base=TIED, modules_to_save=["lm_head"])),
    **{
        f"LoRA on {kind}": Row(partial(adapted, base={"model_type": kind, **shape}, target_modules="all-linear"))
        for kind, shape in (("lfm2", LFM2), ("qwen3_5_text", QWEN3_5), ("gemma4_text", GEMMA4))
    },
    "Gemma 4 with values from keys": Row(
        family(
            "gemma4_text",
            **GEMMA4 | {"hidden_size_per_layer_input": 0},
            attention_k_eq_v=True,
            num_global_key_value_heads=2,
        )
    ),
    "LoRA on fused projections": Row(
        partial(adapted, base={"model_type": "phi3"}, target_modules=["qkv_proj", "gate_up_proj"])
    ),
}
ROWS = FAMILIES | FORMS


def logits_of(model, tokens):
    with torch.no_grad():
        result = model.eval()(torch.tensor([tokens]))
    return getattr(result, "logits", result)[0]
