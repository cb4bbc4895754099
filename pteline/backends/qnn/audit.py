"""Proof, from the finished file alone, that tensors which cross between graphs mean the same on both sides.

The runner copies the KV cache as bytes, and a shard hands raw integers to the next. This reads the wiring from the
program and the encodings from the compiler's binaries; it trusts neither our table nor our names.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pteline.backends.qnn.compiler import Binary, Port, read_binary
from pteline.backends.qnn.options import DELEGATE_ID, OPTIONS_KEY
from pteline.evaluation.measurements import EncodingAudit, SharedEncoding
from pteline.runtime.contracts import DECODE_METHOD, PREFILL_METHOD
from pteline.runtime.program import read_flatbuffer


def audit_encodings(model: Path) -> EncodingAudit:
    places: dict[str, dict[str, str]] = defaultdict(dict)
    for tensor, place, port in _uses(model):
        places[tensor][place] = str(port.encoding or port.dtype)
    tensors, mismatches = [], []
    for tensor, encodings in places.items():
        (first, expected), *others = encodings.items()
        if others:
            tensors.append(SharedEncoding(tensor=tensor, encoding=expected, places=list(encodings)))
        if differing := next((place for place, encoding in others if encoding != expected), None):
            mismatches.append(f"{tensor} is ({expected}) as {first}, but ({encodings[differing]}) as {differing}")
    return EncodingAudit(tensors=tensors, mismatches=mismatches)


def _uses(model: Path) -> Iterator[tuple[str, str, Port]]:
    """Each argument and result of each delegate call: the tensor, where it is used, and how it is encoded there."""
    program, base = read_flatbuffer(model)

    @cache
    def binary_in(segment: int, options: bytes) -> Binary:
        with model.open("rb") as file:
            file.seek(base + program.segments[segment].offset)
            return read_binary(file.read(program.segments[segment].size), options)

    for plan in (plan for plan in program.execution_plan if plan.name in (DECODE_METHOD, PREFILL_METHOD)):
        names = _contract_names(plan)
        steps = [step.instr_args for step in plan.chains[0].instructions if hasattr(step.instr_args, "delegate_index")]
        calls = [(step, plan.delegates[step.delegate_index]) for step in steps]
        for shard, (call, delegate) in enumerate((pair for pair in calls if pair[1].id == DELEGATE_ID), start=1):
            options = next(bytes(spec.value) for spec in delegate.compile_specs if spec.key == OPTIONS_KEY)
            ports = binary_in(delegate.processed.index, options).graphs[plan.name]
            roles = [("input", port) for port in ports.inputs] + [("output", port) for port in ports.outputs]
            for value, (role, port) in zip(call.args, roles, strict=True):
                if value not in names:  # a shard may hand on the first residual too
                    edge = f"the edge after shard {shard}"
                    names[value] = f"the second edge after shard {shard}" if edge in names.values() else edge
                yield (
                    names[value],
                    f"{'new ' * (role == 'input' and value in plan.outputs)}{role} of {plan.name}, shard {shard}",
                    port,
                )


def _contract_names(plan: Any) -> dict[int, str]:
    """What the runner takes each of a method's inputs and outputs for, by position."""
    layers = range((len(plan.outputs) - 1) // 2)
    caches = [f"the {kind} cache of layer {layer}" for kind in "KV" for layer in layers]
    shapes = [plan.values[index].val.sizes for index in plan.inputs[:3]]
    leading = ["tokens", "mask", *(["window mask"] if shapes[2:] == shapes[1:2] else []), "positions"]
    inputs = dict(zip(plan.inputs, [*leading, *caches], strict=False))
    return inputs | dict(zip(plan.outputs, ["logits", *caches], strict=False))
