"""Registers the stock kernels that language models use beyond ExecuTorch's core set."""

import sys
from importlib import import_module

_RUNTIME = "executorch.extension.pybindings.portable_lib"


def load_kernels() -> None:
    # The runtime comes first: the other libraries link against it.
    import_module(_RUNTIME)
    import_module("executorch.extension.llm.custom_ops.custom_ops")
    import_module("executorch.kernels.quantized")


def limit_threads(count: int) -> None:
    """Only a process that has yet to import the runtime is changed, since loaded programs point to its threads."""
    if _RUNTIME not in sys.modules and (runtime := import_module(_RUNTIME))._threadpool_get_thread_count() > count:
        runtime._unsafe_reset_threadpool(count)


def registered_delegates() -> list[str]:
    load_kernels()
    from executorch.runtime import Runtime

    return Runtime.get().backend_registry.registered_backend_names
