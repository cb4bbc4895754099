"""Wrapping the blob as TextLLMRunner's `forward`, and putting what GenAI loads beside it."""

from pathlib import Path

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import Tensor, nn

from pteline.backends.fixed_cache import token_count
from pteline.backends.openvino.backend import BLOB_FILE, Openvino
from pteline.backends.openvino.genai import GENAI_MODEL, write_genai_files
from pteline.backends.precompiled import precompiled
from pteline.backends.writing import metadata_of, write_program
from pteline.checkpoint.tokenizer import TokenSettings
from pteline.files import link_or_copy
from pteline.ir.graph import GRAPH_FILE, Graph
from pteline.model.reader import Checkpoint
from pteline.store.bundle import MODEL_FILE


class _Forward(nn.Module):
    """The cache is the state of the delegate's own request. Its result has a fixed shape, since it resizes none."""

    def __init__(self, blob: bytes, vocabulary: int) -> None:
        super().__init__()
        device = [CompileSpec("device", b"CPU")]
        self.delegate = precompiled(Openvino.delegate_id, blob, lambda *_: (torch.empty(1, vocabulary),), device)

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        return self.delegate(tokens, position)[0]


def assemble(
    out: Path,
    tokens: TokenSettings,
    quantized: Path,
    lowered: list[Path],
    max_seq_len: int,
    prefill_ar_len: int,
    checkpoint: Checkpoint | None = None,
) -> None:
    """`checkpoint` is given if the bundle is for GenAI too."""
    graph, length = Graph.read(quantized / GRAPH_FILE), token_count(prefill_ar_len)
    inputs = (torch.zeros(1, length.max, dtype=torch.int64), torch.zeros(1, dtype=torch.int64))
    module = _Forward((lowered[0] / BLOB_FILE).read_bytes(), graph.width)
    forward = torch.export.export(module, inputs, dynamic_shapes=({1: length}, None))
    metadata = metadata_of(graph, tokens, max_seq_len, prefill_ar_len)
    # The delegate frees a segment once it has imported it, and OpenVINO goes on reading the weights there.
    write_program(out / MODEL_FILE, {"forward": forward}, metadata, inline_delegates=True)
    if checkpoint:
        for path in lowered[0].glob(f"{Path(GENAI_MODEL).stem}.*"):
            link_or_copy(path, out / path.name)
        write_genai_files(out, checkpoint.tokenizer(), max_seq_len)
