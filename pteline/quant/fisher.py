"""Fisher information says what an error in each weight costs in KL. One backward pass gives it, a layer at a time.

The gradient is that of tokens which the model draws itself, so its second moment is the curvature of the KL.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from pteline.model.decoder import Head, Layer, Parts, embedded
from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, HEAD, HEAD_MIX
from pteline.quant.gptq import Hessian, damped_outputs, mirrored, plus_lower_product, share_left

FISHER_FILE = "sensitivity.safetensors"
# Suffixes to a part's name.
ROWS = ".rows"  # the KL of an error of variance 1 in each weight of a row, after GPTQ
FIRST = ".first"  # how many ordinary tokens a window's first is worth; every later one attends to it
OUTPUTS = ".outputs"  # of queries and keys: the second moment of the gradient, by head
FREQUENCIES = f"{HEAD}.frequencies"  # the mean of p (1 - p) for each token
HEAD_INPUTS = f"{HEAD}.inputs"  # the mean of x xᵀ
EMBEDDING_CURVATURE = f"{EMBEDDING}.curvature"

_UNSEEN_SHARE = 0.2  # other text has other words
_USUAL_TOKENS = 16384  # GPTQ is judged at the damping of a default run


class _ObservedParts(Parts):
    """Sums, for each linear of a layer, what its inputs and its outputs' gradients say."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.spec, parts.weights)
        self.sums: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def linear(self, name: str) -> nn.Module:
        def watch(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            x = inputs[0].detach()[0]
            output.register_hook(lambda gradient: self._observe(name, x, gradient[0]))

        linear = super().linear(name)
        linear.register_forward_hook(watch)
        return linear

    def _observe(self, name: str, x: Tensor, gradient: Tensor) -> None:
        lengths = x[1:].norm(dim=1, keepdim=True).clamp(min=1e-20)
        directions, scaled = x[1:] / lengths, gradient[1:] * lengths
        found = {
            "first": gradient[0].square().sum(),
            "others": gradient[1:].square().sum(1).mean(),
            "rows": scaled.square().sum(0),
        }
        if name.endswith((".q_proj", ".k_proj")):
            by_head = scaled.view(len(scaled), -1, self.spec.head_dim).transpose(0, 1)
            found["outputs"] = by_head.mT @ by_head
        sums = self.sums[name]
        sums |= {key: sums.get(key, 0) + value for key, value in found.items()}
        if _first_reader(name) == name:
            sums["inputs"] = plus_lower_product(sums.get("inputs"), directions, directions)

    def results(self, tokens: int) -> dict[str, Tensor]:
        results = {}
        shares = {
            name: share_left(Hessian.over(mirrored(sums["inputs"]), _USUAL_TOKENS).damped())
            for name, sums in self.sums.items()
            if "inputs" in sums
        }
        for name, sums in self.sums.items():
            left = shares[_first_reader(name)]
            if "outputs" in sums:
                results[name + OUTPUTS] = sums["outputs"] / tokens
                left = left * share_left(damped_outputs(sums["outputs"]))
            results[name + ROWS] = sums["rows"] * left.float() / (2 * tokens)
            results[name + FIRST] = sums["first"] / sums["others"].clamp(min=1e-30)
        return results


def _first_reader(name: str) -> str:
    """Of the linears that have the same input."""
    return name.replace(".k_proj", ".q_proj").replace(".v_proj", ".q_proj").replace(".up_proj", ".gate_proj")


def measure_fisher(
    parts: Parts, windows: list[list[int]], seed: int, on_layer: Callable[[int, int], None]
) -> dict[str, Tensor]:
    layers, tokens = parts.spec.num_hidden_layers, sum(map(len, windows))
    residuals = embedded(parts, windows)
    device = residuals[0].device
    with tempfile.TemporaryDirectory() as folder:
        for index in range(layers):
            torch.save([x.cpu() for x in residuals], Path(folder, str(index)))
            residuals = list(map(Layer(parts, index), residuals))
            on_layer(index + 1, 3 * layers)
        gradients, results = _through_head(Head(parts), residuals, seed)
        for index in reversed(range(layers)):
            layer = Layer(observed := _ObservedParts(parts), index)
            for number, x in enumerate(torch.load(Path(folder, str(index)))):
                x = x.to(device).requires_grad_()
                (gradients[number],) = torch.autograd.grad(layer(x), x, gradients[number])
            results |= observed.results(tokens)
            on_layer(3 * layers - 2 * index, 3 * layers)
    results[EMBEDDING_CURVATURE] = torch.cat([gradient[0, 1:] for gradient in gradients]).square().mean()
    return {name: tensor.cpu() for name, tensor in results.items()}


def _through_head(head: Head, residuals: list[Tensor], seed: int) -> tuple[list[Tensor], dict[str, Tensor]]:
    random, gradients = torch.Generator().manual_seed(seed), list[Tensor]()
    variances = hessian = residuals[0].new_zeros(())
    for x in residuals:
        normed = head.norm(x.requires_grad_())
        logits = head.cap(head.proj(normed))[0]
        chances = logits.detach().softmax(-1)
        variances = variances + (chances * (1 - chances)).sum(0)
        hessian = hessian + normed[0].detach().T @ normed[0].detach()
        # On the CPU, since a GPU's running sums do not repeat exactly.
        drawn = torch.searchsorted(chances.cpu().cumsum(-1), torch.rand(len(chances), 1, generator=random))
        drawn = drawn.clamp(max=chances.shape[1] - 1).to(x.device)
        gradients += torch.autograd.grad(logits, x, chances.scatter(1, drawn, chances.gather(1, drawn) - 1))
    tokens = sum(x.shape[1] for x in residuals)
    seen = variances / tokens
    return gradients, {
        FREQUENCIES: torch.lerp(seen, seen.mean(), _UNSEEN_SHARE),
        HEAD_INPUTS: hessian / tokens,
    }


def table_hessian(parts: Parts, fisher: dict[str, Tensor]) -> Hessian:
    """Return the curvature of the KL along a row of the head's table, per unit of the row's frequency."""
    frequencies, hessian = fisher[FREQUENCIES], fisher[HEAD_INPUTS]
    if parts.has(HEAD_MIX):
        hessian = parts.weight(HEAD_MIX) @ hessian @ parts.weight(HEAD_MIX).T
    if parts.has(EMBEDDING_MIX):
        mix = parts.weight(EMBEDDING_MIX)
        hessian = hessian + fisher[EMBEDDING_CURVATURE] / frequencies.sum().clamp(min=1e-20) * (mix.T @ mix)
    return Hessian.over(hessian, _USUAL_TOKENS)
