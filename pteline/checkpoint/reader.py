"""A checked checkpoint, named by its content. No weight is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING

from pteline.checkpoint.hugging_face import read_spec
from pteline.checkpoint.tensor_index import TensorLocation, are_equal, index_tensors
from pteline.checkpoint.tokenizer import (
    TOKENIZER_FILE,
    Tokenizer,
    TokenSettings,
    read_chat_template,
    read_token_settings,
)
from pteline.errors import InputError
from pteline.files import damaged_files, file_digest, value_digest
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec
from pteline.records import Record

if TYPE_CHECKING:
    from pteline.checkpoint.weights import LazyWeights


class Checkpoint(Record):
    folder: Path
    spec: ModelSpec
    tensors: dict[str, TensorLocation]
    tokens: TokenSettings
    chat_template: str | None
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return value_digest(self.model_dump(mode="json", exclude={"folder"}))

    @property
    def hub_commit(self) -> str | None:
        """The hub's cache names a snapshot's folder after its commit."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def weights(self) -> "LazyWeights":
        from pteline.checkpoint.weights import LazyWeights

        return LazyWeights(self.folder, self.tensors)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.tokens, self.chat_template)

    def check_unchanged(self) -> None:
        """A result made from other bytes than its key names must never be stored."""
        if changed := damaged_files(self.folder, self.files):
            raise InputError(f"{self.folder / changed[0]} changed during the run. Run again once it is fully written.")


def read_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json. Give the folder that transformers' save_pretrained() wrote.")
    spec = read_spec(folder / "config.json")
    tensors = index_tensors(folder, spec)
    if spec.tie_word_embeddings and not are_equal(folder, *(tensors[f"{name}.weight"] for name in (EMBEDDING, HEAD))):
        spec = spec.model_copy(update={"tie_word_embeddings": False})  # as transformers does
    tokens = read_token_settings(folder)
    names = sorted({"config.json", TOKENIZER_FILE, *(location.file for location in tensors.values())})
    checkpoint = Checkpoint(
        folder=folder,
        spec=spec,
        tensors=tensors,
        tokens=tokens,
        chat_template=read_chat_template(folder),
        files={name: file_digest(folder / name) for name in names},
    )
    if (size := checkpoint.tokenizer().size) > spec.vocab_size:
        raise InputError(
            f"{folder / TOKENIZER_FILE} has {size} tokens, but the embedding has {spec.vocab_size} rows. "
            "Use the model's own tokenizer, or call resize_token_embeddings() before saving."
        )
    return checkpoint
