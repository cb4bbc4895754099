"""Where each of a model's tensors is stored, under the names of transformers, checked against its config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pteline.checkpoint.names import THEIR_EMBEDDING, THEIR_HEAD, TOWER, shared_name
from pteline.checkpoint.tensor_files import TensorEntry, entries_in
from pteline.documents import read_json
from pteline.errors import InputError

# In the order in which transformers looks.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# What torch.compile and data parallelism put before a name.
_WRAPPING = re.compile(r"^(?:(?:_orig_mod|module)\.)+")
# Old checkpoints carry RoPE's frequencies, which follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rope.freqs")
# A buffer that follows from the config, and SigLIP's pooling, which no decoder reads.
_UNUSED = (f"{TOWER}embeddings.position_ids", f"{TOWER}head.")
# Heads that only training or speculative decoding reads, such as the value head of PPO.
SPARE_HEAD = re.compile(r"(?!lm_head\.)(\w+_heads?|critic|mtp)\.")
_IN_DECODER = r"(embed_tokens\w*|per_layer_\w+|layers|(embedding_)?norm)\."
DECODER = re.compile(rf"model\.{_IN_DECODER}|lm_head\.")


@dataclass(frozen=True)
class FoundTensor:
    """One tensor, as its pieces lie in files."""

    pieces: tuple[TensorEntry, ...]
    axis: int = 0  # along which they are joined
    interleaved_heads: int = 0  # Meta's RoPE pairs neighbouring rows of a head, not its halves

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.pieces[0].shape
        return tuple(size * len(self.pieces) if axis == self.axis else size for axis, size in enumerate(first))

    def equals(self, other: "FoundTensor") -> bool:
        pairs = zip(self.pieces, other.pieces, strict=False)
        return self == other or (self.axis == other.axis and all(first.equals(second) for first, second in pairs))


def unwrapped(name: str) -> str:
    return _WRAPPING.sub("", name)


def find_tensors(weights: Path, renames: bool = True, only_decoder: bool = False) -> dict[str, FoundTensor]:
    """`weights` is a file of tensors in the layout of transformers, or the index of several."""
    found: dict[str, FoundTensor] = {}
    for path in _shards(weights) if weights.name.endswith(".index.json") else [weights]:
        for stored_name, entry in entries_in(path).items():
            # A model that was saved without its head lacks the prefix.
            name = re.sub(rf"^(?={_IN_DECODER})", "model.", shared_name(unwrapped(stored_name)))
            name = name if renames else unwrapped(stored_name)
            if only_decoder and not DECODER.match(name):
                continue
            if name in found and not found[name].pieces[0].equals(entry):
                raise InputError(f"{path} and {found[name].pieces[0].path} differ on {name}. Save the model again.")
            found[name] = FoundTensor((entry,))
    return found


def checked(
    found: Mapping[str, FoundTensor],
    shapes: Mapping[str, tuple[int, ...]],
    is_tied: bool,
    weights: Path,
    config: Path,
    sound: Mapping[str, FoundTensor] | None = None,
) -> dict[str, FoundTensor]:
    """A missing, extra or misshapen tensor is an error, as is a non-finite one outside those known to be `sound`.

    A tied table gets both of its names.
    """
    found = {
        name: tensor for name, tensor in found.items() if not (name.endswith(_DERIVED) or name.startswith(_UNUSED))
    }
    if is_tied and (table := found.get(THEIR_EMBEDDING) or found.get(THEIR_HEAD)):
        found = {THEIR_EMBEDDING: table, THEIR_HEAD: table} | found
    unread = (tensor for name, tensor in found.items() if tensor != (sound or {}).get(name))
    for entry in dict.fromkeys(entry for tensor in unread for entry in tensor.pieces):
        entry.check_numbers()
    advice = f"Use the {config.name} that was saved with these weights."
    for name, shape in shapes.items():
        if name not in found:
            raise InputError(f"{weights}: the tensor {name} is missing. {advice}")
        if found[name].shape != shape:
            entry = found[name].pieces[0]
            raise InputError(
                f"{entry.path}: {entry.name} has shape {list(found[name].shape)}, but {config.name} implies "
                f"{list(shape)}. {advice}"
            )
    if extra := [tensor.pieces[0] for name, tensor in sorted(found.items()) if name not in shapes]:
        raise InputError(
            f"{extra[0].path}: {config.name} has no place for the tensor {extra[0].name}, so the export would "
            f"compute something else. {advice}"
        )
    # As in transformers, a head that differs from the embedding is used whatever the config says.
    if is_tied and found[THEIR_EMBEDDING].equals(found[THEIR_HEAD]):
        found[THEIR_HEAD] = found[THEIR_EMBEDDING]
    return found


def _shards(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_plain_name, weight_map.values())):
        raise InputError(f"{index}: weight_map must name files in the same folder. Restore the file.")
    return [index.with_name(name) for name in sorted(set(weight_map.values()))]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^/\\\0]+", name) is not None and name not in (".", "..")
