"""The jobs of a backend that only exports and partitions."""

from pathlib import Path

from pteline.backends.fixed_cache import CachedDecoder
from pteline.backends.modules import GraphModule, Modules
from pteline.backends.writing import metadata_of, write_program
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.deferred import Function
from pteline.ir.passes import for_last_tokens
from pteline.quant.simulation import QuantizedModel
from pteline.runtime.kernels import load_kernels
from pteline.store.bundle import MODEL_FILE


def lower_nothing(out: Path, shard: Path) -> None:
    """A partitioner takes the whole graph, so all the work is in the assembly."""


def export_and_partition(
    out: Path,
    backend: Function,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
) -> None:
    load_kernels()
    graph = (model := QuantizedModel(quantized)).graph
    body = GraphModule(for_last_tokens(graph, shares_caches=True).nodes, [graph.result], Modules(model))
    methods = {"forward": CachedDecoder(body, max_seq_len, prefill_ar_len).exported()}
    write_program(
        out / MODEL_FILE, methods, metadata_of(graph, tokens, max_seq_len, prefill_ar_len), backend().partitioners()
    )
