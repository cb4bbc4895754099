"""From the tensors of transformers to ours. What a family only scales or reorders is done here, so no graph has to."""

import torch
from torch import Tensor

from pteline.ir.model import Weights
from pteline.model.places import places
from pteline.model.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec


class FoldedWeights:
    def __init__(self, spec: ModelSpec, theirs: Weights) -> None:
        self._spec, self._theirs, self._places = spec, theirs, places(spec)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        spec, place, part = self._spec, self._places[name], name.rpartition(".")[0]
        kind, tensor, excerpt = part.rpartition(".")[2], self._theirs[place.name], place.excerpt
        if excerpt.shape != place.shape:
            cut = tensor.view(excerpt.view or excerpt.shape)[tuple(slice(*span) for span in excerpt.spans)]
            tensor = cut.reshape(place.shape).clone(memory_format=torch.contiguous_format)
        tensor = _times(tensor, excerpt.factor)
        if spec.norm_offset and kind.endswith("norm"):
            tensor = tensor.float() + spec.norm_offset
        if part.endswith(("attn.q_proj", "attn.k_proj", "attn.q_norm", "attn.k_norm")):
            return self._for_scores(tensor, kind, int(part.split(".")[1]))
        writers = ("post_norm",) if spec.post_norms else ("o_proj", "down_proj")
        if kind in writers:
            return _times(tensor, spec.residual_multiplier)
        # The head takes the embedding's multiplier too, so that a tied table stays tied. The last norm undoes that.
        if part in (EMBEDDING, HEAD):
            return _times(tensor, spec.embedding_multiplier)
        return _times(tensor, 1 / (spec.embedding_multiplier * spec.logits_scaling)) if part == FINAL_NORM else tensor

    def _for_scores(self, tensor: Tensor, kind: str, layer: int) -> Tensor:
        """Our attention scales by 1 / sqrt(head_dim), and our RoPE pairs the halves of a whole head at amplitude 1."""
        spec, rope = self._spec, self._spec.attention[layer].rope
        width = spec.head_dim_of(layer)
        turning = rope.rotary_dim if rope and rope.rope_type != "proportional" else width
        factors = torch.ones(width)
        if kind.endswith("_norm") or not spec.qk_norm:
            factors[:turning] = rope.attention_factor if rope else 1.0
            factors *= spec.attention_multiplier * width**0.5 if spec.attention_multiplier and kind[0] == "q" else 1.0
        if turning == width and bool((factors == 1).all()):
            return tensor
        # Each half gets half of the channels that turn, and then half of the rest, whose frequency is zero.
        order = torch.cat(
            [torch.arange(turning).view(2, -1), torch.arange(turning, width).view(2, (width - turning) // 2)], 1
        )
        heads = tensor.float().view(len(tensor) // width, width, -1) * factors[:, None]
        return heads[:, order.flatten()].view(tensor.shape)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.float() * factor
