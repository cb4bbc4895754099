"""From a paged torch graph to nodes, whose few operations every backend has."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pteline.ir.graph import POSITIONS, TOKENS, Node
from pteline.model.trace.builder import TraceBuilder, Value
from pteline.model.trace.paged_operator import PAGED_ATTENTION, shape_of
from pteline.model.trace.probing import UnpageableError

_FEW, _MORE = 2, 3  # tokens; the sizes that differ between two such runs are the dynamic ones
_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten")
_COPIES = ("clone", "alias", "detach", "contiguous", "expand", "_to_copy", "to", "type_as")
_UNARY = ("neg", "sqrt", "rsqrt", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "silu")


@dataclass(frozen=True)
class Names:
    """The parts' names, by the address of their weights."""

    linears: Mapping[int, str]
    embeddings: Mapping[int, str]


class _Shapes(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, count: int) -> None:
        super().__init__(module, garbage_collect_values=False)
        inputs = [torch.zeros(count, 1, dtype=torch.int64) for _ in range(2)]
        self.run(*inputs, *[None] * (len(module.graph.find_nodes(op="placeholder")) - 2), enable_io_processing=False)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is PAGED_ATTENTION:
            return torch.zeros(*args[0].shape[:2], args[2].shape[2])
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return 0
        return super().call_function(target, args, kwargs)


@torch.no_grad()
def flatten(module: fx.GraphModule, names: Names) -> tuple[list[Node], dict[str, Tensor]]:
    """`module` takes tokens and positions first. What depends on neither is worked out here, and among the weights."""
    few, more, builder = _Shapes(module, _FEW).env, _Shapes(module, _MORE).env, TraceBuilder()
    tokens, positions, *_ = module.graph.find_nodes(op="placeholder")
    values: dict[fx.Node, Any] = {
        node: builder.reshape(builder.emit("input", [], shape, "int64", name=name), [-1, 1])
        for node, name, shape in ((tokens, TOKENS, [1, -1]), (positions, POSITIONS, [-1]))
    }
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        # A size is no value: the operations that take one have it in their result's shape.
        if isinstance(few[node], int) or not any(each in values for each in node.all_input_nodes):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: values.get(each, few[each]))
        result = few[node]
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.target is PAGED_ATTENTION:
            shape = shape_of(*(few[each] for each in node.args[:3]), *args[-3:])
            # Pythia's scores reach 200,000, where float32 would leave the simulation further off than the file is.
            settings = dict(shape) | {"in_float64": True}
            values[node] = builder.emit("attention", args[:3], _shape(result, more[node]), **settings)
        else:
            name, named = node.target.overloadpacket.__name__, _by_name(node.target, args, kwargs)
            if isinstance(result, Tensor):
                values[node] = _converted(builder, names, name, named, _shape(result, more[node]), result.dtype)
            else:
                values[node] = _pieces(builder, name, named, list(map(_shape, result, more[node])))
            if values[node] is None:
                raise UnpageableError(node, f"is {node.target} in a form that pteline cannot lower")
    result = module.graph.output_node().all_input_nodes[0]
    return builder.finish(builder.reshape(values[result], [-1, few[result].shape[-1]]))


def _shape(few: Tensor, more: Tensor) -> list[int]:
    return [a if a == b else -a // _FEW for a, b in zip(few.shape, more.shape, strict=True)]


def _by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults filled in, and the first one called `x`."""
    schema = target._schema.arguments
    given = {each.name: each.default_value for each in schema} | dict(zip((a.name for a in schema), args, strict=False))
    return given | dict(kwargs) | {"x": args[0]}


def _pieces(builder: TraceBuilder, name: str, given: dict[str, Any], shapes: list[list[int]]) -> list[Value] | None:
    if name not in ("split", "split_with_sizes", "chunk", "unbind") or given["x"].shape[axis := given["dim"]] < 0:
        return None
    pieces, start = [], 0
    for shape in shapes:
        stop = start + (1 if name == "unbind" else shape[axis])
        pieces.append(builder.reshape(builder.slice(given["x"], axis, start, stop), shape))
        start = stop
    return pieces


def _converted(
    b: TraceBuilder, names: Names, name: str, given: dict[str, Any], shape: list[int], dtype: Any
) -> Value | None:
    kind = str(dtype).removeprefix("torch.")
    if kind not in ("float32", "int64", "int32") or sum(size < 0 for size in shape) != 1:
        return None
    for convert in (_weighted, _moved, _arithmetic):
        if value := convert(b, names, name, given, shape, kind):
            return value
    return None


def _weighted(
    b: TraceBuilder, names: Names, name: str, given: dict[str, Any], shape: list[int], kind: str
) -> Value | None:
    if name in ("embedding", "index") and isinstance(table := given["x"], Tensor):
        indices, *others = [given["indices"]] if name == "embedding" else given["indices"]
        if others or not isinstance(indices, Value):
            return None
        flat = b.reshape(indices, [-1])
        rows = [*flat.shape, *table.shape[1:]]
        if part := names.embeddings.get(table.data_ptr()):
            return b.reshape(b.weighted("embedding", part, flat, rows, table), shape)
        return b.reshape(b.emit("gather", [table, flat], rows, kind, axis=0), shape)
    if name == "linear":
        x, weight, bias = given["x"], given["weight"], given["bias"]
    elif name in ("matmul", "mm") and isinstance(right := given.get("other", given.get("mat2")), Tensor):
        x, weight, bias = given["x"], right.mT, None
    elif name == "addmm" and (given["alpha"], given["beta"]) == (1, 1) and isinstance(given["mat2"], Tensor):
        x, weight, bias = given["mat1"], given["mat2"].T, given["x"]
    else:
        return None
    if not isinstance(weight, Tensor) or weight.dim() != 2 or isinstance(bias, Value):
        return None
    x = b.before_reshape(x)
    part = names.linears.get(weight.data_ptr())
    return b.reshape(b.weighted("linear", part, x, [*x.shape[:-1], len(weight)], weight, bias), shape)


def _moved(b: TraceBuilder, _: Names, name: str, given: dict[str, Any], shape: list[int], kind: str) -> Value | None:
    x = given["x"]
    axis: Any = given.get("dim")
    if name in ("cat", "stack"):
        axis %= len(shape)
        pieces = [b.reshape(each, [*shape[:axis], 1, *shape[axis + 1 :]]) for each in x] if name == "stack" else x
        return b.emit("cat", pieces, shape, kind, axis=axis) if all(isinstance(p, Value) for p in pieces) else None
    if not isinstance(x, Value):
        return None
    if name in _RESHAPES:
        return b.reshape(x, shape)
    if name in _COPIES:
        return b.cast(x, kind) if x.shape == shape else None
    if name in ("transpose", "permute"):
        order = [each % len(shape) for each in given.get("dims") or range(len(shape))]
        if name == "transpose":
            order[given["dim0"]], order[given["dim1"]] = order[given["dim1"]], order[given["dim0"]]
        moving = [each for each in order if x.shape[each] != 1]
        return b.reshape(x, shape) if moving == sorted(moving) else b.emit("permute", [x], shape, kind, order=order)
    if name == "slice" and x.shape == shape:
        return x
    if name in ("slice", "select", "repeat_interleave") and (axis is None or x.shape[axis] < 0):
        return None
    if name == "slice":
        return b.slice(x, axis, *slice(given["start"], given["end"], given["step"]).indices(x.shape[axis]))
    if name == "select":
        return b.reshape(b.slice(x, axis, index := given["index"] % x.shape[axis], index + 1), shape)
    if name == "repeat_interleave" and isinstance(given["repeats"], int):
        indices = torch.arange(x.shape[axis]).repeat_interleave(given["repeats"])
        return b.emit("gather", [x, indices], shape, kind, axis=axis % len(shape))
    if name in ("pad", "constant_pad_nd") and len(given["pad"]) == 2 and not (given["pad"][0] or given["value"]):
        return b.emit("pad", [x], shape, kind, widths=list(given["pad"]))
    return None


def _arithmetic(
    b: TraceBuilder, _: Names, name: str, given: dict[str, Any], shape: list[int], kind: str
) -> Value | None:
    x = given["x"]
    if name in ("add", "sub", "rsub", "mul", "div", "matmul"):
        if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
            return None
        pair = [b.cast(each, kind) for each in (x, given["other"])]
        return b.emit("sub", pair[::-1], shape, kind) if name == "rsub" else b.emit(name, pair, shape, kind)
    if not isinstance(x, Value):
        return None
    if name == "clamp" and not any(isinstance(given[key], Value | Tensor) for key in ("min", "max")):
        return b.emit("clamp", [x], shape, kind, low=given["min"], high=given["max"])
    x = b.cast(x, kind)
    if name in _UNARY or name == "gelu":
        return b.emit("gelu_tanh" if given.get("approximate") == "tanh" else name, [x], shape)
    if name == "square" or (name == "pow" and isinstance(given["exponent"], int | float)):
        return b.emit("pow", [x], shape, exponent=given.get("exponent", 2))
    if name == "mean" and [axis % len(x.shape) for axis in given.get("dim") or []] == [len(x.shape) - 1]:
        return b.reshape(b.emit("mean", [x], [*x.shape[:-1], 1]), shape)
    if name == "layer_norm" and len(given["normalized_shape"]) == 1:
        x = b.emit("layer_norm", [x], shape, eps=given["eps"])
        for op, operand in (("mul", given["weight"]), ("add", given["bias"])):
            x = x if operand is None else b.emit(op, [x, operand], shape)
        return x
    return None
