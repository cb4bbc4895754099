"""A backend that only exports and partitions is one file: this one, with ExecuTorch's stock XNNPACK partitioner."""

import json

from project import Project
from pteline.backends import BACKENDS
from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from tiny import write_config


class ToyOptions(TargetOptions):
    quantization: str = "none"


class Toy(Backend[ToyOptions]):
    name, title, delegate_id, options = "toy", "the toy", "XnnpackBackend", ToyOptions

    def partitioners(self):
        from executorch.backends.xnnpack.partition.config.gemm_configs import LinearConfig
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner(configs=[LinearConfig])]


def test_it_publishes_a_file_that_passes_the_whole_ladder(checkpoint, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", Toy())
    write_config(checkpoint.parent, it={"backend": "toy", "quantization": "none", "max_seq_len": 32})
    (project := Project(checkpoint.parent, "it")).build_here("publish it")
    (manifest,) = project.releases.glob("0001-*/manifest.json")
    checks = {
        c["name"]: c["passed"] for r in json.loads(manifest.read_text())["measurements"]["rungs"] for c in r["checks"]
    }
    assert checks["delegation"] and checks["stock_runner"] and checks["decode_parity"]
