"""shard: a folder with all that lowering one run of layers reads, and nothing else."""

from pathlib import Path

from pteline.backends.sharding import SHARD_FILE, Shard
from pteline.files import link_or_copy
from pteline.model.graph import GRAPH_FILE
from pteline.quant.encodings import ENCODINGS_FILE


def cut_shard(out: Path, layers: tuple[int, int], blocks: list[str], quantized: Path) -> None:
    for name in [ENCODINGS_FILE, *(f"{block}.safetensors" for block in blocks)]:
        link_or_copy(quantized / name, out / name)
    if (quantized / GRAPH_FILE).exists():
        link_or_copy(quantized / GRAPH_FILE, out / GRAPH_FILE)
    Shard(start=layers[0], stop=layers[1]).write(out / SHARD_FILE)
