"""Rounding a model one linear after another, each fitted to what the rounded ones before it really give.

The calibration text runs through two copies of a layer at a time: the float one, and the one being rounded.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pteline.model.decoder import Layer, Parts, with_media
from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, FINAL_NORM, HEAD, HEAD_COMMON, HEAD_MIX, layer_name
from pteline.quant.encodings import Encodings, WeightEncoding, common_rows
from pteline.quant.fisher import FIRST, OUTPUTS, table_hessian
from pteline.quant.gptq import (
    Hessian,
    gptaq_weight,
    gptq,
    gptq_by_head,
    mirrored,
    plus_lower_product,
    plus_product,
)
from pteline.quant.methods import Methods
from pteline.quant.rounding import dequantize, round_to_nearest

Rounded = dict[str, tuple[Tensor, Tensor]]  # codes and scales, by part


@dataclass(frozen=True)
class Block:
    name: str
    rounded: Rounded
    error: float  # of the residual after it, as a share of each token's power
    state: dict[str, Tensor] = field(default_factory=dict)  # all that the blocks after it need from it


class _Samples:
    """Weighted sums of x xᵀ and of y xᵀ over windows. First tokens stay apart, since each linear weighs them anew."""

    def __init__(self, windows: Iterable[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        inputs: Any = None
        cross: Any = None
        firsts, self.count, total = [], 0, 0.0
        for x, y, weights in windows:
            x, y, weights = x[0], y[0], torch.ones_like(x[0, :, :1]) if weights is None else weights[0]
            weighted = x[1:] * weights[1:]
            inputs, cross = plus_lower_product(inputs, weighted, x[1:]), plus_product(cross, y[1:], weighted)
            self.count, total = self.count + len(weighted), total + float(weights[1:].sum())
            firsts.append((x[:1].clone(), y[:1].clone(), weights[:1]))
        self._inputs, self._cross, self._usual_weight = mirrored(inputs), cross, total / self.count
        self._firsts = [torch.cat(column) for column in zip(*firsts, strict=True)]

    def means(self, first_token_worth: float) -> tuple[Hessian, Tensor]:
        x, y, weights = self._firsts
        weighted = x * weights.clamp(min=first_token_worth * self._usual_weight)
        damping = Hessian.over(self._inputs, self.count).damping / self.count
        inputs, cross = self._inputs.addmm(weighted.T, x), self._cross.addmm(y.T, weighted)
        return Hessian(inputs.div_(self.count), damping), cross.div_(self.count)


@torch.no_grad()
def round_blocks(
    parts: Parts,
    encodings: Encodings,
    methods: Methods,
    windows: list[list[int]],
    fisher: dict[str, Tensor],
    done: int = 0,
    state: dict[str, Tensor] | None = None,
) -> Iterator[Block]:
    """Those after the first `done`, the last of which gave `state`."""
    rounder = _Rounder(parts, encodings, methods, fisher)
    if state:
        rounder.restore(state, len(windows))
        state.clear()
    layers = (partial(rounder.layer, index) for index in range(parts.spec.num_hidden_layers))
    steps: list[Callable[[], Block]] = [partial(rounder.embed, windows), *layers, rounder.head]
    for step in steps[done:]:
        yield step()


class _Rounder:
    def __init__(self, parts: Parts, encodings: Encodings, methods: Methods, fisher: dict[str, Tensor]) -> None:
        self.parts, self.schemes, self.methods, self.fisher = parts, encodings.weights, methods, fisher
        self.exact: list[Tensor] = []  # each window's residual in the float model
        self.actual: list[Tensor] = []  # and in the rounded one
        self._media = parts.media()
        self.rounded: Rounded = {}
        self.table: Rounded = {}  # the head's, which is rounded first if the embedding shares it

    def embed(self, windows: list[list[int]]) -> Block:
        table = self.parts.weight(EMBEDDING)
        batches = [torch.tensor([window]).to(table.device) for window in windows]
        self.exact = [table[tokens[:, tokens[0] >= 0]] for tokens in batches]
        if EMBEDDING_MIX in self.schemes:
            self._round_table(table, table_hessian(self.parts, self.fisher))
        if EMBEDDING in self.schemes:
            self.rounded[EMBEDDING] = self.table.get(HEAD) or round_to_nearest(table, self.schemes[EMBEDDING])
            table = dequantize(*self.rounded[EMBEDDING])
        if HEAD_COMMON in self.table:
            table[: common_rows(self.parts.spec)] += dequantize(*self.table[HEAD_COMMON])
        self.actual = [table[tokens[:, tokens[0] >= 0]] for tokens in batches]
        if EMBEDDING_MIX in self.schemes:
            self._pass_through(EMBEDDING_MIX, may_refit=False)  # the text has too few of the table's rows
        self.exact, self.actual = (list(map(self._among_media, batches, x)) for x in (self.exact, self.actual))
        return self._finish(EMBEDDING)

    def _among_media(self, tokens: Tensor, text: Tensor) -> Tensor:
        """`text` has the embeddings of the tokens that are not a medium's."""
        places = ((tokens[0] >= 0).cumsum(0) - 1).clamp(min=0)
        return with_media(lambda _: text[:, places], tokens, self._media)

    def layer(self, index: int) -> Block:
        name, layer = layer_name(index), Layer(self.parts, index)
        before, after = layer.before, layer.after
        # The float stream always goes first, since rounding replaces a linear's weight.
        wanted = [self._goal(x, after.o_proj(layer.attend(x).flatten(2))) for x in self.exact]
        self._round_readers(
            before.norm, {f"{name}.attn.{n}": getattr(before, n) for n in ("q_proj", "k_proj", "v_proj")}
        )
        attended = [layer.attend(x).flatten(2) for x in self.actual]
        self._round_writer(f"{name}.attn.o_proj", after.o_proj, after.attn_post_norm, attended, wanted)
        del attended
        wanted = [self._goal(x, after.down_proj(after.gated(x))) for x in self.exact]
        self._round_readers(after.norm, {f"{name}.mlp.{n}": getattr(after, n) for n in ("gate_proj", "up_proj")})
        gated = [after.gated(x) for x in self.actual]
        self._round_writer(f"{name}.mlp.down_proj", after.down_proj, after.mlp_post_norm, gated, wanted)
        return self._finish(name)

    def head(self) -> Block:
        norm = self.parts.norm(FINAL_NORM)
        self.actual, self.exact = list(map(norm, self.actual)), list(map(norm, self.exact))
        if HEAD_MIX in self.schemes:
            self._pass_through(HEAD_MIX)
        if HEAD in self.schemes and not self.table:
            weight = self.parts.weight(HEAD)
            hessian, cross = _Samples((x, y, None) for x, y in zip(self.actual, self.exact, strict=True)).means(0)
            self._round_table(gptaq_weight(weight, hessian, weight @ cross) if self.methods.gptaq else weight, hessian)
        self.rounded |= self.table
        return self._finish(HEAD)

    def _round_table(self, weight: Tensor, hessian: Hessian) -> None:
        codes, scales = self.table[HEAD] = self._rounded(HEAD, weight, self.schemes[HEAD], hessian)
        if scheme := self.schemes.get(HEAD_COMMON):
            rows = common_rows(self.parts.spec)
            lost = weight[:rows] - dequantize(codes[:rows], scales[:rows])
            lost[-1].zero_()
            self.table[HEAD_COMMON] = round_to_nearest(lost, scheme)

    def _pass_through(self, name: str, may_refit: bool = True) -> None:
        linear = self.parts.linear(name)
        following = list(map(linear, self.exact))
        self.exact = self.exact if may_refit else self.actual
        self._round_readers(torch.nn.Identity(), {name: linear})
        self.exact, self.actual = following, list(map(linear, self.actual))

    def _round_readers(self, norm: torch.nn.Module, linears: Mapping[str, Any]) -> None:
        """Linears that read the residual should give what they give in the float model."""
        samples = _Samples((norm(x), norm(y), None) for x, y in zip(self.actual, self.exact, strict=True))
        for name, linear in linears.items():
            hessian, cross = samples.means(self._first_token_worth(name))
            self._round(name, linear, hessian, linear.weight @ cross)

    def _goal(self, residual: Tensor, output: Tensor) -> Tensor:
        """A linear that adds to the residual should bring it to the float model's; through a norm it cannot."""
        return output if self.parts.spec.post_norms else residual + output

    def _round_writer(
        self, name: str, linear: Any, post_norm: torch.nn.Module, inputs: Sequence[Tensor], goals: list[Tensor]
    ) -> None:
        bias, is_normed = 0 if linear.bias is None else linear.bias, self.parts.spec.post_norms
        # The next norm divides a token's error by the token's size.
        triples = zip(inputs, self.actual, goals, strict=True)
        samples = _Samples((x, (y if is_normed else y - start) - bias, 1 / _power(y)) for x, start, y in triples)
        self._round(name, linear, *samples.means(self._first_token_worth(name)))
        self.exact = [x + post_norm(y) for x, y in zip(self.exact, goals, strict=True)] if is_normed else goals
        self.actual = [start + post_norm(linear(x)) for start, x in zip(self.actual, inputs, strict=True)]

    def _first_token_worth(self, name: str) -> float:
        return float(self.fisher.get(name + FIRST, 0)) if self.methods.fisher else 0.0

    def _round(self, name: str, linear: Any, hessian: Hessian, wanted: Tensor) -> None:
        if scheme := self.schemes.get(name):
            weight = gptaq_weight(linear.weight, hessian, wanted) if self.methods.gptaq else linear.weight
            self.rounded[name] = self._rounded(name, weight, scheme, hessian)
            linear.weight = dequantize(*self.rounded[name])

    def _rounded(self, name: str, weight: Tensor, scheme: WeightEncoding, hessian: Hessian) -> tuple[Tensor, Tensor]:
        if not self.methods.gptq:
            return round_to_nearest(weight, scheme, hessian.matrix.diagonal())
        if scheme.bits == 4 and self.methods.fisher and name + OUTPUTS in self.fisher:
            return gptq_by_head(weight, scheme, hessian, self.fisher[name + OUTPUTS])
        return gptq(weight, scheme, hessian, self.methods.refinements if scheme.bits == 4 else 0)

    def _finish(self, name: str) -> Block:
        errors = [(_power(x - y) / _power(y)).flatten() for x, y in zip(self.actual, self.exact, strict=True)]
        block = Block(name, self.rounded, float(torch.cat(errors).mean()), {} if name == HEAD else self._state())
        self.rounded = {}
        return block

    def _state(self) -> dict[str, Tensor]:
        lists = {"exact": self.exact, "actual": self.actual, **self.table}
        return {f"{name}.{number}": x for name, tensors in lists.items() for number, x in enumerate(tensors)}

    def restore(self, state: Mapping[str, Tensor], windows: int) -> None:
        self.exact, self.actual = ([state[f"{name}.{n}"] for n in range(windows)] for name in ("exact", "actual"))
        self.table = {n: (state[f"{n}.0"], state[f"{n}.1"]) for n in (HEAD, HEAD_COMMON) if f"{n}.0" in state}


def _power(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True) + 1e-12
