"""A graph whose pieces are calls of delegates, with their weights left on disk."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch import Tensor, nn

from pteline.backends.modules import Applied, GraphModule, Modules
from pteline.backends.precompiled import MakeResults, precompiled
from pteline.backends.xnnpack.backend import Xnnpack
from pteline.backends.xnnpack.delegates import DATA_ALIGNMENT, Delegate, named_bytes
from pteline.backends.xnnpack.lowering import DATA_FOLDER, PIECES_FILE, LoweredShard
from pteline.backends.xnnpack.modules import XnnpackModules
from pteline.backends.xnnpack.pieces import cut_graph, sized
from pteline.ir.graph import Node
from pteline.quant.simulation import QuantizedModel


class DelegateCall(nn.Module):
    """It takes and gives tensors in the order of the module that was compiled, and so does `make_results`."""

    def __init__(self, delegate: Delegate, make_results: MakeResults) -> None:
        super().__init__()
        self.arguments, self.results, data = delegate.arguments, delegate.results, NamedDataStore()
        for key, content in delegate.named_data.items():
            data.add_named_data(key, content, DATA_ALIGNMENT)

        def reordered(*given: Tensor) -> tuple[Tensor, ...]:
            return _in_turn(make_results(*_in_turn(given, self.arguments)), self.results)

        named = data.get_named_data_store_output()
        self.delegate = precompiled(Xnnpack.delegate_id, delegate.program, reordered, named_data=named)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        results = self.delegate(*(inputs[index] for index in self.arguments))
        return [results[index] for index in self.results]


def _in_turn(tensors: Sequence[Tensor], places: list[int]) -> tuple[Tensor, ...]:
    return tuple(tensors[places.index(place)] for place in range(len(places)))


class Calls(Modules):
    """The modules of a lowered graph. `aliases` is the named data that a lookup holds too, once all are made."""

    def __init__(self, quantized: Path, lowered: list[Path]) -> None:
        super().__init__(QuantizedModel(quantized))
        self._nodes, self._pieces = cut_graph(self.model.graph)
        shards = {folder: LoweredShard.read(folder / PIECES_FILE).pieces for folder in lowered}
        self._lowered = {name: (folder, piece) for folder, pieces in shards.items() for name, piece in pieces.items()}
        self._tables = {
            node.name: XnnpackModules(self.model).embedding(node) for node in self.model.graph.with_op("embedding")
        }
        first = [node.name for node in self.model.graph.blocks[0].nodes if self.model.encodings.shared_table]
        shared = [table for name, table in self._tables.items() if name in first]
        self._held = dict(named_bytes(tensor) for table in shared for tensor in table.buffers())
        self.aliases: dict[str, bytes] = {}

    def module(self, result: str, given: str | None = None) -> GraphModule:
        """Return the part of the graph that leads to `result`. `given` is a node whose value the runner brings."""
        nodes = [node.changed(op="input", inputs=[]) if node.name == given else node for node in self._nodes]
        return GraphModule(nodes, [result], self)

    def embedding(self, node: Node) -> nn.Module:
        return self._tables[node.name]

    def pick(self, node: Node) -> nn.Module:
        return Applied(itemgetter(node.settings["index"]))

    def call(self, node: Node) -> nn.Module:
        piece, (folder, lowered) = self._pieces[node.name], self._lowered[node.name]

        def make_results(x: Tensor, *_: Tensor) -> list[Tensor]:
            return [x.new_empty(sized(output, x.shape[piece.inputs[0].token_axis])) for output in piece.outputs]

        self.aliases |= {key: self._held[key[-64:]] for key in lowered.data_keys if key[-64:] in self._held}
        data = {
            key: FileBackedData(str(folder / DATA_FOLDER / key)) for key in lowered.data_keys if key not in self.aliases
        }
        program = (folder / lowered.program_file).read_bytes()
        return DelegateCall(Delegate(program, data, lowered.arguments, lowered.results), make_results)
