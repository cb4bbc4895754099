"""Importing OpenVINO with its telemetry off. Importing it in any other way sends an event."""

import os
import sys
from importlib import import_module
from typing import Any

from pteline.errors import UnavailableError


def load(name: str = "openvino") -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    # Older releases of the package ignore the variable. Without the package, OpenVINO uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


def instruction_set() -> str:
    """The one that this machine's blobs are compiled for. OpenVINO loads a blob on no other."""
    if "ONEDNN_MAX_CPU_ISA" in os.environ and "OV_CPU_MAX_ISA" not in os.environ and not computes_in_float32():
        raise UnavailableError(
            "ONEDNN_MAX_CPU_ISA limits OpenVINO's kernels, and it would still ask them for bfloat16. "
            "Set OV_CPU_MAX_ISA to the same value, or unset both."
        )
    ov, ops = load(), load("openvino.opset13")
    x, core = ops.parameter([1], ov.Type.f32), ov.Core()
    needs = core.compile_model(ov.Model([ops.relu(x)], [x]), "CPU").get_property("RUNTIME_REQUIREMENTS")
    return needs.rpartition("isa=")[2]


def computes_in_float32() -> bool:
    """By default, which is all that the delegate asks for. A CPU that has a 16-bit type uses that."""
    return load().Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == load().Type.f32
