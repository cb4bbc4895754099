"""Centring and scaling each channel of an 8-bit KV cache, which the runner allows only one range for each layer.

The first token is an attention sink (Xiao et al., 2023): most heads give it most of their weight. Its keys and values
are several times smaller than other tokens', so a plain range keeps only two or three bits of them, and the error
enters every later token alike. They hardly depend on the text, so the cache can hold each token's distance from them.
"""

from collections import defaultdict

import torch
from torch import Tensor

from pteline.backends.qnn.ops import Cache, cache_names
from pteline.backends.qnn.simulation import NpuLogits, no_rounding
from pteline.quant.encodings import CacheNorm
from pteline.quant.simulation import QuantizedModel

_VALUE_HEADROOM = 1.2
_SMALL_SINK = 0.25  # of the mean square of its head's values
_SMALLEST_CHANNEL = 1 / 64  # of the largest; the queries take the same factors, and have only 16 bits


def measure_cache_norms(model: QuantizedModel, windows: list[list[int]]) -> dict[str, CacheNorm]:
    """Return a norm for each cache, by name, that brings its channels within -1 and 1."""
    layers, norms = {node.scope: node.attention for node in model.graph.with_op("attention")}, dict[str, CacheNorm]()
    seen: dict[str, list[Cache[Tensor]]] = defaultdict(list)

    def collect(text: list[int], scope: str, cache: Cache[Tensor]) -> None:
        seen[scope].append(cache)
        if len(seen[scope]) == len(windows):
            names, caches = cache_names(scope), seen.pop(scope)
            if scope not in layers:  # a convolution's inputs
                for name, x in (
                    (names.keys, [c.keys[0].mT for c in caches]),
                    (names.values, [c.values[0] for c in caches]),
                ):
                    norms[name] = _norm(0 * x[0][:, 0], _VALUE_HEADROOM * torch.cat(x, 1).abs().amax(1))
                return
            # Softmax ignores what all keys have in common, unless a soft cap comes first.
            norms[names.keys] = _key_norm([each.keys[0].mT for each in caches], not layers[scope].cap)
            norms[names.values] = _value_norm([each.values[0] for each in caches])

    NpuLogits(model, no_rounding, collect).states(windows, None)
    return norms


def _key_norm(keys: list[Tensor], is_centred: bool) -> CacheNorm:
    """RoPE turns a pair of channels, so the two share a scale that holds at every position."""

    def radius(x: Tensor) -> Tensor:
        return torch.hypot(*x.chunk(2, -1))

    center = _sink(keys) * is_centred
    return _norm(center, (radius(torch.cat(keys, 1)).amax(1) + radius(center)).repeat(1, 2))


def _value_norm(values: list[Tensor]) -> CacheNorm:
    """The attention that softmax's rounding loses goes to the centre, so only a head with a small sink gets one."""
    sink, every = _sink(values), torch.cat(values, 1)
    center = sink * (sink.square().mean(-1, keepdim=True) < _SMALL_SINK * every.square().mean((1, 2))[:, None])
    return _norm(center, _VALUE_HEADROOM * (every - center[:, None]).abs().amax(1))


def _sink(windows: list[Tensor]) -> Tensor:
    return torch.stack([x[:, 0] for x in windows]).median(0).values


def _norm(center: Tensor, reach: Tensor) -> CacheNorm:
    scale = reach.clamp(min=max(_SMALLEST_CHANNEL * float(reach.max()), 1e-6))
    return CacheNorm(center=center.flatten().tolist(), scale=scale.flatten().tolist())
