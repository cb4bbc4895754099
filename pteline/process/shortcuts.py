"""Making torch faster in a step's process, without changing what it computes."""

import sys
from functools import cache
from typing import Any


def take_shortcuts() -> None:
    """In those parts of torch that the job has imported."""
    if torch := sys.modules.get("torch"):
        _use_fastest_products(torch)
    if export := sys.modules.get("torch._export.utils"):
        _list_operators_once(export)


def _use_fastest_products(torch: Any) -> None:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN is 1.6 times as fast.

    Allowing bfloat16 is torch's only way to pick oneDNN, which takes up the offer only on a processor with AMX.
    """
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_amx_tile_supported():
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"


@cache
def _list_operators_once(export: Any) -> None:
    """Every decomposition would look up all of the dispatcher's operators again, once for each namespace."""
    if look_up := getattr(export, "_materialize_cpp_cia_ops", None):
        export._materialize_cpp_cia_ops = cache(look_up)
