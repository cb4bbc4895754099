"""Registers the stock kernels that language models use beyond ExecuTorch's core set."""

from importlib import import_module


def load_kernels() -> None:
    # The runtime comes first: the other libraries link against it.
    import_module("executorch.extension.pybindings.portable_lib")
    import_module("executorch.extension.llm.custom_ops.custom_ops")
    import_module("executorch.kernels.quantized")


def registered_delegates() -> list[str]:
    load_kernels()
    from executorch.runtime import Runtime

    return Runtime.get().backend_registry.registered_backend_names
