"""A checked checkpoint, named by its content. No weight is kept in memory."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pteline.checkpoint.adapter import ADAPTER_CONFIG, LoraUpdate, read_adapter
from pteline.checkpoint.frontend import FRONTEND_FILES, Frontend, FrontendSource, read_frontend
from pteline.checkpoint.layout import CONFIG_FILE, Layout, locate, tokenizer_in
from pteline.checkpoint.meta import read_meta
from pteline.checkpoint.names import THEIR_EMBEDDING, THEIR_HEAD
from pteline.checkpoint.source import ModelSource, hub_origin
from pteline.checkpoint.stored import LowRank, StoredTensor, TensorPiece
from pteline.checkpoint.tensor_files import TensorEntry
from pteline.checkpoint.tensor_index import DECODER, SPARE_HEAD, FoundTensor, checked, find_tensors
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.checkpoint.tokenizer_files import kind_of
from pteline.documents import read_json
from pteline.errors import InputError
from pteline.files import Watch, file_digest, value_digest
from pteline.ir.graph import GRAPH_FILE, Graph
from pteline.ir.model import Model, Weights
from pteline.model.config import exported_config, spec_of
from pteline.model.encoders.config import MEDIA_FAMILIES, medium_token, split_config
from pteline.model.encoders.preprocessing import Preprocessing, preprocessing_of, processor_settings
from pteline.model.graphs import graph_of, media_graph_of
from pteline.model.places import their_shapes, unused_modules
from pteline.model.spec import ModelSpec
from pteline.model.trace.loading import checked_for_tracing
from pteline.records import Record, UnlessNone

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_PREFIX = "adapter/"


class MediaSetup(Record):
    preprocessing: Preprocessing
    processor: dict[str, Any]  # the settings of transformers' own, which `preprocessing` is checked against


class Checkpoint(Record):
    folder: Path
    paths: dict[str, Path]  # of `files`
    files: dict[str, str]  # digests
    config: dict[str, Any]  # as transformers takes it
    spec: ModelSpec
    tensors: dict[str, StoredTensor]  # by transformers' names
    frontend: Frontend
    media: Annotated[MediaSetup | None, UnlessNone] = None
    warnings: list[str] = []
    adapter: Path | None = None  # its folder
    base: Path | None = None  # the folder of the weights that an adapter changes

    @cached_property
    def digest(self) -> str:
        """The frontend's files count through what is made of them, so a new sampling default rebuilds nothing."""
        content = self.model_dump(mode="json", include={"config", "spec", "tensors", "media"})
        frontend = self.frontend.model_dump(mode="json", exclude={"examples", "warnings", "probes"})
        return value_digest([content, frontend, model_files(self.files)])

    @property
    def tokens(self) -> TokenSettings:
        return self.frontend.tokens

    @property
    def hub_commit(self) -> str | None:
        return hub_origin(self.folder)[1]

    @property
    def adapter_files(self) -> dict[str, str]:
        """Return the digests of those in the adapter's own folder."""
        return {name: digest for name, digest in self.files.items() if name.startswith(ADAPTER_PREFIX)}

    def their_weights(self) -> Weights:
        """Return them as transformers would hold them, with any adapter merged."""
        from pteline.checkpoint.weights import LazyWeights

        return LazyWeights(self.paths, self.tensors)

    def model(self, described: Path | None = None) -> Model:
        """Return the float decoder. `described` is the result of its `describing` job, if it has one."""
        from pteline.checkpoint.weights import weights_in
        from pteline.model.folding import FoldedWeights

        if described:
            return Model(Graph.read(described / GRAPH_FILE), weights_in(described))
        return Model(graph_of(self.spec), FoldedWeights(self.spec, self.their_weights()))

    def media_model(self, output_basis: "Tensor | None" = None) -> Model:
        """Return the float encoder, for a decoder whose residual is in this basis."""
        from pteline.model.encoders.folding import FoldedEncoder

        graph = media_graph_of(self.spec)
        assert graph and self.spec.encoder
        return Model(graph, FoldedEncoder(self.spec.encoder, self.their_weights(), output_basis))

    @property
    def preprocessing(self) -> Preprocessing:
        """Only a model with an encoder has it."""
        assert self.media is not None
        return self.media.preprocessing

    def tokenizer(self) -> Tokenizer:
        return self.frontend.tokenizer()

    @cached_property
    def watch(self) -> Watch:
        """A result made from other bytes than its key names must never be stored."""
        return Watch({path: self.files[name] for name, path in self.paths.items()})


def model_files(files: Mapping[str, str]) -> dict[str, str]:
    """Return those of a checkpoint's files that make its float model."""
    return {name: digest for name, digest in files.items() if PurePosixPath(name).name not in FRONTEND_FILES}


def read_checkpoint(
    model: ModelSource | Path, frontend_of: Callable[[FrontendSource], Frontend] = read_frontend
) -> Checkpoint:
    model = model if isinstance(model, ModelSource) else ModelSource(source=str(model.absolute()))
    layout = locate(model, _is_exportable)
    whole, config, found, updates, warnings = _read_model(layout)
    spec = spec_of(config, layout.config or layout.weights)
    if kind_of(layout.tokenizer) == "tiktoken" and spec.model_type != "llama":
        raise InputError(
            f"{layout.tokenizer} is a tiktoken file, which does not say how to split text, and pteline knows that only "
            "for Llama 3. Give the model's tokenizer.json."
        )
    names, media = _Names(layout), None
    tensors = {name: names.stored(tensor, updates.get(name)) for name, tensor in found.items()}
    small = [layout.tokenizer, layout.config, layout.adapter and layout.adapter / ADAPTER_CONFIG]
    small += [folder / name for folder in (layout.tokenizer.parent, *layout.folders) for name in FRONTEND_FILES]
    if spec.encoder:
        settings, origin = processor_settings([*filter(None, [layout.tokenizer_folder]), *layout.folders], spec.encoder)
        media = MediaSetup(preprocessing=preprocessing_of(settings, origin, spec.encoder), processor=settings)
        small.append(origin)
    for path in small:
        if path and path.exists():
            names.of(path)
    files = {name: file_digest(path) for name, path in sorted(names.paths.items())}
    frontend = frontend_of(
        FrontendSource(
            tokenizer=layout.tokenizer,
            folders=layout.folders,
            tokenizer_folder=layout.tokenizer_folder,
            config=whole,
            medium_token=spec.encoder and medium_token(whole, spec.encoder),
            rows=spec.vocab_size,
            template_options=model.template_options,
        )
    )
    return Checkpoint(
        folder=layout.folder,
        paths=names.paths,
        files=files,
        config=config,
        spec=spec,
        tensors=tensors,
        frontend=frontend,
        media=media,
        adapter=layout.adapter,
        base=layout.weights.parent if layout.adapter else None,
        warnings=[*layout.warnings, *warnings, *frontend.warnings],
    )


def read_bare_frontend(folder: Path) -> tuple[Tokenizer, Preprocessing | None]:
    """For a file that someone else exported. Its decoder may be of any family."""
    config = read_json(origin := folder / CONFIG_FILE, required=False)
    encoder = split_config(config, origin)[1] if config.get("model_type") in MEDIA_FAMILIES else None
    token = encoder and medium_token(config, encoder)
    try:
        source = FrontendSource(tokenizer=tokenizer_in([folder]), folders=[folder], config=config, medium_token=token)
    except InputError:
        raise InputError(f"{folder} has no tokenizer.json. Name the file's checkpoint with --model.") from None
    preprocessing = preprocessing_of(*processor_settings([folder], encoder), encoder) if encoder else None
    return read_frontend(source).tokenizer(), preprocessing


def _is_exportable(folder: Path) -> bool:
    if (folder / CONFIG_FILE).exists():
        spec_of(read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)
    return True


class _Model(NamedTuple):
    whole: dict[str, Any]  # the checkpoint's config
    config: dict[str, Any]  # of the part that is exported
    found: dict[str, FoundTensor]
    updates: Mapping[str, LoraUpdate]
    warnings: list[str]


def _read_model(layout: Layout) -> _Model:
    origin, updates = layout.config or layout.weights, {}
    whole, found = read_meta(layout.weights, layout.config) if layout.is_metas else (read_json(origin), {})
    spec = spec_of(config := exported_config(whole, origin), origin)
    is_part, unused = config is not whole, unused_modules(spec)
    found = found or find_tensors(layout.weights, renames=not spec.traced, only_decoder=is_part)

    def is_skipped(name: str) -> bool:
        return name.startswith(unused) or (not DECODER.match(name) if is_part else bool(SPARE_HEAD.match(name)))

    skipped = list(filter(is_skipped, found))
    found = {name: tensor for name, tensor in found.items() if not is_skipped(name)}
    if spec.traced and layout.adapter:
        raise InputError(f"{layout.adapter}: pteline merges no adapter into {spec.model_type}. Use merge_and_unload().")
    if spec.traced:
        return _Model(whole, config, checked_for_tracing(found, config, layout.weights), {}, _left_out(skipped))
    found = checked(found, their_shapes(spec), spec.tie_word_embeddings, layout.weights, origin)
    if layout.adapter:
        adapter = read_adapter(layout.adapter, found, is_skipped)
        # An adapter that adds tokens brings longer tables.
        config = _with_decoders(config, spec, vocab_size=(*adapter.tensors[THEIR_EMBEDDING].shape, 1)[0])
        shapes = their_shapes(spec_of(config, origin))
        found = checked(adapter.tensors, shapes, spec.tie_word_embeddings, layout.adapter, origin, found)
        updates, skipped = adapter.updates, skipped + adapter.skipped
    is_tied = found[THEIR_EMBEDDING] == found[THEIR_HEAD] and not {THEIR_EMBEDDING, THEIR_HEAD} & set(updates)
    more = " and its audio tower are" if whole.get("audio_config") else " is"
    only_text = f"Only the text model of this {whole['model_type']} is exported: its vision tower{more} left out."
    warnings = [only_text] if is_part else _left_out([name for name in skipped if not name.startswith(unused)])
    return _Model(whole, _with_decoders(config, spec, tie_word_embeddings=is_tied), found, updates, warnings)


def _left_out(names: list[str]) -> list[str]:
    modules = ", ".join(sorted({f"{name.rpartition('.')[0]}.*" for name in names})[:8])
    return [f"The tensors {modules} are skipped: generating text does not use that head."] * bool(names)


def _with_decoders(config: dict[str, Any], spec: ModelSpec, **changes: object) -> dict[str, Any]:
    inner = {"text_config": (config.get("text_config") or {}) | changes} if spec.encoder else {}
    return config | changes | inner


class _Names:
    """Names for a checkpoint's files that stay the same when it moves."""

    def __init__(self, layout: Layout) -> None:
        self._prefixes: dict[Path | None, str] = {
            layout.config and layout.config.parent: "params/",
            layout.tokenizer.parent: "tokenizer/",
            layout.adapter: ADAPTER_PREFIX,
            layout.weights.parent: "",
        }
        self.paths: dict[str, Path] = {}

    def of(self, path: Path) -> str:
        self.paths[name := self._prefixes[path.parent] + path.name] = path
        return name

    def stored(self, found: FoundTensor, update: LoraUpdate | None) -> StoredTensor:
        def piece(entry: TensorEntry) -> TensorPiece:
            return TensorPiece(file=self.of(entry.path), name=entry.name)

        low_rank = update and LowRank(
            a=piece(update.a),
            b=piece(update.b),
            scaling=update.scaling,
            magnitude=update.magnitude and piece(update.magnitude),
        )
        pieces = list(map(piece, found.pieces))
        return StoredTensor(pieces=pieces, axis=found.axis, interleaved_heads=found.interleaved_heads, update=low_rank)
