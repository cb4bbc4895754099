"""Weights that stay on disk until they are asked for."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from pteline.checkpoint.tensor_index import TensorLocation
from pteline.errors import InputError


class LazyWeights:
    def __init__(self, folder: Path, index: Mapping[str, TensorLocation]) -> None:
        self._folder = folder
        self._index = index

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __getitem__(self, name: str) -> Tensor:
        location = self._index[name]
        path = self._folder / location.file
        # Mapping the file anew for each tensor lets its pages go when the tensor does.
        with safe_open(path, framework="pt") as file:
            tensor = file.get_tensor(location.name)
        if tensor.is_floating_point() and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise InputError(
                f"{path}: {location.name} holds NaN or infinity. Use a checkpoint from before it diverged."
            )
        return tensor


def weights_in(folder: Path) -> LazyWeights:
    """Every tensor in a folder of safetensors files that use our names."""
    index: dict[str, TensorLocation] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            index |= {name: TensorLocation(file=path.name, name=name) for name in file.keys()}  # noqa: SIM118
    return LazyWeights(folder, index)
