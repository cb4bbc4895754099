"""Qualcomm's compiler, through ExecuTorch's binding: netlists to a context binary, and a binary's tensors back.

ExecuTorch's own route traces a graph and runs some eighty Python passes to arrive at the same operators.
"""

import contextlib
import ctypes
import hashlib
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy
from executorch.backends.qualcomm.serialization import qc_schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

from pteline.backends.qnn.netlist import ChannelScales, Netlist, Operator, Wire
from pteline.backends.qnn.sdk import load_sdk
from pteline.errors import PtelineError
from pteline.quant.encodings import StaticEncoding
from pteline.records import Record

_native: Any = import_module("executorch.backends.qualcomm.python.PyQnnManagerAdaptor")

_PARAMETER_TYPES = {"uint32": "UINT_32", "int32": "INT_32", "float32": "FLOAT_32"}
_PORT_TYPES = {"UFIXED_POINT_8": "uint8", "UFIXED_POINT_16": "uint16", "INT_32": "int32", "FLOAT_32": "float32"}
_M_PERTURB = -6
_SIGNATURE = slice(4, 12)  # in the header that ExecuTorch puts before the binary


class Port(Record):
    """An input or output of a compiled graph."""

    name: str
    dtype: str
    shape: list[int]
    encoding: StaticEncoding | None


class Ports(Record):
    """In the order in which the runtime binds a delegate's arguments."""

    inputs: list[Port]
    outputs: list[Port]


class Binary(Record):
    graphs: dict[str, Ports]
    spill_fill_bytes: int


def compile_options(soc: str, is_float: bool, weight_sharing: bool, spill_fill_bytes: int = 0) -> bytes:
    """With a spill-fill size, the shards share one scratch buffer of that size on the device."""
    precision = qc_schema.QnnExecuTorchHtpPrecision
    htp = qc_schema.QnnExecuTorchHtpBackendOptions(
        performance_mode=qc_schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst,
        precision=precision.kHtpFp16 if is_float else precision.kHtpQuantized,
        use_weight_sharing=weight_sharing,
        use_multi_contexts=bool(spill_fill_bytes),
        max_sf_buf_size=spill_fill_bytes,
    )
    options = qc_schema.QnnExecuTorchOptions(
        qc_schema._soc_info_table[qc_schema.QcomChipset[soc]],
        qc_schema.QnnExecuTorchBackendOptions(qc_schema.QnnExecuTorchBackendType.kHtpBackend, htp_options=htp),
        log_level=qc_schema.QnnExecuTorchLogLevel.kLogLevelError,
        # Without it, a phone copies the whole cache to the NPU on every call. Ordinary buffers still work with it.
        shared_buffer=True,
    )
    return option_to_flatbuffer(options)


def compile_graphs(graphs: Mapping[str, Netlist], options: bytes) -> bytearray:
    """One context binary that holds each graph under its method's name."""
    with _zeroed_memory(), _manager(options) as manager:
        _check(manager.InitContext(list(graphs)), "create a context")
        binary = bytearray(manager.Compile(list(graphs), [_operators(graph) for graph in graphs.values()]).data)
    if not binary:
        raise RuntimeError("Qualcomm's compiler refused the graph")
    # The runtime tells binaries apart by a timestamp. A digest does that too, and keeps the clock out of the release.
    binary[_SIGNATURE] = hashlib.sha256(memoryview(binary)[_SIGNATURE.stop :]).digest()[:8]
    return binary


def read_binary(binary: bytes, options: bytes) -> Binary:
    """Needs only the binary's table of contents, so it works on shared weights too."""
    graphs = {}
    with _manager(options, binary) as manager:
        _check(manager.InitContextCache(), "read the binary")
        for name in manager.GetGraphNames():
            _check(manager.AllocateTensor(name), "list the tensors")
            inputs, outputs = manager.GetGraphInputs(name), manager.GetGraphOutputs(name)
            graphs[name] = Ports(inputs=list(map(_port, inputs)), outputs=list(map(_port, outputs)))
        return Binary(graphs=graphs, spill_fill_bytes=manager.GetSpillFillBufferSize())


@contextlib.contextmanager
def _zeroed_memory() -> Iterator[None]:
    """The compiler copies memory that it never wrote into the binary, which would then differ from run to run."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_PERTURB, 0xFF)  # glibc fills new blocks with the complement
    try:
        yield
    finally:
        libc.mallopt(_M_PERTURB, 0)


@contextlib.contextmanager
def _manager(*arguments: bytes) -> Iterator[Any]:
    load_sdk()
    manager = _native.QnnManager(*arguments)  # it points into the arguments, which live until this block ends
    _check(manager.InitBackend(), "start")
    yield manager
    manager.Destroy()


def _check(status: Any, action: str) -> None:
    if status.value:
        raise PtelineError(
            f"Qualcomm's library failed to {action}. Not every QAIRT release works under ExecuTorch: "
            "unset QNN_SDK_ROOT and install the `qnn` extra."
        )


def _port(tensor: Any) -> Port:
    kind = tensor.GetDataType().name.removeprefix("QNN_DATATYPE_")
    encoding = None
    if "FIXED_POINT" in kind:
        ((scale, offset),) = tensor.GetEncodings().data
        encoding = StaticEncoding(bits=int(kind.rpartition("_")[2]), scale=scale, zero_point=-offset)
    dtype = _PORT_TYPES.get(kind, kind.lower())
    return Port(name=tensor.GetName(), dtype=dtype, shape=tensor.GetDims().tolist(), encoding=encoding)


def _operators(graph: Netlist) -> list[Any]:
    # The runtime sorts inputs by this number, and knows outputs by their prefix.
    tensors = {w: _tensor(w, f"input_{n}_{name}", "APP_WRITE") for n, (name, w) in enumerate(graph.inputs.items())}
    tensors |= {wire: _tensor(wire, f"output_{name}", "APP_READ") for name, wire in graph.outputs.items()}
    operators = []
    for number, node in enumerate(graph.nodes):
        for wire in (*node.inputs, *node.outputs):
            if wire not in tensors:
                tensors[wire] = _tensor(wire, f"t{len(tensors)}", "NATIVE" if wire.data is None else "STATIC")
        operators.append(_operator(f"{node.kind}_{number}", node, tensors))
    return operators


def _operator(name: str, node: Operator, tensors: Mapping[Wire, Any]) -> Any:
    operator = _native.PyQnnOpWrapper(name, "qti.aisw", node.kind)
    operator.AddInputTensors([tensors[wire] for wire in node.inputs])
    operator.AddOutputTensors([tensors[wire] for wire in node.outputs])
    for key, value in node.parameters.items():
        dtype = _data_type(_PARAMETER_TYPES[value.dtype.name])
        if value.ndim:
            operator.AddTensorParam(key, dtype, value.ndim, list(value.shape), value, True)
        else:
            operator.AddScalarParam(key, dtype, {"data": value})
    return operator.GetOpWrapper()


def _tensor(wire: Wire, name: str, role: str) -> Any:
    dtype, kind, details = _encoded(wire)
    data = numpy.array([]) if wire.data is None else numpy.ascontiguousarray(wire.data)
    if kind == "BW_AXIS_SCALE_OFFSET":
        data = data & 0x0F  # this encoding reads the low four bits, and wants the others clear
    return _native.TensorWrapper(
        name.replace(".", "_"),
        getattr(_native.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{role}"),
        _data_type(dtype),
        getattr(_native.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{kind}"),
        details,
        len(wire.shape),
        list(wire.shape),
        [],
        data,
        wire.data is not None,
    )


def _encoded(wire: Wire) -> tuple[str, str, dict[str, Any]]:
    """QNN's data type, kind of encoding and the encoding's fields."""
    scheme = wire.encoding
    if scheme is None:
        return "BOOL_8" if wire.is_flag else "INT_32" if wire.is_index else "FLOAT_32", "UNDEFINED", {}
    if not isinstance(scheme, ChannelScales):
        return f"UFIXED_POINT_{scheme.bits}", "SCALE_OFFSET", {"scale": scheme.scale, "offset": -scheme.zero_point}
    pairs = numpy.zeros(len(scheme.scales), dtype=[("scale", numpy.float32), ("offset", numpy.int32)])
    pairs["scale"] = scheme.scales
    axis = {"axis": len(wire.shape) - 1}
    if scheme.multiples is not None:
        storage = _native.Qnn_BlockwiseExpansionBlockScaleStorageType_t.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8
        blocks = {
            "block_scale_offset": pairs,
            "block_scales": scheme.multiples.flatten(),
            "num_blocks_per_axis": scheme.multiples.shape[1],
            "block_scale_bitwidth": 4,
            "block_storage_type": storage,
        }
        return "SFIXED_POINT_8", "BLOCKWISE_EXPANSION", axis | blocks
    if scheme.bits == 4:
        return "SFIXED_POINT_8", "BW_AXIS_SCALE_OFFSET", axis | {"scale_offset": pairs, "bitwidth": 4}
    return f"SFIXED_POINT_{scheme.bits}", "AXIS_SCALE_OFFSET", axis | {"scale_offset": pairs}


def _data_type(name: str) -> Any:
    return getattr(_native.Qnn_DataType_t, f"QNN_DATATYPE_{name}")
