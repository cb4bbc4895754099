"""Tiny random checkpoints, made and saved by transformers."""

import copy
import json
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from pteline.backends.qnn.caches import cache_heads, cache_sizes
from pteline.backends.qnn.simulation import NpuLogits, no_rounding
from pteline.data.samples import text_source
from pteline.evaluation.logits import GraphLogits
from pteline.evaluation.metrics import Window
from pteline.ir.torch_operators import TorchOperators
from pteline.quant.encodings import CacheNorm, Encodings
from pteline.quant.methods.quarot import rotated
from pteline.quant.simulation import QuantizedModel

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
FOUR_BIT_GATES = {"max_kl": 0.3, "max_ppl_ratio": 1.35}
SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}


@cache
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=SHAPE["vocab_size"],
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([s for s in text_source([], "calibration").samples if isinstance(s, str)], trainer)
    return tokenizer.to_str()


def randomize(model, norm_mean=1.0):
    """The default init, with unit norms and zero biases, hides most mistakes."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(norm_mean, 0.3) if "norm" in name else parameter.normal_(0.0, 0.15)
        for name, tensor in model.state_dict().items():
            if name.endswith(("layer_scalar", "linear_attn.norm.weight")):
                tensor.uniform_(0.5, 1.0)
            elif name.endswith("A_log"):  # some heads remember far back
                tensor.uniform_(-4.0, 1.0)
            elif name.endswith("k_norm.weight") and "Gemma4" in type(model).__name__:  # it has no other scale
                tensor.mul_(len(tensor) ** -0.5)
    return model


def save_tiny(
    folder: Path, dtype=torch.float32, max_shard_size="1GB", adds_bos=False, model_type="llama", seed=0, **config
):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | config)))
    is_offset = model_type in ("gemma", "gemma2", "gemma3_text", "qwen3_5_text")
    randomize(model, 0.0 if is_offset else 1.0).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return save_tokenizer(folder, adds_bos)


def save_tokenizer(folder, adds_bos=False):
    tokenizer = Tokenizer.from_str(tokenizer_json())
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def teach(folder, cues, answer):
    """Makes the model say these tokens after any of the cues. Each token leads to the next, so none may come twice."""
    pairs = [*((cue, answer[0]) for cue in cues), *pairwise(answer)]
    assert len(dict(pairs)) == len(set(pairs))

    def change(tensors):
        for name, tensor in tensors.items():
            tensor.fill_(1) if "norm" in name else tensor.mul_(1 if "embed" in name else 0.1)
        for token, following in set(pairs):
            tensors["lm_head.weight"][following] += 2 * tensors["model.embed_tokens.weight"][token]

    edit_tensors(folder / "model.safetensors", change)


def write_config(folder, **targets):
    """Random weights take 4 bits badly, so those get limits of their own. Uniform logits would be at KL 0.7."""
    for name, target in targets.items():
        if "4w" in target.get("quantization", "" if target["backend"] == "qnn" else "4w"):
            targets[name] = target | FOUR_BIT_GATES
    config = {
        "name": "tiny",
        "model": {"source": "./checkpoint"},
        "calibration": {"tokens": 1024},
        "targets": targets,
    }
    (folder / "pteline.yaml").write_text(json.dumps(config))


def load_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def transformers_logits(folder, tokens):
    with torch.no_grad():
        return load_model(folder)(torch.tensor([tokens])).logits[0]


def our_logits(model, tokens, operators=TorchOperators):
    return GraphLogits(operators(model))(Window([*tokens, 0], 0))


def npu_logits(quantized, tokens, rounding=None):
    return NpuLogits(QuantizedModel(quantized), rounding)(Window([*tokens, 0], 0))


def float_npu_model(checkpoint, length, context, lookahead=None):
    """The NPU's graphs, in float."""
    model, norms = rotated(checkpoint.model()), {}
    for scope, size in [*cache_sizes(model.graph).items()][1:2] * (not checkpoint.spec.attn_logit_softcapping):
        scale = torch.rand(cache_heads(model.graph), size // 2, generator=torch.Generator().manual_seed(0))
        scale = scale.add(0.5).repeat(1, 2).flatten()
        for kind, center in (("k", scale.log()), ("v", scale.cos())):
            norms[f"{scope}.{kind}_cache"] = CacheNorm(center=center.tolist(), scale=scale.tolist())
    model.encodings = Encodings(outliers={"layers.0.mlp": [3, 40]}, cache_norms=norms)
    return NpuLogits(model, no_rounding).as_static(length, context, lookahead)


def kl(expected, actual):
    return float(torch.nn.functional.kl_div(actual.log_softmax(-1), expected.softmax(-1), reduction="batchmean"))


def sqnr_db(expected, actual):
    return float(10 * (expected.square().sum() / (expected - actual).square().sum()).log10())


def random_tokens(count, seed=1):
    return torch.randint(SHAPE["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path: Path, change):
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})
