"""Transformers' own code for a traced model, which is held whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pteline.ir.streaming import OnBlock
from pteline.model.reader import Checkpoint
from pteline.model.trace.loading import their_model


def whole_model(checkpoint: Checkpoint) -> Any:
    weights = checkpoint.their_weights()
    return their_model(checkpoint.config, {name: weights[name] for name in checkpoint.tensors})


class WholeReference:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._model, self._tokenizer = whole_model(checkpoint).to(dtype), checkpoint.tokenizer()

    @torch.no_grad()
    def states(self, windows: list[list[int]], on_block: OnBlock | None = None) -> list[Tensor]:
        states = []

        def keep(_: object, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][0].clone())
            return inputs[0][:, :1]

        with self._model.get_output_embeddings().register_forward_pre_hook(keep):
            for window in windows:
                self._model(torch.tensor([window]), use_cache=False)
                if on_block:
                    on_block(len(states), len(windows))
        return states

    @torch.no_grad()
    def head(self, states: Tensor) -> Tensor:
        """With whatever the model does to its logits after the head."""
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
            return self._model(torch.zeros(1, 1, dtype=torch.int64), use_cache=False).logits[0]

    @torch.no_grad()
    def answers(self, prompts: list[list[int]], counts: list[int], stop_texts: Sequence[str] = ()) -> list[list[int]]:
        return [self._answer(prompt, count, stop_texts) for prompt, count in zip(prompts, counts, strict=True)]

    def _answer(self, prompt: list[int], count: int, stop_texts: Sequence[str]) -> list[int]:
        tokenizer, answer, cache = self._tokenizer, list[int](), None
        while len(answer) < count and not any(text in tokenizer.decode(answer) for text in stop_texts):
            step = self._model(torch.tensor([answer[-1:] or prompt]), past_key_values=cache, use_cache=True)
            token, cache = int(step.logits[0, -1, : tokenizer.size].argmax()), step.past_key_values
            if token in tokenizer.settings.stop_ids:
                break
            answer.append(token)
        return answer
