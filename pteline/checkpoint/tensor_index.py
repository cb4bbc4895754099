"""Which safetensors file holds each tensor, checked against the spec from the headers alone."""

import hashlib
import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pteline.checkpoint.hugging_face import read_json, their_name
from pteline.errors import InputError
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec, all_parts
from pteline.records import Record

_READ_BYTES = 1 << 24
_FLOAT_TYPES = ("F32", "F16", "BF16")


class TensorLocation(Record):
    file: str
    name: str


def index_tensors(folder: Path, spec: ModelSpec) -> dict[str, TensorLocation]:
    """Our name of each tensor, to where it is. A missing, extra or misshapen tensor is an error."""
    found = {name: (file, shape) for file in _weight_files(folder) for name, shape in _shapes(folder / file).items()}
    index = {}
    for part in all_parts(spec):
        shapes = {"weight": part.shape, "bias": part.shape[:1]} if part.has_bias else {"weight": part.shape}
        for suffix, expected in shapes.items():
            name = f"{their_name(part.name)}.{suffix}"
            if name not in found and spec.tie_word_embeddings and part.name in (EMBEDDING, HEAD):
                name = f"{their_name(HEAD if part.name == EMBEDDING else EMBEDDING)}.weight"
            if name not in found:
                raise InputError(f"{folder}: the tensor {name} is missing. Check config.json against the weights.")
            file, shape = found[name]
            if shape != expected:
                raise InputError(
                    f"{folder / file}: {name} has shape {list(shape)}, but config.json implies {list(expected)}. "
                    "Use the config that was saved with these weights."
                )
            index[f"{part.name}.{suffix}"] = TensorLocation(file=file, name=name)
    used = {location.name for location in index.values()}
    # Old checkpoints carry RoPE's frequencies, which follow from the config.
    extra = sorted(name for name in found.keys() - used if not name.endswith("rotary_emb.inv_freq"))
    if extra:
        raise InputError(
            f"{folder / found[extra[0]][0]}: config.json has no place for the tensor {extra[0]}, so the export would "
            "compute something else. Use the config that was saved with these weights."
        )
    return index


def are_equal(folder: Path, first: TensorLocation, second: TensorLocation) -> bool:
    """Compares their bytes, without holding them."""
    return first == second or _digest(folder, first) == _digest(folder, second)


def _digest(folder: Path, location: TensorLocation) -> tuple[str, bytes]:
    with (folder / location.file).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))[location.name]
        (start, stop), digest = header["data_offsets"], hashlib.sha256()
        file.seek(start, os.SEEK_CUR)
        for position in range(start, stop, _READ_BYTES):
            digest.update(file.read(min(_READ_BYTES, stop - position)))
    return header["dtype"], digest.digest()


def _weight_files(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise InputError(f"{folder} has no model.safetensors. Save the model with transformers' save_pretrained().")
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(file)).name != file for file in weight_map.values()):
        raise InputError(f"{index}: weight_map must name files in the same folder. Restore the file.")
    return sorted(set(weight_map.values()))


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, framework="numpy") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - not a dict
            for name, header in headers.items():
                if header.get_dtype() not in _FLOAT_TYPES:
                    raise InputError(f"{path}: {name} is {header.get_dtype()}. Use an fp32, fp16 or bf16 checkpoint.")
            return {name: tuple(header.get_shape()) for name, header in headers.items()}
    except (SafetensorError, OSError) as error:
        if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from None
        raise InputError(f"{path} is missing, cut short or damaged ({error}). Copy or download it again.") from None
