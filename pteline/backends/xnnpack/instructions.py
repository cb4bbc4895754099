"""Writing a method's instructions directly, for what torch.export cannot say: views of the cache, and branches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize.padding import aligned_size
from executorch.exir.scalar_type import ScalarType

from pteline.backends.xnnpack.backend import Xnnpack
from pteline.backends.xnnpack.delegates import Delegate

_ARENA, _ALIGNMENT = 1, 64
_CONSTANTS = {type(None): lambda _: schema.Null(), bool: schema.Bool, int: schema.Int, float: schema.Double}


@dataclass(frozen=True)
class Value:
    """A tensor or a number of the method, which exists when it runs."""

    index: int


class Instructions:
    """Takes over a method's instructions as `earlier`, and writes new ones in their place."""

    def __init__(self, program: schema.Program, method: str) -> None:
        (self._plan,) = (plan for plan in program.execution_plan if plan.name == method)
        self._program, self._delegates, (chain,) = program, dict[bytes, int](), self._plan.chains
        self.earlier = [instruction.instr_args for instruction in chain.instructions]
        self._written = chain.instructions = []

    def write(self, instruction: Any) -> None:
        self._written.append(schema.Instruction(instruction))

    def arguments(self, instruction: Any, kernel: str) -> list[Value] | None:
        """Return nothing unless it calls that kernel."""
        is_call = isinstance(instruction, schema.KernelCall)
        if is_call and self._plan.operators[instruction.op_index].name == kernel:
            return [Value(index) for index in instruction.args]
        return None

    def sizes(self, tensor: Value) -> list[int]:
        """Return the largest that it can have."""
        return list(self._plan.values[tensor.index].val.sizes)

    def kernel(self, name: str, *arguments: Any) -> Value:
        """Call a stock kernel, which writes to its last argument."""
        indices = [self._index(argument) for argument in arguments]
        if (operator := schema.Operator(*name.split("."))) not in self._plan.operators:
            self._plan.operators.append(operator)
        returned = indices[-1:] if operator.overload.endswith("out") else []
        self.write(schema.KernelCall(self._plan.operators.index(operator), indices + returned))
        return Value(indices[-1])

    def delegate(self, delegate: Delegate, inputs: Sequence[Value], result: Value) -> None:
        """All calls of one delegate share its instance, and so its workspace."""
        if delegate.program not in self._delegates:
            inline, self._delegates[delegate.program] = self._program.backend_delegate_data, len(self._plan.delegates)
            place = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(inline))
            self._plan.delegates.append(schema.BackendDelegate(Xnnpack.delegate_id, place, []))
            inline.append(schema.BackendDelegateInlineData(delegate.program))
        indices = [inputs[place].index for place in delegate.arguments]
        self.write(schema.DelegateCall(self._delegates[delegate.program], [*indices, result.index]))

    @contextmanager
    def only_if(self, condition: Value | None) -> Iterator[None]:
        """Without a condition, what is written in it always runs."""
        if condition:
            self.write(jump := schema.JumpFalseCall(condition.index, 0))
        yield
        if condition:
            jump.destination_instruction = len(self._written)

    def tensor(self, *sizes: int) -> Value:
        """Return one of floats with memory of its own, which may shrink from these sizes."""
        offset = aligned_size(self._plan.non_const_buffer_sizes[_ARENA], _ALIGNMENT)
        # XNNPACK may read a little past the end.
        self._plan.non_const_buffer_sizes[_ARENA] = offset + 4 * prod(sizes) + _ALIGNMENT
        return self._tensor_at(schema.AllocationDetails(_ARENA, offset % 2**32, offset >> 32), sizes)

    def view(self, tensor: Value, *sizes: int) -> Value:
        """Return a tensor in the same memory. It costs no instruction."""
        return self._tensor_at(self._plan.values[tensor.index].val.allocation_info, sizes)

    def _tensor_at(self, place: schema.AllocationDetails, sizes: Sequence[int]) -> Value:
        order, bounded = list(range(len(sizes))), schema.TensorShapeDynamism.DYNAMIC_BOUND
        return self._add(schema.Tensor(ScalarType.FLOAT, 0, list(sizes), order, False, 0, 0, place, bounded))

    def _index(self, argument: Any) -> int:
        if isinstance(argument, list):
            argument = self._add(schema.IntList([self._index(each) for each in argument]))
        return (argument if isinstance(argument, Value) else self._add(_CONSTANTS[type(argument)](argument))).index

    def _add(self, value: Any) -> Value:
        self._plan.values.append(schema.EValue(value))
        return Value(len(self._plan.values) - 1)
