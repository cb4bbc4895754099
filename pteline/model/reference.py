"""The checkpoint in transformers' own code, which everything is scored against."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pteline.checkpoint.names import THEIR_HEAD
from pteline.ir.devices import WeightsOn, best_device
from pteline.ir.model import Weights
from pteline.ir.streaming import OnBlock
from pteline.ir.torch_operators import softcap, with_media
from pteline.model.graphs import HELD_BYTES
from pteline.model.reader import Checkpoint
from pteline.model.their_config import transformers_config
from pteline.model.trace.reference import WholeReference

_CHUNK = 2048  # tokens; its masks and scores grow with the square of one call


def reference_of(
    checkpoint: Checkpoint, rows: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> "StreamedReference | WholeReference":
    """`rows` are what negative tokens stand for."""
    return WholeReference(checkpoint, dtype) if checkpoint.spec.traced else StreamedReference(checkpoint, rows, dtype)


class StreamedReference:
    """It has one layer in memory at a time."""

    def __init__(self, checkpoint: Checkpoint, rows: Tensor | None, dtype: torch.dtype) -> None:
        self._checkpoint, self._rows, self._dtype = checkpoint, rows, dtype
        self._device = best_device()  # of the layers; the two tables stay on the CPU

    @torch.no_grad()
    def states(self, windows: list[list[int]], on_block: OnBlock | None = None) -> list[Tensor]:
        """Return the head's input [tokens, hidden] for each window, which is far smaller than its logits."""
        model, longest = self._model(on_block), max(map(len, windows))
        # Padding at the end cannot reach earlier positions.
        batch = torch.tensor([window + [0] * (longest - len(window)) for window in windows])
        cache, chunks = None, list[Tensor]()
        for tokens in batch.split(_CHUNK, 1):
            step = model(**self._embedded(model, tokens), past_key_values=cache, use_cache=longest > _CHUNK)
            cache, chunks = step.past_key_values, [*chunks, step.last_hidden_state.cpu()]
        return [state[: len(window)].clone() for state, window in zip(torch.cat(chunks, 1), windows, strict=True)]

    def head(self, states: Tensor) -> Tensor:
        spec = self._checkpoint.spec
        logits = nn.functional.linear(states, self._table) / spec.logits_scaling
        return softcap(logits, spec.final_logit_softcapping) if spec.final_logit_softcapping else logits

    @torch.no_grad()
    def answers(self, prompts: list[list[int]], counts: list[int], stop_texts: Sequence[str] = ()) -> list[list[int]]:
        """Return up to its count of greedy tokens for each prompt, without the stop token."""
        model, tokenizer = self._model(held_bytes=HELD_BYTES), self._checkpoint.tokenizer()
        # They go together, since each step reads every weight.
        longest, cache = max(map(len, prompts)), None
        tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        answers, unfinished = [list[int]() for _ in prompts], set(range(len(prompts)))
        for _ in range(max(counts)):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            placed = {"attention_mask": mask.to(self._device), "position_ids": positions.to(self._device)}
            step = model(**self._embedded(model, tokens), **placed, past_key_values=cache, use_cache=True)
            tokens = self.head(step.last_hidden_state[:, -1:].cpu())[..., : tokenizer.size].argmax(-1)
            mask, cache = torch.cat([mask, torch.ones_like(tokens)], 1), step.past_key_values
            for row in sorted(unfinished):
                has_ended = int(tokens[row]) in tokenizer.settings.stop_ids
                answers[row] += [] if has_ended else [int(tokens[row])]
                has_ended |= len(answers[row]) == counts[row]
                if has_ended or any(text in tokenizer.decode(answers[row]) for text in stop_texts):
                    unfinished.remove(row)
            if not unfinished:
                break
        return answers

    @cached_property
    def _table(self) -> Tensor:
        return self._checkpoint.their_weights()[THEIR_HEAD].to(self._dtype)

    def _embedded(self, model: Any, tokens: Tensor) -> dict[str, Tensor]:
        inputs = {"inputs_embeds": with_media(model.embed_tokens(tokens.clamp(min=0)), tokens, self._rows)}
        if hasattr(model, "embed_tokens_per_layer"):
            inputs["per_layer_inputs"] = model.get_per_layer_inputs(tokens, None)
        return {name: x.to(self._device) for name, x in inputs.items()}

    def _model(self, on_block: OnBlock | None = None, held_bytes: int = 0) -> Any:
        """The first weights, up to `held_bytes`, are read only once."""
        from transformers import AutoModel

        spec, weights = self._checkpoint.spec, self._checkpoint.their_weights()
        config = transformers_config(self._checkpoint.config | {"pad_token_id": None})
        config = config.text_config if spec.encoder else config
        config.pad_token_id = None
        attention = "eager" if spec.attn_logit_softcapping else "sdpa"  # the second drops the cap
        with torch.device("meta"):
            model = AutoModel.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()
        # Buffers are computed, not loaded.
        model.rotary_emb = type(model.rotary_emb)(config).to(self._device)
        tables, weights = weights, WeightsOn(self._device, weights)
        for name, module in model.named_children():
            if isinstance(module, nn.Embedding):
                _stream_rows(module, tables, f"model.{name}.weight", self._dtype)
            elif name not in ("layers", "rotary_emb"):
                stream(module, weights, f"model.{name}.", self._dtype)
        for index, layer in enumerate(model.layers):
            held_bytes -= self._dtype.itemsize * sum(each.numel() for each in layer.parameters())
            stream(layer, weights, f"model.layers.{index}.", self._dtype, keeps=held_bytes >= 0)
            if on_block:
                layer.register_forward_hook(lambda *_, done=index + 1: on_block(done, len(model.layers)))
        return model


def _stream_rows(table: Any, weights: Weights, name: str, dtype: torch.dtype) -> None:
    """From now on the table has only the rows that a call looks up. The whole of one can take ten gigabytes."""
    if hasattr(table, "embed_scale"):
        table.embed_scale = torch.tensor(table.scalar_embed_scale)

    def load(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        rows, places = arguments[0].unique(return_inverse=True)
        table.weight = nn.Parameter(weights[name][rows].to(dtype))
        return places

    table.register_forward_pre_hook(load)


def stream(
    module: nn.Module, weights: Weights, prefix: str, dtype: torch.dtype = torch.float32, keeps: bool = False
) -> None:
    """From now on the module has its weights only while it runs, unless it `keeps` them."""
    empty = module.state_dict()

    def load(*_: Any) -> None:
        module.load_state_dict({name: weights[prefix + name].to(dtype) for name in empty}, assign=True)

    def unload(*_: Any) -> None:
        module.load_state_dict(empty, assign=True)

    if keeps:
        load()
    else:
        module.register_forward_pre_hook(load)
        module.register_forward_hook(unload)
