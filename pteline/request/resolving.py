"""Checking a config against its checkpoint and data, and filling in each target, without loading a weight."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from pteline.backends import BACKENDS
from pteline.backends.base import Backend
from pteline.backends.budgets import budget_of, choices_of, fitted
from pteline.backends.options import TargetOptions
from pteline.backends.sharding import Shard, plan_shards
from pteline.checkpoint.medium import Medium
from pteline.config import Config
from pteline.data.rendering import Survey, survey
from pteline.data.samples import Data, Purpose, TextSource, read_data
from pteline.device.options import DeviceGates
from pteline.device.tuning import Setting
from pteline.documents import refuse
from pteline.errors import InputError, UnavailableError, UnreachableError, suggestion
from pteline.evaluation.examples import Examples, check_fit, read_examples
from pteline.evaluation.task_sets import TaskSet
from pteline.files import value_digest
from pteline.model.graphs import graph_of, refused_caches
from pteline.model.reader import Checkpoint
from pteline.model.spec import ModelSpec
from pteline.quant.allocation import Budget, Choices
from pteline.quant.effort import Effort, Methods, fisher_tokens, methods_for
from pteline.quant.encodings import Encodings
from pteline.quant.recipe import Gates, read_recipe, recipe_path
from pteline.quant.windows import VALIDATION_TOKENS
from pteline.request.device_plans import fit_to_device, swept_options
from pteline.request.dvc_project import check_recordable
from pteline.request.media_plans import EncoderPlan, MediaData, check_room_for, media_data, plan_encoder
from pteline.request.origins import adapter_origin, describe_origins
from pteline.request.task_plans import examples_data, task_set
from pteline.sources.fetching import read_source
from pteline.store.bundle import EXAMPLES, OWN_RUNNER, Inputs, Runner
from pteline.store.entries import LATEST, STABLE, Entry
from pteline.store.releases import ReleaseStore
from pteline.store.shared import SharedStore
from pteline.store.workspace import Workspace

_TWIN = "twin-"


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend[Any]
    options: TargetOptions  # with the context and the chunk filled in
    encodings: Encodings  # under max_size_mb, a stand-in of the right size until quantize has chosen
    choices: Choices  # on any of the backend's devices, so that quantize serves them all
    budget: Budget
    gates: Gates
    shards: list[Shard]
    file_bytes: int
    releases: ReleaseStore
    stable: Entry | None  # only if the config sets a margin
    tool_versions: dict[str, str]
    unavailable: UnavailableError | None  # why this machine cannot build it
    runner: Runner
    device_gates: DeviceGates
    min_pass_rate: float | None
    media: EncoderPlan | None
    candidates: list["Target"] = field(default_factory=list)  # where a key is `auto`
    prefix: str = ""  # marks the steps of a file that is not released
    growth: int = 1  # how many times the release's size that file has

    @property
    def twin(self) -> "Target | None":
        """Return the build that is validated in place of one which the host cannot run."""
        if not (options := self.backend.host_twin(self.options)):
            return None
        growth = self.backend.weight_copies(options) // self.backend.weight_copies(self.options)
        return replace(self, options=options, prefix=_TWIN, growth=growth)

    @property
    def needs_statistics(self) -> bool:
        return bool(self.encodings.weights)

    @property
    def fisher_tokens(self) -> int:
        """Return the length of the backward pass that it needs, which may be 0."""
        return self.needs_statistics * fisher_tokens(self.options.effort, bool(self.budget.max_bytes))

    @property
    def is_twin(self) -> bool:
        return self.prefix == _TWIN

    @property
    def whole_options(self) -> TargetOptions:
        return self.options.model_copy(update=self.gates.model_dump() | self.device_gates.model_dump())

    @property
    def setting(self) -> Setting:
        return Setting(
            prefill_ar_len=self.options.chunk, num_sharding=len(self.shards), lookahead=self.options.lookahead
        )


@dataclass(frozen=True)
class Request:
    config: Config
    workspace: Workspace
    checkpoint: Checkpoint
    commit: str | None  # of the source, on the hub or in git
    calibration: TextSource
    validation: TextSource
    surveys: dict[str, Survey]  # by purpose, and of any examples
    targets: list[Target]
    has_server: bool  # a Prefect server that labs can share, unlike the one that a run starts for itself
    media: MediaData | None = None
    shared: SharedStore | None = None
    examples: Examples | None = None
    tasks: TaskSet | None = None

    @property
    def channel(self) -> str:
        return self.config.publish.channel or LATEST

    @property
    def buildable(self) -> list[Target]:
        return [target for target in self.targets if not target.unavailable]

    @property
    def inputs(self) -> Inputs:
        return Inputs(
            source=self.config.model.source,
            repo=self.config.model.repo,
            revision=self.commit,
            checkpoint=self.checkpoint.digest,
            checkpoint_files=self.checkpoint.files,
            calibration_text=self.calibration_digest,
            validation_text=self.validation_digest,
            adapter=adapter_origin(self.config.model, self.checkpoint, self.commit),
            examples=self.examples and self.examples.identity,
        )

    @property
    def calibration_digest(self) -> str:
        return (
            value_digest([self.calibration.digest, self.media.calibration.digest])
            if self.media
            else self.calibration.digest
        )

    @property
    def validation_tokens(self) -> int:
        return self.config.validation.tokens or VALIDATION_TOKENS

    @property
    def validation_digest(self) -> str:
        """Equal digests mean that two scores are of the same tokens."""
        others: list[object] = [self.media.validation.digest] if self.media else []
        others += [self.validation_tokens] * (self.validation_tokens != VALIDATION_TOKENS)
        return value_digest([self.validation.digest, *others]) if others else self.validation.digest

    def warnings(self, target: Target) -> list[str]:
        """Return those that are known before any work."""
        return [*self.checkpoint.warnings, *target.runner.warnings, *self._text_warnings]

    @property
    def origins(self) -> dict[str, str]:
        return describe_origins(self.inputs, self.config.model_dump(mode="json"), self.config.folder)

    def local_warnings(self, target: Target) -> list[str]:
        """Return those that name paths, and so are no part of a release."""
        skips = [
            f"{EXAMPLES if purpose == 'examples' else f'{purpose}.data'}: pteline skips {skipped[0]}."
            + f" `pteline plan` lists {len(skipped) - 1} more." * bool(skipped[1:])
            for purpose, each in self.surveys.items()
            if (skipped := each.skipped)
        ]
        return skips + self.margin_warnings(target)

    def margin_warnings(self, target: Target) -> list[str]:
        unheld = (
            f"{target.releases.location} has no `stable` to compare with, so no margin applies. Promote a release"
            + ", or set publish.remote to a store that every clone shares" * (not self.config.publish.remote)
        )
        return [f"{unheld}."] * (self.config.publish.has_margin and not target.stable)

    @property
    def _text_warnings(self) -> list[str]:
        given, wanted = self.config.validation, self.validation_tokens
        if not (given.tokens or (given.data and self.validation.origin == ", ".join(given.data))):
            return []
        count = self.surveys["validation"].tokens
        if given.tokens and count < wanted:
            return [f"validation.tokens is {wanted}, but the text has only {count}. Give more in validation.data."]
        if not given.tokens and count > wanted:
            return [
                f"Only {wanted} tokens, from all over validation.data, are scored. For more, set validation.tokens."
            ]
        return []

    def methods(self, target: Target, effort: Effort | None = None) -> Methods:
        calibration = self.config.calibration
        return methods_for(effort or target.options.effort, target.encodings, calibration.tokens, calibration.seed)

    def rotation_seed(self, target: Target) -> int | None:
        """An encoder writes into the decoder's residual, and so has to follow its rotation."""
        return self.config.calibration.seed if target.encodings.rotated else None

    def tokens_there(self, purpose: Purpose, wanted: int) -> int:
        """Return how many of the wanted tokens the text has, for an estimate."""
        return min(wanted, self.surveys[purpose].tokens)


def prepare(config: Config, workspace: Workspace, only: Sequence[str] = ()) -> Request:
    """Download the checkpoint if need be, and check it against the config. `only` picks targets."""
    names = list(dict.fromkeys(only or config.targets))
    for name in names:
        if name not in config.targets:
            raise InputError(f"--target {name}: the config has no such target. {suggestion(name, config.targets)}")
    stores, shared = open_stores(config, workspace, names), _open_shared(config, workspace)
    has_server = bool(os.environ.get("PREFECT_API_URL"))
    if config.dask:
        _check_cluster(config.dask, has_server)
    # Once before the download, since a mistake in the data should not wait for it.
    data, example_data, tasks = (
        _read_data(config, None),
        examples_data(config.validation, None),
        task_set(config.validation),
    )
    checkpoint, commit = read_source(config.model, workspace)
    tokenizer, media = checkpoint.tokenizer(), None
    if medium := checkpoint.spec.medium:
        data, example_data = _read_data(config, medium), examples_data(config.validation, medium)
        media = media_data(checkpoint, tokenizer, data["calibration"].media, data["validation"].media)
    surveys: dict[str, Survey] = {purpose: survey(each, tokenizer) for purpose, each in data.items()}
    examples = None
    if example_data:
        examples = read_examples(
            example_data, tokenizer, config.validation.match or "exact", config.validation.max_new_tokens
        )
        surveys["examples"] = survey(example_data, tokenizer, fewest_tokens=1)
    targets, problems = [], []
    for name in names:
        try:
            targets.append(_resolve_target(name, config, checkpoint, *stores[name]))
            if examples:
                check_fit(examples, targets[-1].options.usable_context, targets[-1].options.longest_prompt)
            if media:
                check_room_for(media, checkpoint, tokenizer, targets[-1].options.context)
        except InputError as error:
            problems.append(f"targets.{name}.{error}")
    if problems:
        raise refuse(f"With {config.model.source}, the config", problems)
    if config.publish.all_or_nothing and (stuck := next((t for t in targets if t.unavailable), None)):
        raise UnavailableError(
            f"{stuck.name}: {stuck.unavailable} With publish.all_or_nothing that holds back the rest."
        )
    texts = data["calibration"].text, data["validation"].text
    return Request(
        config, workspace, checkpoint, commit, *texts, surveys, targets, has_server, media, shared, examples, tasks
    )


def _read_data(config: Config, medium: Medium | None) -> dict[Purpose, Data]:
    calibration, validation = config.calibration, config.validation
    return {
        "calibration": read_data(calibration.data, "calibration", calibration.columns, medium),
        "validation": read_data(validation.data, "validation", validation.columns, medium),
    }


def open_stores(
    config: Config, workspace: Workspace, targets: list[str]
) -> dict[str, tuple[ReleaseStore, Entry | None]]:
    """Checks that releases have somewhere to go."""
    check_recordable(config, targets)
    return {name: _open_store(config, workspace, name) for name in targets}


def _check_cluster(address: str, has_server: bool) -> None:
    if not find_spec("prefect_dask"):
        raise UnavailableError("dask: install pteline with its `dask` extra, here and on each worker.")
    if not has_server and address.rpartition("/")[2].rpartition(":")[0] not in ("127.0.0.1", "localhost"):
        raise InputError(
            "dask: workers report to a Prefect server, and cannot reach the one that a run starts for itself. Start "
            "one with `pteline serve --host`, and set PREFECT_API_URL to its address."
        )


def _open_shared(config: Config, workspace: Workspace) -> SharedStore | None:
    if not config.cache.remote:
        return None
    try:
        (shared := SharedStore(config.cache.remote, workspace)).objects.check_writable()
    except InputError as error:
        raise UnreachableError(f"cache.remote: {error}") from None
    return shared


def _open_store(config: Config, workspace: Workspace, target: str) -> tuple[ReleaseStore, Entry | None]:
    store = ReleaseStore(f"{config.publish.remote or workspace.releases}/{config.name}/{target}")
    try:
        if config.publish.remote:
            store.objects.check_writable()
        return store, store.find(STABLE) if config.publish.has_margin and STABLE in store.channel_names() else None
    except InputError as error:
        raise UnreachableError(f"publish.remote: {error}") from None


def _resolve_target(
    name: str, config: Config, checkpoint: Checkpoint, releases: ReleaseStore, stable: Entry | None
) -> Target:
    spec, tuned = checkpoint.spec, config.targets[name].tuned_keys
    options = _fit_to_model(config.targets[name], spec).for_model(spec)
    backend = BACKENDS[options.backend]
    runner, device_gates = backend.runner(options, checkpoint), options.over(config.validation)
    if (spec.medium or runner.name == OWN_RUNNER) and (options.device or tuned):
        key = tuned[0] if tuned else "device"
        raise InputError(f"{key}: labs and tuning run only the stock runners for text. Remove the key.")
    backend.check_options(spec, options)
    options = fit_to_device(options, runner, device_gates, bool(tuned))
    graph, recipe = graph_of(spec), read_recipe(recipe_path(options.quantization))
    try:
        encodings = backend.encodings(recipe, graph, options)
    except InputError as error:
        raise InputError(f"quantization: in the recipe {options.quantization}, {error}") from None
    choices = choices_of(backend, recipe, graph, encodings)
    encoder = plan_encoder(backend, options, spec, options.max_kl or config.validation.max_kl)
    budget = budget_of(backend, recipe, spec, choices, options, encoder.stored_bytes if encoder else 0)
    if budget.max_bytes:
        encodings = fitted(graph, encodings, budget)
    gates = Gates(
        max_kl=options.max_kl or config.validation.max_kl or recipe.gates.max_kl,
        max_ppl_ratio=options.max_ppl_ratio or config.validation.max_ppl_ratio or recipe.gates.max_ppl_ratio,
    )
    try:
        tool_versions, unavailable = backend.tool_versions(), None
    except UnavailableError as error:
        tool_versions, unavailable = {}, error
    target = Target(
        name=name,
        backend=backend,
        options=options,
        encodings=encodings,
        choices=choices,
        budget=budget,
        gates=gates,
        shards=plan_shards(graph, encodings, backend, options),
        file_bytes=budget.file_bytes(graph, encodings),
        releases=releases,
        stable=stable,
        tool_versions=tool_versions,
        unavailable=unavailable,
        runner=runner,
        device_gates=device_gates,
        min_pass_rate=config.min_pass_rate(name),
        media=encoder,
    )
    sweep = swept_options(backend, options, spec, tuned) if tuned else []
    candidates = [
        replace(
            target, options=o, shards=plan_shards(graph, encodings, backend, o), runner=backend.runner(o, checkpoint)
        )
        for o in sweep
    ]
    return replace(target, candidates=[replace(each, prefix=f"{each.setting.label}-") for each in candidates])


def _fit_to_model(options: TargetOptions, spec: ModelSpec) -> TargetOptions:
    trained = spec.longest_context
    reason = f"the model was trained for {trained} positions"
    if trained < spec.max_position_embeddings:
        reason = f"past {trained} positions longrope changes every angle, which a file with a cache cannot follow"
    for key in ("max_seq_len", "prefill_ar_len"):
        if isinstance(length := getattr(options, key), int) and length > trained:
            raise InputError(f"{key}: {reason}. Use {trained} or less.")
    if (options.num_sharding or 0) > spec.num_hidden_layers:
        raise InputError(f"num_sharding: the model has {spec.num_hidden_layers} layers. Use no more shards than that.")
    refused = refused_caches(spec)
    if options.attention and options.attention in refused:
        raise InputError(f"attention: {refused[options.attention]}. Remove the key.")
    options = options.model_copy(update={"attention": "paged"}) if "fixed" in refused else options
    options = options.model_copy(update={"max_seq_len": min(options.context, trained)})
    return options.model_copy(update={"prefill_ar_len": options.chunk})
