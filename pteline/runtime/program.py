"""What a .pte holds, read from its header and flatbuffer without loading a weight."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from pteline.errors import InputError
from pteline.records import Record

_MATRIX_PRODUCTS = ("aten::linear", "aten::mm", "aten::addmm", "aten::bmm", "aten::convolution")


class TensorType(Record):
    dtype: str
    shape: list[int]  # the upper bound, if dynamic
    dynamic: bool
    planned: bool = False  # whether the program, not the caller, holds its memory

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" + (" or smaller" if self.dynamic else "")


class Method(Record):
    inputs: list[TensorType]
    outputs: list[TensorType]
    delegate_calls: dict[str, int]
    kernel_calls: dict[str, int]
    planned_bytes: int

    @property
    def undelegated_products(self) -> list[str]:
        return [name for name in self.kernel_calls if name in _MATRIX_PRODUCTS]


class ProgramSummary(Record):
    size_bytes: int
    methods: dict[str, Method]
    metadata: dict[str, Any]


def grouped(tensors: list[TensorType]) -> list[str]:
    """Runs of equal tensors, such as each layer's cache, as one entry."""
    runs = ((text, len(list(run))) for text, run in groupby(map(str, tensors)))
    return [text if count == 1 else f"{count} of {text}" for text, count in runs]


def check_is_program(path: Path) -> None:
    try:
        with path.open("rb") as file:
            header = file.read(8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a bundle's folder or a .pte file.") from None
    if header[4:6] != b"ET":
        raise InputError(f"{path} is not an ExecuTorch program. Give a bundle's folder or a .pte file.")


def summarize(path: Path) -> ProgramSummary:
    methods, metadata = {}, {}
    for plan in read_flatbuffer(path)[0].execution_plan:
        instructions = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
        outputs = [plan.values[index].val for index in plan.outputs]
        if not instructions and not plan.inputs:
            values = [_constant(output) for output in outputs]
            metadata[plan.name] = values[0] if len(values) == 1 else values
            continue
        delegates = (plan.delegates[i.delegate_index].id for i in instructions if hasattr(i, "delegate_index"))
        kernels = (plan.operators[i.op_index].name for i in instructions if hasattr(i, "op_index"))
        methods[plan.name] = Method(
            inputs=[_tensor_type(plan.values[index].val) for index in plan.inputs],
            outputs=[_tensor_type(output) for output in outputs],
            delegate_calls=Counter(delegates),
            kernel_calls=Counter(kernels),
            planned_bytes=sum(plan.non_const_buffer_sizes),
        )
    return ProgramSummary(size_bytes=path.stat().st_size, methods=methods, metadata=metadata)


def read_flatbuffer(path: Path) -> tuple[Any, int]:
    """ExecuTorch's own record of the program, and the offset in the file from which its segments count."""
    from executorch.exir._serialize._program import _flatbuffer_to_program, _get_extended_header

    check_is_program(path)
    damaged = InputError(f"{path} is cut short or damaged. Copy or export it again.")
    with path.open("rb") as file:
        try:
            header = _get_extended_header(file.read(64))
            file.seek(0)
            program = _flatbuffer_to_program(file.read(header.program_size if header else -1))
        except Exception:  # a bad offset can raise anything
            raise damaged from None
    if header and header.segment_base_offset + header.segment_data_size > path.stat().st_size:
        raise damaged
    return program, header.segment_base_offset if header else 0


def _tensor_type(value: Any) -> TensorType:
    if not hasattr(value, "sizes"):
        return TensorType(dtype=type(value).__name__.lower(), shape=[], dynamic=False)
    name = value.scalar_type.name.lower()
    dtype = {"long": "int64", "int": "int32", "float": "float32", "half": "float16", "byte": "uint8"}.get(name, name)
    planned = value.allocation_info is not None
    return TensorType(dtype=dtype, shape=value.sizes, dynamic=bool(value.shape_dynamism), planned=planned)


def _constant(value: Any) -> Any:
    fields = ("int_val", "bool_val", "double_val", "string_val")
    return next((getattr(value, field) for field in fields if hasattr(value, field)), str(_tensor_type(value)))
