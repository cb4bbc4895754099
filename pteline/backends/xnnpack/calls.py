"""Calling a lowered piece from a method, with its weights left on disk."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path

from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import Tensor, nn

from pteline.backends.precompiled import MakeResults, precompiled
from pteline.backends.xnnpack.backend import Xnnpack
from pteline.backends.xnnpack.delegates import DATA_ALIGNMENT, Delegate
from pteline.backends.xnnpack.lowering import DATA_FOLDER, LoweredPiece

# From one of a piece's inputs to the shapes of its outputs.
Shapes = Callable[[Tensor], Sequence[Sequence[int]]]


class PieceCall(nn.Module):
    """It returns what the piece's module does. `aliased` has the keys of data that the file holds elsewhere."""

    def __init__(self, lowered: LoweredPiece, folder: Path, shapes: Shapes, aliased: Container[str] = ()) -> None:
        super().__init__()
        self.arguments, self.results = lowered.arguments, lowered.results

        def make_results(x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            wanted = shapes(x)
            return tuple(x.new_empty(wanted[lowered.results.index(index)]) for index in range(len(wanted)))

        data = NamedDataStore()
        for key in (key for key in lowered.data_keys if key not in aliased):
            data.add_named_data(key, FileBackedData(str(folder / DATA_FOLDER / key)), DATA_ALIGNMENT)
        program = (folder / lowered.program_file).read_bytes()
        self.delegate = precompiled(
            Xnnpack.delegate_id, program, make_results, named_data=data.get_named_data_store_output()
        )

    def forward(self, *inputs: Tensor) -> Tensor | list[Tensor]:
        results = self.delegate(*(inputs[index] for index in self.arguments))
        return [results[index] for index in self.results] if len(results) > 1 else results[0]


def delegate_call(delegate: Delegate, make_results: MakeResults) -> nn.Module:
    """Of one that was compiled in this process. It takes its arguments in the partitioner's order."""
    data = NamedDataStore()
    for key, content in delegate.named_data.items():
        data.add_named_data(key, content, DATA_ALIGNMENT)
    return precompiled(
        Xnnpack.delegate_id, delegate.program, make_results, named_data=data.get_named_data_store_output()
    )
