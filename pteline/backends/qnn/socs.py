"""What each Qualcomm chip allows, from `configs/socs.yaml`."""

from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal

from pteline.documents import read_mapping
from pteline.records import Record

Feature = Literal["block_quantization", "fp16", "kv16", "weight_sharing"]


class Soc(Record):
    name: str
    product: str = ""
    architecture: int
    shard_budget_mb: int
    features: frozenset[Feature]

    def __str__(self) -> str:
        return f"{self.name} (HTP v{self.architecture})"


@cache
def known_socs() -> dict[str, Soc]:
    content = read_mapping(Path(str(resources.files("pteline.configs"))) / "socs.yaml")
    return {
        name: Soc(name=name, **content["architectures"][soc["architecture"]] | soc)
        for name, soc in content["socs"].items()
    }


def first_architecture_with(feature: Feature) -> int:
    return min(soc.architecture for soc in known_socs().values() if feature in soc.features)
