"""A file of tensors, told apart by content: safetensors, or a PyTorch pickle. Only the second needs torch."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pteline.documents import check_not_a_pointer
from pteline.errors import InputError, as_named_error

if TYPE_CHECKING:
    from torch import Tensor

_READ_BYTES = 1 << 22
_TORCH_TYPES = {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}
# The bits of a float without its sign, and the least of those that is not a finite number.
_FLOAT_BITS = {"F32": ("<u4", 0x7FFFFFFF, 0x7F800000), "F16": ("<u2", 0x7FFF, 0x7C00), "BF16": ("<u2", 0x7FFF, 0x7F80)}
_WRAPPERS = ("model", "state_dict", "model_state_dict", "module")


@dataclass(frozen=True)
class TensorEntry:
    """A tensor in a file, not yet read."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    span: range | None = None  # of its bytes, in safetensors

    def chunks(self) -> Iterator[Any]:
        if self.span is None:
            import torch

            flat = _unpickled(self.path)[0][self.name].detach().contiguous().view(-1).view(torch.uint8).numpy()
            yield from (flat[start : start + _READ_BYTES] for start in range(0, len(flat), _READ_BYTES))
            return
        with self.path.open("rb") as file:
            file.seek(self.span.start)
            for position in self.span[::_READ_BYTES]:
                yield file.read(min(_READ_BYTES, self.span.stop - position))

    def check_numbers(self) -> None:
        import numpy

        if self.dtype not in _FLOAT_BITS:
            raise InputError(
                f"{self.path}: {self.name} is {self.dtype}, as in a checkpoint that is already quantized. "
                "Use an fp32, fp16 or bf16 checkpoint."
            )
        kind, magnitude, infinity = _FLOAT_BITS[self.dtype]
        if any((numpy.frombuffer(chunk, kind) & magnitude).max() >= infinity for chunk in self.chunks()):
            raise InputError(
                f"{self.path}: {self.name} holds NaN or infinity. Use a checkpoint from before it diverged."
            )

    def equals(self, other: "TensorEntry") -> bool:
        pairs = zip(self.chunks(), other.chunks(), strict=False)
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(bytes(a) == bytes(b) for a, b in pairs)


def entries_in(path: Path) -> dict[str, TensorEntry]:
    if _is_pickle(path):
        return {
            name: TensorEntry(path, name, _TORCH_TYPES.get(str(tensor.dtype), str(tensor.dtype)), tuple(tensor.shape))
            for name, tensor in _unpickled(path)[0].items()
        }
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # the first checks the header
            header, base = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    return {
        name: TensorEntry(
            path, name, found["dtype"], tuple(found["shape"]), range(*(base + n for n in found["data_offsets"]))
        )
        for name, found in header.items()
        if name != "__metadata__"
    }


def saved_beside_tensors(path: Path) -> dict[str, Any]:
    """What else a trainer put in a pickle."""
    return _unpickled(path)[1] if _is_pickle(path) else {}


def read_tensor(path: Path, name: str) -> "Tensor":
    if _is_pickle(path):
        return _unpickled(path)[0][name].detach().clone()
    # Mapping the file anew for each tensor lets its pages go when the tensor does.
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)


def _is_pickle(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(200)
    except OSError as error:
        raise InputError(f"{path} is missing or unreadable ({error.strerror}). Copy or download it again.") from None
    check_not_a_pointer(head, path)
    if head.startswith(b"GGUF"):
        raise InputError(f"{path} is a GGUF file, which pteline does not read. Use the checkpoint that it came from.")
    # Safetensors starts with a length, which may be any bytes, and then its JSON.
    return head[8:9] != b"{" and head.startswith((b"PK\x03\x04", b"\x80"))


def _unpickled(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    status = path.stat()
    return _load_pickle(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=64)
def _load_pickle(path: Path, version: object) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    import torch

    with path.open("rb") as file:
        is_mappable = file.read(2) == b"PK"  # files from before torch 1.6 are not
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(os.fspath(path), map_location="cpu", weights_only=True, mmap=is_mappable)
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a Python object ({named[1]}), and loading that could run code. "
                "Save only the model's state_dict(), or use safetensors."
            ) from None
        raise as_named_error(error) or _damaged(path, error) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no named tensors. Save the model's state_dict().")
    state = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    return {str(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}, content


def _damaged(path: Path, error: Exception) -> InputError:
    reason = (str(error).strip() or type(error).__name__).splitlines()[0].partition(". ")[0]
    return InputError(f"{path} is cut short or damaged ({reason}). Copy or download it again.")
