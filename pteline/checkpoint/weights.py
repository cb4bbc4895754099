"""Weights that stay on disk until they are asked for."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from pteline.checkpoint.names import THEIR_EMBEDDING
from pteline.checkpoint.stored import LowRank, StoredTensor, TensorPiece
from pteline.checkpoint.tensor_files import entries_in, read_tensor


class LazyWeights:
    def __init__(self, paths: Mapping[str, Path], index: Mapping[str, StoredTensor]) -> None:
        self._paths = paths
        self._index = index

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __getitem__(self, name: str) -> Tensor:
        stored = self._index[name]
        first, *others = map(self._read, stored.pieces)
        tensor = torch.cat([first, *others], stored.axis) if others else first
        if stored.interleaved_heads:
            tensor = tensor.view(stored.interleaved_heads, -1, 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        if stored.update is None:
            return tensor
        if name == THEIR_EMBEDDING:
            return self._merged(tensor.T, stored.update).T.contiguous()
        return self._merged(tensor, stored.update)

    def _read(self, piece: TensorPiece) -> Tensor:
        return read_tensor(self._paths[piece.file], piece.name)

    def _merged(self, weight: Tensor, update: LowRank) -> Tensor:
        """In float32, since half precision would round most of a small update away."""
        a, b = (self._read(piece).float() for piece in (update.a, update.b))
        merged = torch.addmm(weight.float(), b, a, alpha=update.scaling)
        if update.magnitude:
            merged *= self._read(update.magnitude).float()[:, None] / merged.norm(dim=1, keepdim=True).clamp(min=1e-30)
        return merged


def weights_in(folder: Path) -> LazyWeights:
    """Every tensor in a folder of safetensors files that use our names."""
    paths = {path.name: path for path in sorted(folder.glob("*.safetensors"))}
    pieces = [TensorPiece(file=file, name=name) for file, path in paths.items() for name in entries_in(path)]
    return LazyWeights(paths, {piece.name: StoredTensor(pieces=[piece]) for piece in pieces})
