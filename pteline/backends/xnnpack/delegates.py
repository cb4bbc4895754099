"""Compiling a piece into an XNNPACK delegate, or stamping it from the delegate of a piece of the same form.

A delegate names its weights by their SHA-256 and holds none itself. Two pieces that differ only in their numbers
therefore compile to bytes that differ only in those names.
"""

import hashlib
import operator
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, nn

from pteline.backends.xnnpack.modules import DynamicLinear
from pteline.errors import PtelineError

DATA_ALIGNMENT = 16

_SHA256 = re.compile(rb"[0-9a-f]{64}")
# The backend's other passes are for clones, convolutions, and the like, and each traces the whole graph again.
_ONLY_LINEAR_PASS = CompileSpec("dqlinear_partitioner", b"")


@dataclass(frozen=True)
class Delegate:
    program: bytes
    named_data: dict[str, Any]  # bytes, or where they lie on disk
    # The partitioner picks its own order: the piece's input for each argument, the result for each piece's output.
    arguments: list[int]
    results: list[int]


class _Partitioner(XnnpackPartitioner):  # type: ignore[misc]
    def __init__(self, every_pass: bool) -> None:
        super().__init__()
        self._every_pass = every_pass

    def partition(self, exported_program: Any) -> Any:
        """The stock partitioner leaves the constants of elementwise operators, such as a norm's weight, outside."""
        if not self._every_pass and not any("clone" in str(node.target) for node in exported_program.graph.nodes):
            self.delegation_spec: Any = self.delegation_spec._replace(compile_specs=[_ONLY_LINEAR_PASS])
        result = super().partition(exported_program)
        tag_constant_data(result.tagged_exported_program)
        return result


def compile_piece(
    name: str, module: nn.Module, inputs: tuple[Tensor, ...], dynamic_shapes: Any = None, every_pass: bool = False
) -> Delegate:
    exported = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(exported, partitioner=[_Partitioner(every_pass)], compile_config=config)
    program = edge.exported_program()
    calls = [node for node in program.graph.nodes if node.op == "call_function" and node.target is not operator.getitem]
    if [call.target for call in calls] != [executorch_call_delegate]:
        refused = sorted({call.target.__name__ for call in calls if call.target is not executorch_call_delegate})
        raise PtelineError(f"XNNPACK did not take {name} whole; it refused {', '.join(refused)}. Try another recipe.")
    lowered_node, *arguments = calls[0].args
    lowered = getattr(program.graph_module, lowered_node.target)
    store = lowered.named_data_store_output
    return Delegate(
        program=lowered.processed_bytes,
        named_data={key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()},
        arguments=[program.graph_signature.user_inputs.index(argument.name) for argument in arguments],
        results=[result.args[1] for result in program.graph.output_node().args[0]],
    )


class Stamper:
    """Remembers one compiled piece of each form."""

    def __init__(self) -> None:
        self._templates: dict[str, tuple[Delegate, list[str]]] = {}

    def remember(self, module: nn.Module, delegate: Delegate) -> None:
        keys = [key for key, _ in _constants(module)]
        # Only if we can predict every byte that the compiler stored may we store them in its place.
        if set(keys) == delegate.named_data.keys():
            self._templates[_form(module)] = (replace(delegate, named_data={}), keys)

    def stamp(self, module: nn.Module) -> Delegate | None:
        if _form(module) not in self._templates:
            return None
        template, old_keys = self._templates[_form(module)]
        constants = _constants(module)
        renames = {(_sha(old), _sha(new)) for old, (new, _) in zip(old_keys, constants, strict=True)}
        new_names = dict(renames)
        if len(new_names) < len(renames):
            return None  # two tensors were equal in the template and differ here
        program = _SHA256.sub(lambda match: new_names[match.group()], template.program)
        return replace(template, program=program, named_data=dict(constants))


def _form(module: nn.Module) -> str:
    shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in module.named_buffers()]
    children = [(type(child), getattr(child, "encoding", None), child.extra_repr()) for child in module.modules()]
    return repr((shapes, children))


def _constants(module: nn.Module) -> list[tuple[str, bytes]]:
    """The named data that the compiler stores for a module."""
    constants = []
    for child in module.modules():
        if not isinstance(child, DynamicLinear):
            constants += [named_bytes(tensor) for tensor in child.buffers(recurse=False)]
            continue
        codes: Tensor = child.codes
        if child.encoding.bits == 4:
            nibbles = (codes + 8).to(torch.uint8)
            codes = nibbles[:, 1::2] << 4 | nibbles[:, 0::2]
        constants += [
            named_bytes(codes),
            named_bytes(child.scales.to(getattr(torch, child.encoding.scale_dtype)), "scale_"),
        ]
        constants += [] if child.bias is None else [named_bytes(child.bias)]
    return constants


def named_bytes(tensor: Tensor, prefix: str = "") -> tuple[str, bytes]:
    content = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return prefix + hashlib.sha256(content).hexdigest(), content


def _sha(key: str) -> bytes:
    return key[-64:].encode()
