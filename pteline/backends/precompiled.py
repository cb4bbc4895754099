"""Calling a delegate that was compiled in another process from a graph that is being exported."""

from collections.abc import Callable, Sequence
from typing import Any

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor
from torch.fx import Graph

MakeResults = Callable[..., Sequence[Tensor]]


class _ShapesOnly:
    """Stands where ExecuTorch keeps a delegate's source graph, which it reruns only to learn the results' shapes."""

    def __init__(self, make_results: MakeResults) -> None:
        self._make_results = make_results
        self.graph = Graph()  # the emitter looks here for debug handles
        self.graph.output(())

    def module(self) -> MakeResults:
        return self._make_results


def precompiled(
    backend_id: str,
    program: bytes,
    make_results: MakeResults,
    compile_specs: Sequence[Any] = (),
    named_data: Any = None,
) -> LoweredBackendModule:
    """`make_results` takes the delegate's arguments and returns tensors shaped and typed like its results."""
    module = LoweredBackendModule(_ShapesOnly(make_results), backend_id, program, list(compile_specs), named_data)
    # Its own __deepcopy__ needs a real source graph, and torch does not accept a subclass. Nothing in it changes.
    module.__deepcopy__ = lambda memo: module
    return module
