"""The NPU's graph in float arithmetic, with each result rounded as the NPU stores it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pteline.backends.qnn.attention import place
from pteline.backends.qnn.caches import cache_heads, cache_sizes
from pteline.backends.qnn.operators import NpuOperators
from pteline.backends.qnn.ops import MASK, WHOLE, Cache, Cut
from pteline.evaluation.logits import Logits
from pteline.ir.devices import CPU, best_device, on_device
from pteline.ir.graph import TOKENS, Block, by_name
from pteline.ir.interpreter import value_of
from pteline.ir.lookahead import Lookahead
from pteline.ir.passes import from_embeddings
from pteline.ir.streaming import OnBlock, inputs_of
from pteline.ir.torch_operators import TorchOperators
from pteline.quant.encodings import CacheNorm, Encodings
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.hybrid import HIDDEN, StaticModel

OnCache = Callable[[list[int], str, Cache[Tensor]], None]  # takes a text, and an attention's scope and cache for it
Rounding = Callable[[str, Tensor], Tensor]

_CHUNK = 512  # so that scores grow with the context, not with its square


def no_rounding(name: str, x: Tensor) -> Tensor:
    return x


def _rounding_of(encodings: Encodings) -> Rounding:
    """Works in place, on results that nothing else holds yet."""

    def to_half(name: str, x: Tensor) -> Tensor:
        return x.half().float()

    def to_range(name: str, x: Tensor) -> Tensor:
        scheme = encodings.ranges[name]
        # The NPU's 16-bit softmax rounds down, so each position of the context loses half a step of attention.
        rounds_down = scheme.bits == 16 and name.endswith(".softmax")
        codes = x.div_(scheme.scale).floor_() if rounds_down else x.div_(scheme.scale).round_()
        return codes.clamp_(-scheme.zero_point, scheme.top - scheme.zero_point).mul_(scheme.scale)

    return to_half if encodings.arithmetic == "float16" else to_range


class Simulator:
    """`Ops` on tensors. Without a `rounding`, it rounds by the model's encodings."""

    def __init__(self, model: QuantizedModel, rounding: Rounding | None, device: torch.device = CPU) -> None:
        self.outliers: Mapping[str, list[int]] = model.encodings.outliers
        self.cache_norms: Mapping[str, CacheNorm] = model.encodings.cache_norms
        self.round, self.plain = rounding or _rounding_of(model.encodings), TorchOperators(on_device(model, device))
        self._device = device  # constants arrive on the CPU

    def embed(self, name: str, tokens: Tensor, part: str) -> Tensor:
        return self.round(name, self.plain.read(part)[0][tokens][None])

    def enter(self, name: str, x: Tensor) -> Tensor:
        return self.convert(name, x)

    def leave(self, x: Tensor) -> Tensor:
        return x

    def rows(self, name: str, table: Tensor, positions: Tensor | None) -> Tensor:
        return self.round(name, (table[None].clone() if positions is None else table[positions])[None].to(self._device))

    def linear(self, name: str, x: Tensor, part: str, cut: Cut = WHOLE) -> Tensor:
        (weight, bias), cut = self.plain.read(part), cut.to(self._device)
        return self.round(name, functional.linear(x, cut.of_weight(weight), cut.of_bias(bias)))

    def normalize(self, name: str, x: Tensor, eps: float) -> Tensor:
        return self.round(name, x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps))

    def weight(self, part: str) -> Tensor:
        return self.plain.read(part)[0].cpu()

    def scale(self, name: str, x: Tensor, factors: Tensor) -> Tensor:
        return self.round(name, x * factors.to(self._device))

    def saturate(self, name: str, x: Tensor, factor: float, reach: float) -> Tensor:
        return self.round(name, (x * factor).clamp_(-reach, reach))

    def hide(self, mask: Tensor, positions: Tensor | None, limits: Tensor) -> Tensor:
        reached = limits <= (0 if positions is None else positions.view(-1, 1))
        return self.round(MASK, mask.masked_fill(reached.to(self._device), HIDDEN))

    def add(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a + b)

    def multiply(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a * b)

    def matmul(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        return self.round(name, a @ b)

    def sigmoid(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.sigmoid())

    def tanh(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.tanh())

    def gelu(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, functional.gelu(x, approximate="tanh"))

    def softmax(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.softmax(-1))

    def convert(self, name: str, x: Tensor) -> Tensor:
        return self.round(name, x.clone())

    def split(self, x: Tensor, count: int, axis: int) -> Sequence[Tensor]:
        return x.chunk(count, axis)

    def slice(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return x.narrow(axis, start, stop - start)

    def take(self, x: Tensor, axis: int, table: Tensor, position: Tensor) -> Tensor:
        return x.index_select(axis, table[position].flatten().to(self._device))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return x.reshape(shape)

    def transpose(self, x: Tensor, order: Sequence[int] = (0, 1, 3, 2)) -> Tensor:
        return x.permute(*order)


class NpuLogits(Logits):
    """It has one block in memory at a time."""

    def __init__(
        self, model: QuantizedModel, rounding: Rounding | None = None, on_cache: OnCache | None = None
    ) -> None:
        super().__init__()
        self._device, self._whole, self.on_cache = best_device(), model.graph, on_cache
        self._ops = Simulator(model, rounding, self._device)
        self._operators = NpuOperators(self._ops, from_embeddings(model.graph))

    def states(self, texts: list[list[int]], on_block: OnBlock | None) -> list[Tensor]:
        return self._residuals(texts, None, on_block)

    @torch.no_grad()
    def following(self, pieces: list[list[int]], pasts: list[dict[str, Any]]) -> list[Tensor]:
        return [self.head(residual, [-1])[0] for residual in self._residuals(pieces, pasts, None)]

    @torch.no_grad()
    def _residuals(
        self, texts: list[list[int]], pasts: list[dict[str, Any]] | None, on_block: OnBlock | None
    ) -> list[Tensor]:
        first, *layers, _ = (graph := self._operators.graph).blocks
        edge = self._operators.edge_of([first]).name  # the tokens, or what the runner makes of them
        taken = [
            value_of(self._whole.nodes, values, edge, self._ops.plain) for values in inputs_of(texts, self._device)
        ]
        residuals, caches = [self._operators.run([first], x)[0] for x in taken], pasts or [{} for _ in texts]
        openings = [self._operators.read_again(layers, *pair) for pair in zip(taken, residuals, strict=True)]
        starts = [next((cache.keys.shape[3] for cache in held.values()), 0) for held in caches]
        del taken
        for done, layer in enumerate(layers, start=1):
            self.forget()
            read_later = cache_sizes(graph, by_name(layers[done:]).values())
            for n, text in enumerate(texts):
                residuals[n] = self._run_in_chunks(layer, residuals[n], openings[n], text, caches[n], starts[n])
                caches[n] = caches[n] if pasts else {key: x for key, x in caches[n].items() if key in read_later}
            if on_block:
                on_block(done, len(layers))
        self.forget()
        return residuals

    def head(self, state: Tensor, positions: list[int]) -> Tensor:
        return self._operators.run(self._operators.graph.blocks[-1:], state[:, :, positions])[0][0, 0].cpu()

    def forget(self) -> None:
        self._ops.plain.forget()

    def as_static(self, chunk: int, context: int, lookahead: Lookahead | None = None) -> StaticModel:
        """Return graphs that the host runtime drives as it does a file's. Their masks and caches are floats."""
        (first, *blocks), sizes = (graph := self._operators.graph).blocks, cache_sizes(self._operators.graph)

        @torch.no_grad()
        def method(inputs: list[Tensor]) -> list[Tensor]:
            tokens, mask, *rest = (each.to(self._device) for each in inputs)
            positions, caches, made = rest[0].cpu() if rest else None, rest[1:], dict[str, Cache[Tensor]]()
            past = dict(zip(sizes, map(Cache, caches, caches[len(sizes) :]), strict=False))
            placement = place(
                self._ops, graph.nodes, tokens.shape[1], context, self._ops.convert(MASK, mask), positions
            )
            opening = self._operators.read_again(blocks, tokens, x := self._operators.run([first], tokens)[0])
            for block in blocks:
                x, new = self._operators.run([block], x, placement, past, opening | made)
                made |= new
                self.forget()
            return [
                y.cpu()
                for y in (x[0], *(each.keys for each in made.values()), *(each.values for each in made.values()))
            ]

        shape, length = (chunk, context, cache_heads(graph), list(sizes.values())), lookahead.length if lookahead else 1
        return StaticModel(method, method, *shape, decode_length=length, lookahead=lookahead)

    def _run_in_chunks(
        self,
        layer: Block,
        x: Tensor,
        opening: dict[str, Tensor],
        text: list[int],
        held: dict[str, Cache[Tensor]],
        first: int,
    ) -> Tensor:
        """`held` has each cache up to `first`, or for an earlier layer to the end of the text. It gains its own."""
        results, scopes = [], cache_sizes(self._operators.graph, layer.nodes)
        own = [scope for scope in scopes if any(node.scope == scope for node in layer.nodes)]
        for start in range(first, first + x.shape[2], _CHUNK):
            rows = slice(start - first, start - first + _CHUNK)
            stop = start + (length := (chunk := x[:, :, rows]).shape[2])
            mask = self._ops.convert(MASK, torch.full((1, 1, length, stop), HIDDEN).triu(start + 1).to(self._device))
            placement = place(
                self._ops, layer.nodes, length, stop, mask, torch.arange(start, stop)[None] if start else None
            )
            past = {scope: _between(held[scope], 0, start) for scope in scopes if start}
            given: dict[str, Any] = {
                name: y[:, rows] if name == TOKENS else y[:, :, rows] for name, y in opening.items()
            }
            given |= {scope: _between(held[scope], start, stop) for scope in scopes if scope not in own}
            result, new = self._operators.run([layer], chunk, placement, past, given)
            for scope, added in new.items():
                old = past.get(scope) or _between(added, 0, 0)
                held[scope] = Cache(torch.cat([old.keys, added.keys], 3), torch.cat([old.values, added.values], 2))
            results.append(result)
        for scope in own:
            if self.on_cache:
                self.on_cache(text, scope, Cache(held[scope].keys.cpu(), held[scope].values.cpu()))
        return torch.cat(results, 2)


def _between(cache: Cache[Tensor], start: int, stop: int) -> Cache[Tensor]:
    return Cache(cache.keys[..., start:stop], cache.values[:, :, start:stop])


@torch.no_grad()
def simulated_rows(model: QuantizedModel, tiles: Tensor, rounding: Rounding | None = None) -> Tensor:
    """Return an encoder's rows for normalised tiles."""
    operators, streams = NpuOperators(ops := Simulator(model, rounding), model.graph), list(tiles.split(1))
    for block in model.graph.blocks:
        streams = [operators.run([block], x)[0] for x in streams]
        ops.plain.forget()
    return torch.cat(streams).flatten(0, -2)
