"""The first rung: the checkpoint in transformers' own code, in float32, with one layer in memory at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pteline.checkpoint.encoder_config import transformers_config
from pteline.checkpoint.names import THEIR_HEAD
from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.whole_reference import WholeModel
from pteline.model.decoder import Linear, SoftCap, Weights, with_media
from pteline.quant.windows import WINDOWS_FILE, Windows

REFERENCE_FILE = "reference.safetensors"
_CHUNK = 2048  # tokens; its masks and scores grow with the square of one call


@torch.no_grad()
def reference_states(
    checkpoint: Checkpoint,
    windows: list[list[int]],
    on_layer: Callable[[int, int], None] = lambda done, total: None,
    rows: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """For each window, the head's input [tokens, hidden]: far smaller than the logits that follow from it."""
    if checkpoint.spec.traced:
        return WholeModel(checkpoint, dtype).states(windows, on_layer)
    model = _streamed_model(checkpoint, on_layer, dtype)
    # Padding at the end cannot reach earlier positions.
    longest = max(map(len, windows))
    batch = torch.tensor([window + [0] * (longest - len(window)) for window in windows])
    cache, chunks = None, list[Tensor]()
    for x in with_media(model.embed_tokens, batch, rows).split(_CHUNK, 1):
        step = model(inputs_embeds=x, past_key_values=cache, use_cache=longest > _CHUNK)
        cache, chunks = step.past_key_values, [*chunks, step.last_hidden_state]
    states = torch.cat(chunks, 1)
    return [state[: len(window)].clone() for state, window in zip(states, windows, strict=True)]


@torch.no_grad()
def greedy_answers(
    checkpoint: Checkpoint,
    prompts: list[list[int]],
    count: int,
    stop_texts: Sequence[str] = (),
    rows: Tensor | None = None,
) -> list[list[int]]:
    """Up to `count` tokens for each prompt, without the stop token. They go together, since each step reads it all."""
    if checkpoint.spec.traced:
        return list(map(partial(WholeModel(checkpoint).answer, count=count, stop_texts=stop_texts), prompts))
    model, head, tokenizer = _streamed_model(checkpoint), reference_head(checkpoint), checkpoint.tokenizer()
    longest, cache = max(map(len, prompts)), None
    tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    answers, unfinished = [list[int]() for _ in prompts], set(range(len(prompts)))
    for _ in range(count):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        x = with_media(model.embed_tokens, tokens, rows)
        step = model(
            inputs_embeds=x, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
        )
        tokens = head(step.last_hidden_state[:, -1:])[..., : tokenizer.size].argmax(-1)
        mask, cache = torch.cat([mask, torch.ones_like(tokens)], 1), step.past_key_values
        for row in sorted(unfinished):
            has_ended = int(tokens[row]) in tokenizer.settings.stop_ids
            answers[row] += [] if has_ended else [int(tokens[row])]
            if has_ended or any(text in tokenizer.decode(answers[row]) for text in stop_texts):
                unfinished.remove(row)
        if not unfinished:
            break
    return answers


def _streamed_model(
    checkpoint: Checkpoint,
    on_layer: Callable[[int, int], None] = lambda done, total: None,
    dtype: torch.dtype = torch.float32,
) -> Any:
    from transformers import AutoModel

    config = transformers_config(checkpoint.config | {"pad_token_id": None})
    config = config.text_config if checkpoint.spec.encoder else config
    config.pad_token_id = None
    attention = "eager" if checkpoint.spec.attn_logit_softcapping else "sdpa"  # the second drops the cap
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()
    # Buffers are computed, not loaded.
    model.rotary_emb = type(model.rotary_emb)(config)
    if hasattr(model.embed_tokens, "embed_scale"):
        model.embed_tokens.embed_scale = torch.tensor(model.embed_tokens.scalar_embed_scale)
    weights = checkpoint.their_weights()
    stream(model.embed_tokens, weights, "model.embed_tokens.", dtype)
    stream(model.norm, weights, "model.norm.", dtype)
    for index, layer in enumerate(model.layers):
        stream(layer, weights, f"model.layers.{index}.", dtype)
        layer.register_forward_hook(lambda *_, done=index + 1: on_layer(done, len(model.layers)))
    return model


def stream(module: nn.Module, weights: Weights, prefix: str, dtype: torch.dtype = torch.float32) -> None:
    """From now on the module has its weights only while it runs."""
    empty = module.state_dict()

    def load(*_: Any) -> None:
        module.load_state_dict({name: weights[prefix + name].to(dtype) for name in empty}, assign=True)

    def unload(*_: Any) -> None:
        module.load_state_dict(empty, assign=True)

    module.register_forward_pre_hook(load)
    module.register_forward_hook(unload)


def read_reference(folder: Path) -> tuple[list[list[int]], list[Tensor]]:
    """The validation windows that calibrate stored, and transformers' final states for them."""
    windows, states = Windows.read(folder / WINDOWS_FILE).windows, load_file(folder / REFERENCE_FILE)
    return windows, [states[str(index)] for index in range(len(windows))]


def reference_head(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
    if checkpoint.spec.traced:
        return WholeModel(checkpoint, dtype).head
    spec, head = checkpoint.spec, Linear(checkpoint.their_weights()[THEIR_HEAD].to(dtype))
    cap = SoftCap(spec.final_logit_softcapping) if spec.final_logit_softcapping else nn.Identity()
    return lambda states: cap(head(states) / spec.logits_scaling)
