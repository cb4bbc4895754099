"""A layer type is one file: this one adds Arcee's MLP, which has no gate, and the family that has it."""

import sys
from typing import Literal

import pytest

from project import Project, needs_npu
from pteline.errors import InputError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.model import config
from pteline.model.base_config import BaseConfig
from pteline.quant.simulation import QuantizedModel
from tiny import save_tiny, write_config

NPU = {"backend": "qnn", "soc": "SM8650", "weight_sharing": False}


def describe(b, x, spec, index):
    inner = b.linear("up_proj", x, spec.intermediate_size, source="mlp.up_proj")
    if spec.layer_types_of(index)[1] == "squared_relu_mlp":
        inner = b.op("pow", "squared", b.op("relu", "relu", inner), exponent=2)
    else:
        inner = b.op("silu", "silu", inner)
    return b.linear("down_proj", inner, spec.hidden_size, source="mlp.down_proj")


class ArceeConfig(BaseConfig):
    hidden_act: Literal["relu2", "silu"]

    def traits(self):
        mlp = "squared_relu_mlp" if self.hidden_act == "relu2" else "silu_mlp"
        return {"layer_types": [("attention", mlp)] * self.num_hidden_layers}


@pytest.fixture
def arcee(monkeypatch, tmp_path):
    """Puts this module where `layers/` and `families/` would have their files."""
    for name in ("layers.squared_relu_mlp", "layers.silu_mlp", "families.arcee"):
        monkeypatch.setitem(sys.modules, f"pteline.model.{name}", sys.modules[__name__])
    monkeypatch.setattr(config, "FAMILIES", [*config.FAMILIES, "arcee"])

    def project(activation, target):
        save_tiny(tmp_path / "checkpoint", model_type="arcee", hidden_act=activation)
        write_config(tmp_path, it=target | {"max_seq_len": 64, "prefill_ar_len": 16})
        return Project(tmp_path, "it")

    return project


@pytest.mark.parametrize(
    ("activation", "target"),
    [
        pytest.param("relu2", {"backend": "openvino", "quantization": "8w"}, id="openvino"),
        pytest.param("relu2", {"backend": "xnnpack", "quantization": "8da8w"}, id="xnnpack"),
        pytest.param("silu", NPU, id="qnn", marks=needs_npu()),
    ],
)
def test_it_is_rotated_rounded_lowered_and_validated_against_transformers(activation, target, arcee):
    built = arcee(activation, target).build_here("validate it gates")
    verdict = Verdict.read(built["validate it gates"] / VERDICT_FILE)
    assert verdict.passed, verdict.message
    assert QuantizedModel(built["quantize it"]).encodings.rotated and "calibrate graph" not in built


def test_a_backend_that_lacks_one_of_its_operators_refuses_it_before_the_work(arcee):
    with pytest.raises(InputError, match="no NPU graph for a model with relu"):
        arcee("relu2", NPU).request()
