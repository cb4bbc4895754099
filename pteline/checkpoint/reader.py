"""A checked checkpoint, named by its content. No weight is kept in memory."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pteline.checkpoint.adapter import ADAPTER_CONFIG, Update, read_adapter
from pteline.checkpoint.frontend import MediaSetup, read_frontend
from pteline.checkpoint.layout import Layout, locate
from pteline.checkpoint.meta import read_meta
from pteline.checkpoint.model_config import spec_of
from pteline.checkpoint.names import THEIR_EMBEDDING, THEIR_HEAD
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.checkpoint.source import ModelSource
from pteline.checkpoint.stored import LowRank, Piece, StoredTensor
from pteline.checkpoint.tensor_files import Entry
from pteline.checkpoint.tensor_index import Found, checked, find_tensors
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings, make_portable
from pteline.checkpoint.tokenizer_files import kind_of, source_json
from pteline.checkpoint.traced import checked_for_tracing, their_model
from pteline.documents import read_json
from pteline.errors import InputError
from pteline.files import file_digest, has_digest, value_digest
from pteline.model.spec import ModelSpec
from pteline.records import Record, UnlessNone

if TYPE_CHECKING:
    from torch import Tensor

    from pteline.model.decoder import Weights


class Checkpoint(Record):
    folder: Path
    paths: dict[str, Path]  # of `files`
    files: dict[str, str]  # digests
    config: dict[str, Any]  # as transformers takes it
    spec: ModelSpec
    tensors: dict[str, StoredTensor]  # by transformers' names
    tokenizer_file: str
    tokens: TokenSettings
    chat_template: str | None
    adds_bos: bool  # to plain text
    media: Annotated[MediaSetup | None, UnlessNone] = None

    @cached_property
    def digest(self) -> str:
        return value_digest(self.model_dump(mode="json", exclude={"folder", "paths"}))

    @property
    def hub_commit(self) -> str | None:
        """The hub's cache names a snapshot's folder after its commit."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def their_weights(self) -> "Weights":
        """As transformers would hold them, with any adapter merged."""
        from pteline.checkpoint.weights import LazyWeights

        return LazyWeights(self.paths, self.tensors)

    def their_model(self) -> Any:
        """Of a traced checkpoint, whole."""
        weights = self.their_weights()
        return their_model(self.config, {name: weights[name] for name in self.tensors})

    def weights(self) -> "Weights":
        from pteline.checkpoint.folding import FoldedWeights

        return FoldedWeights(self.spec, self.their_weights())

    def encoder_weights(self, output_basis: "Tensor | None" = None) -> "Weights":
        from pteline.checkpoint.encoder_folding import FoldedEncoder

        assert self.spec.encoder is not None
        return FoldedEncoder(self.spec.encoder, self.their_weights(), output_basis)

    @property
    def preprocessing(self) -> Preprocessing:
        """Only a model with an encoder has it."""
        assert self.media is not None
        return self.media.preprocessing

    def tokenizer(self) -> Tokenizer:
        return make_portable(source_json(self.paths[self.tokenizer_file])[0], self.tokens, self.chat_template)

    def check_unchanged(self) -> None:
        """A result made from other bytes than its key names must never be stored."""
        for name, path in self.paths.items():
            if not has_digest(path, self.files[name]):
                raise InputError(f"{path} changed during the run. Run again once it is fully written.")


def read_checkpoint(model: ModelSource | Path) -> Checkpoint:
    layout = locate(model if isinstance(model, ModelSource) else ModelSource(source=str(model.absolute())))
    config, found, updates = _read_model(layout)
    spec = spec_of(config, layout.config or layout.weights)
    if kind_of(layout.tokenizer) == "tiktoken" and spec.model_type != "llama":
        raise InputError(
            f"{layout.tokenizer} is a tiktoken file, which does not say how to split text, and pteline knows that only "
            "for Llama 3. Give the model's tokenizer.json."
        )
    frontend = read_frontend(layout.tokenizer, layout.folders, config, spec.encoder)
    tokenizer = frontend.tokenizer
    if (size := tokenizer.size) > spec.vocab_size:
        raise InputError(
            f"{layout.tokenizer} has {size} tokens, but the embedding has {spec.vocab_size} rows. "
            "Use the model's own tokenizer, or call resize_token_embeddings() before saving."
        )
    names = _Names(layout)
    tensors = {name: names.stored(tensor, updates.get(name)) for name, tensor in found.items()}
    for path in (layout.config, layout.adapter and layout.adapter / ADAPTER_CONFIG, *frontend.side_files):
        if path and path.exists():
            names.of(path)
    return Checkpoint(
        tokenizer_file=names.of(layout.tokenizer),
        folder=layout.folder,
        paths=names.paths,
        files={name: file_digest(path) for name, path in sorted(names.paths.items())},
        config=config,
        spec=spec,
        tensors=tensors,
        tokens=tokenizer.settings,
        chat_template=tokenizer.chat_template,
        adds_bos=bool(tokenizer.text_prefix),
        media=frontend.media,
    )


def _read_model(layout: Layout) -> tuple[dict[str, Any], dict[str, Found], Mapping[str, Update]]:
    origin, updates = layout.config or layout.weights, {}
    if layout.is_metas:
        config, found = read_meta(layout.weights, layout.config)
        spec = spec_of(config, origin)
    else:
        spec = spec_of(config := read_json(origin), origin)
        found = find_tensors(layout.weights, renames=not spec.traced)
    if spec.traced and layout.adapter:
        raise InputError(f"{layout.adapter}: pteline merges no adapter into {spec.model_type}. Use merge_and_unload().")
    if spec.traced:
        return config, checked_for_tracing(found, config, layout.weights), {}
    found = checked(found, spec, layout.weights, origin)
    if layout.adapter:
        adapter = read_adapter(layout.adapter, found)
        # An adapter that adds tokens brings longer tables.
        config = _with_decoders(config, spec, vocab_size=(*adapter.tensors[THEIR_EMBEDDING].shape, 1)[0])
        found, updates = (
            checked(adapter.tensors, spec_of(config, origin), layout.adapter, origin, found),
            adapter.updates,
        )
    is_tied = found[THEIR_EMBEDDING] == found[THEIR_HEAD] and not {THEIR_EMBEDDING, THEIR_HEAD} & set(updates)
    return _with_decoders(config, spec, tie_word_embeddings=is_tied), found, updates


def _with_decoders(config: dict[str, Any], spec: ModelSpec, **changes: object) -> dict[str, Any]:
    inner = {"text_config": (config.get("text_config") or {}) | changes} if spec.encoder else {}
    return config | changes | inner


class _Names:
    """Names for a checkpoint's files that stay the same when it moves."""

    def __init__(self, layout: Layout) -> None:
        self._prefixes: dict[Path | None, str] = {
            layout.config and layout.config.parent: "params/",
            layout.tokenizer.parent: "tokenizer/",
            layout.adapter: "adapter/",
            layout.weights.parent: "",
        }
        self.paths: dict[str, Path] = {}

    def of(self, path: Path) -> str:
        self.paths[name := self._prefixes[path.parent] + path.name] = path
        return name

    def stored(self, found: Found, update: Update | None) -> StoredTensor:
        def piece(entry: Entry) -> Piece:
            return Piece(file=self.of(entry.path), name=entry.name)

        low_rank = update and LowRank(
            a=piece(update.a),
            b=piece(update.b),
            scaling=update.scaling,
            magnitude=update.magnitude and piece(update.magnitude),
        )
        pieces = list(map(piece, found.pieces))
        return StoredTensor(pieces=pieces, axis=found.axis, interleaved_heads=found.interleaved_heads, update=low_rank)
