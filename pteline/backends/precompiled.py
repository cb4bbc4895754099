"""Calling a delegate that was compiled in another process from a graph that is being exported."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor
from torch.fx import Graph

MakeResults = Callable[..., Sequence[Tensor]]


class BytesOnDisk(bytes):
    """Stands for a delegate's program, which ExecuTorch only hashes, measures and hands to a `CopyingWriter`."""

    def __new__(cls, path: Path) -> Self:
        return super().__new__(cls, os.fsencode(path))

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self))

    def __len__(self) -> int:
        return self.path.stat().st_size

    def __deepcopy__(self, memo: object) -> Self:
        return self


class CopyingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, content: bytes) -> None:
        if isinstance(content, BytesOnDisk):
            with content.path.open("rb") as source:
                shutil.copyfileobj(source, self._file)
        else:
            self._file.write(content)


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
