"""quantize for a traced model. Nothing is known of its architecture, so each linear is prepared on its own.

Its inputs lose their mean and share their spread with the weights (SmoothQuant; Xiao et al., 2022), in two nodes before
it. The text runs through the float graph and the rounded one side by side, as it does for our own decoder.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from pteline.checkpoint.reader import Checkpoint
from pteline.checkpoint.weights import weights_in
from pteline.model.decoder import Linear, Parts
from pteline.model.graph import GRAPH_FILE, GRAPH_WEIGHTS, Graph, Node
from pteline.model.graph_runner import module_of, run_node, window_inputs
from pteline.model.spec import HEAD, blocks
from pteline.process.progress import report_progress
from pteline.quant.allocation import LOSSES_FILE, StoredLosses
from pteline.quant.encodings import ENCODINGS_FILE, LAYER_ERRORS_FILE, Encodings, LayerErrors, WeightEncoding
from pteline.quant.gptq import Hessian, gptaq_weight, gptq
from pteline.quant.methods import Methods
from pteline.quant.rounding import dequantize, round_to_nearest
from pteline.quant.windows import WINDOWS_FILE, Windows

Tensors = dict[str, Tensor]


@torch.no_grad()
def quantize_graph(out: Path, checkpoint: Checkpoint, encodings: Encodings, methods: Methods, statistics: Path) -> None:
    graph, parts = Graph.read(statistics / GRAPH_FILE), Parts(checkpoint.spec, weights_in(statistics))
    names = [f"{node.name}.{role}" for node in graph.nodes for role in ("weight", "bias")]
    tensors, errors = {name: parts.weights[name] for name in names if name in parts.weights}, dict[str, float]()
    if encodings.weights:
        windows = Windows.read(statistics / WINDOWS_FILE).spread(methods.tokens)
        graph, errors = _rounded_graph(graph, parts, tensors, encodings, methods, windows)
    graph.write(out / GRAPH_FILE)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, out / f"{GRAPH_WEIGHTS}.safetensors")
    encodings.write(out / ENCODINGS_FILE)
    last = {
        name: [errors[part.name] for part in own if part.name in errors] for name, own in blocks(parts.spec).items()
    }
    LayerErrors(errors={name: max(own, default=0) for name, own in last.items() if name != HEAD}).write(
        out / LAYER_ERRORS_FILE
    )
    StoredLosses.of({}).write(out / LOSSES_FILE)


def _rounded_graph(
    graph: Graph, parts: Parts, tensors: Tensors, encodings: Encodings, methods: Methods, windows: list[list[int]]
) -> tuple[Graph, dict[str, float]]:
    """Updates `tensors`. Also gives the error of each part's results, as a share of their power."""
    tokens, positions, attend = window_inputs(windows)
    exact, actual = ({"tokens": tokens, "positions": positions} for _ in range(2))
    nodes, errors, last_uses, is_done = list[Node](), {}, graph.last_uses(), False
    for node in graph.nodes:
        scheme, is_done = encodings.weights.get(node.name), is_done or node.name == HEAD
        module = rounded = module_of(node, parts)
        if scheme and node.op == "embedding":
            codes, scales = round_to_nearest(parts.weight(node.name), scheme)
            tensors |= {f"{node.name}.weight": codes, f"{node.name}.scales": scales}
            rounded = torch.nn.Embedding.from_pretrained(dequantize(codes, scales))
        elif scheme:
            x, y = (stream[node.inputs[0]].flatten(0, -2) for stream in (actual, exact))
            is_last = node is graph.nodes[-1] or (graph.nodes[-1].op == "reshape" and graph.nodes[-2] is node)
            rounded = _RoundedLinear(
                parts.weight(node.name), parts.bias(node.name), x, y, positions, scheme, methods, is_last
            )
            tensors |= {f"{node.name}.{name}": tensor for name, tensor in rounded.tensors.items()}
        nodes += _with_preparation(node, len(rounded.shift)) if isinstance(rounded, _RoundedLinear) else [node]
        if node.name not in exact and not is_done:  # the logits of all this text would take gigabytes
            for stream, own in ((exact, module), (actual, rounded)):
                stream[node.name] = run_node(node, own, [stream[name] for name in node.inputs], attend, None)
            if scheme:
                error = (actual[node.name] - exact[node.name]).square().sum(-1) / (
                    exact[node.name].square().sum(-1) + 1e-12
                )
                errors[node.name] = float(error.mean())
                report_progress(len(errors), len(encodings.weights))
        for name in {name for name in node.inputs if last_uses[name] == node.name and not is_done}:
            del exact[name], actual[name]
    return Graph(nodes=nodes), errors


class _RoundedLinear(torch.nn.Module):
    """Fitted to give from the inputs `x` what the float one gives from `y`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        y: Tensor,
        positions: Tensor,
        scheme: WeightEncoding,
        methods: Methods,
        gives_logits: bool,
    ) -> None:
        super().__init__()
        if gives_logits:  # what all rows have in common moves every logit alike
            weight = weight - weight.mean(0)
        usual = positions > 0  # a first token can be a thousand times larger
        self.shift, wanted_shift = x[usual].mean(0), y[usual].mean(0)
        spread, size = x[usual].std(0), weight.square().mean(0).sqrt()
        self.factor = ((size + 0.01 * size.mean() + 1e-12) / (spread + 0.01 * spread.mean() + 1e-12)).sqrt()
        bias = weight @ wanted_shift + (0 if bias is None else bias)
        weight, x, y = weight / self.factor, (x - self.shift) * self.factor, (y - wanted_shift) * self.factor
        hessian = Hessian(x.T @ x / len(x), float(x[usual].square().sum(1).mean()) / len(x))
        weight = gptaq_weight(weight, hessian, weight @ (y.T @ x / len(x)))
        codes, scales = gptq(weight, scheme, hessian, methods.refinements if scheme.bits == 4 else 0)
        self.linear = Linear(dequantize(codes, scales), bias)
        self.tensors = {"weight": codes, "scales": scales, "bias": bias}
        self.tensors |= {"shift.weight": self.shift, "factor.weight": self.factor}

    def forward(self, x: Tensor) -> Tensor:
        return self.linear((x - self.shift) * self.factor)


def _with_preparation(linear: Node, width: int) -> list[Node]:
    name, shape = linear.name, [*linear.shape[:-1], width]
    return [
        Node(name=f"{name}.shift", op="constant", inputs=[], shape=[width]),
        Node(name=f"{name}.factor", op="constant", inputs=[], shape=[width]),
        Node(name=f"{name}.centred", op="sub", inputs=[*linear.inputs, f"{name}.shift"], shape=shape),
        Node(name=f"{name}.evened", op="mul", inputs=[f"{name}.centred", f"{name}.factor"], shape=shape),
        linear.model_copy(update={"inputs": [f"{name}.evened"]}),
    ]
