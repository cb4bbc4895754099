"""One decoding step of a transformers model, as the pass takes it."""

import inspect

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pteline.errors import InputError
from pteline.model.trace.probing import POSITIONS

_BATCH, _PAST = 2, 5


class _Step(nn.Module):
    """Its cache keeps every token, so that a sliding window shows in the mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor | None, past: list[list[Tensor]]
    ) -> Tensor:
        from transformers import DynamicCache

        cache = DynamicCache()
        for index, (keys, values) in enumerate(past):
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys, values
        given = {} if position_ids is None else {POSITIONS: position_ids}
        return self.model(
            input_ids, attention_mask=attention_mask, **given, past_key_values=cache, use_cache=True
        ).logits


@torch.no_grad()
def trace_step(model: nn.Module, with_positions: bool = True) -> ExportedProgram:
    from transformers import DynamicCache

    takes_positions = with_positions and POSITIONS in inspect.signature(model.forward).parameters
    positions = torch.full((_BATCH, 1), _PAST) if takes_positions else None
    inputs = (torch.zeros(_BATCH, 1, dtype=torch.int64), torch.ones(_BATCH, _PAST + 1, dtype=torch.int64), positions)
    try:
        model(torch.zeros(_BATCH, _PAST, dtype=torch.int64), past_key_values=(cache := DynamicCache()), use_cache=True)
        past = [[layer.keys.contiguous(), layer.values.contiguous()] for layer in cache.layers]
        tokens, mask, cached = ({0: Dim.DYNAMIC, **dict.fromkeys(axes, Dim.DYNAMIC)} for axes in ((), (1,), (2,)))
        shapes = (tokens, mask, None if positions is None else tokens, [[cached, cached]] * len(past))
        return torch.export.export(_Step(model), (*inputs, past), dynamic_shapes=shapes).run_decompositions({})
    except MemoryError:
        raise
    except Exception as error:  # a model's code can raise anything
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"a decoding step with a plain cache cannot be traced ({type(error).__name__}: {reason})"
        ) from error
