"""The operators that carry a state from token to token, over a whole text."""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


def delay(x: Tensor, steps: int) -> Tensor:
    """Return for each token what `x` was that many tokens before it, and zeros before the first."""
    return functional.pad(x, (0, 0, steps, 0))[..., : x.shape[-2], :]


def by_head(*inputs: Tensor, gain: float) -> list[Tensor]:
    """Return q, k, v, the logarithm of the decay, and the rate. Each is [1, heads, tokens, ...], with v's heads."""
    q, k, v, rate, decay, a_log = inputs
    log_decay, repeats = functional.softplus(decay) * -a_log.exp(), v.shape[2] // k.shape[2]
    q, k, v, log_decay, rate = (x.transpose(1, 2) for x in (q, k, v, log_decay, rate * gain))
    return [*(x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (q, k)), v, log_decay, rate]


def delta_rule(*inputs: Tensor, gain: float) -> Tensor:
    """At each token a head's state S decays, then takes rate k (v - kᵀ S), and gives qᵀ S.

    The corrections of a chunk's tokens depend on one another through a triangular system (Yang et al., 2024).
    """
    heads = by_head(*inputs, gain=gain)
    state, results = heads[1].new_zeros(*heads[1].shape[:2], heads[1].shape[3], heads[2].shape[3]), []
    for q, k, v, log_decay, rate in zip(*(x.split(_CHUNK, 2) for x in heads), strict=True):
        total, rate = log_decay.cumsum(2)[..., None], rate[..., None]
        between, since_start = (total - total.mT).tril().exp().tril(), total.exp()
        wanted = rate * (v - since_start * (k @ state))
        added = torch.linalg.solve_triangular(rate * (k @ k.mT) * between, wanted, upper=False, unitriangular=True)
        results.append(since_start * (q @ state) + (q @ k.mT * between) @ added)
        state = since_start[..., -1:, :] * state + (k * between[..., -1:, :].mT).mT @ added
    return torch.cat(results, 2).transpose(1, 2)
