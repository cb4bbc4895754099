"""The first rung for a traced model: transformers' own, whole."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint


class WholeModel:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> None:
        self._model, self._tokenizer = checkpoint.their_model().to(dtype), checkpoint.tokenizer()

    def states(self, windows: list[list[int]], on_window: Callable[[int, int], None]) -> list[Tensor]:
        """The head's inputs."""
        states = []

        def keep(_: object, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][0].clone())
            return inputs[0][:, :1]

        with self._model.get_output_embeddings().register_forward_pre_hook(keep):
            for window in windows:
                self._model(torch.tensor([window]), use_cache=False)
                on_window(len(states), len(windows))
        return states

    def head(self, states: Tensor) -> Tensor:
        """With whatever the model does to its logits after the head."""
        with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: states[None]):
            return self._model(torch.zeros(1, 1, dtype=torch.int64), use_cache=False).logits[0]

    def answer(self, prompt: list[int], count: int, stop_texts: Sequence[str]) -> list[int]:
        tokenizer, answer, cache = self._tokenizer, list[int](), None
        while len(answer) < count and not any(text in tokenizer.decode(answer) for text in stop_texts):
            step = self._model(torch.tensor([answer[-1:] or prompt]), past_key_values=cache, use_cache=True)
            token, cache = int(step.logits[0, -1, : tokenizer.size].argmax()), step.past_key_values
            if token in tokenizer.settings.stop_ids:
                break
            answer.append(token)
        return answer
