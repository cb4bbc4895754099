"""What Qualcomm's NPU can run, and the jobs that build for it."""

from pteline.backends.base import CAPPED_ATTENTION, Backend
from pteline.backends.qnn.caches import cache_heads
from pteline.backends.qnn.options import DELEGATE_ID, QnnOptions
from pteline.backends.qnn.runner import static_runner
from pteline.backends.qnn.sdk import find_sdk, load_sdk
from pteline.backends.qnn.socs import Feature, Soc, first_architecture_with
from pteline.backends.qnn.traffic import TRAFFIC_FILE
from pteline.deferred import Job, deferred_imports
from pteline.device.qualcomm import SDK
from pteline.errors import InputError
from pteline.ir.graph import Graph, Part
from pteline.model.graphs import graph_of, media_graph_of
from pteline.model.reader import Checkpoint
from pteline.model.spec import ModelSpec
from pteline.quant.encodings import Dtype, Encodings, WeightEncoding
from pteline.quant.forms import can_rotate
from pteline.quant.recipe import Recipe, Rule, read_recipe, recipe_path
from pteline.store.bundle import STATIC_RUNNER, Runner

with deferred_imports():
    from pteline.backends.qnn.assembly import assemble
    from pteline.backends.qnn.audit import audit_encodings
    from pteline.backends.qnn.bench import EmulatorBench
    from pteline.backends.qnn.lowering import lower_encoder, lower_shard
    from pteline.backends.qnn.ranges import quantize_encoder_with_ranges, quantize_with_ranges
    from pteline.backends.qnn.simulation import NpuLogits

_OPERATORS = {
    *("input", "media", "embedding", "constant", "linear", "add", "mul", "rms_norm", "reshape", "permute", "softcap"),
    *("silu", "gelu", "gelu_tanh", "angles", "cos", "sin", "rope", "attention", CAPPED_ATTENTION, "delay"),
}
_ARITHMETIC: dict[str, Dtype] = {"static16": "uint16", "static8": "uint8", "float16": "float16"}
_FEATURE_WORDS = {"kv16": "a 16-bit KV cache", "block_quantization": "block quantization", "fp16": "float16"}


class Qnn(Backend[QnnOptions]):
    name = "qnn"
    tools, notes = (SDK,), (TRAFFIC_FILE,)
    title = "NPU"
    delegate_id = DELEGATE_ID
    options = QnnOptions
    recipes = ("16a8w", "16a8w_kv8", "16a4w", "16a4w_block", "8a8w", "fp16")
    runner_name = STATIC_RUNNER
    group_multiple = 16
    keeps_shards = True
    quantizing, quantizing_media = Job(quantize_with_ranges), Job(quantize_encoder_with_ranges)
    simulation, audit = Job(NpuLogits), Job(audit_encodings)

    def tool_versions(self) -> dict[str, str]:
        return {SDK: find_sdk().version}

    def load_tools(self) -> None:
        load_sdk()

    def maps(self, operator: str) -> bool:
        return operator in _OPERATORS

    def check_options(self, spec: ModelSpec, options: QnnOptions) -> None:
        if not can_rotate(graph_of(spec)):  # fixed ranges cannot hold a residual's outliers
            raise InputError(f"backend: pteline has no NPU graph for {spec.model_type}. Use xnnpack or openvino.")
        if options.attention == "paged":
            raise InputError("attention: the NPU's graphs have fixed shapes, and so no paged cache. Remove the key.")
        if spec.media_family not in (None, "idefics3"):
            raise InputError(
                "backend: Qualcomm's stock runner takes only SmolVLM's kind of encoder (idefics3). Use xnnpack."
            )
        _check_caches(graph_of(spec), options)
        super().check_options(spec, options)
        if options.kv_updater != "smart_mask" and (window := spec.smallest_window(options.context)):
            raise InputError(
                f"kv_updater: the model's window of {window} tokens needs the cache to stay in place. Use smart_mask."
            )
        if options.lookahead and spec.medium:
            raise InputError("model_mode: pteline has lookahead only for text models. Use hybrid.")
        # A graph cuts its window out of a call's own tokens by their rows, and a tree's rows are not in order.
        room = min(options.context // 2, spec.smallest_window(options.context) or options.context)
        if options.lookahead and options.lookahead.length > room:
            raise InputError(
                f"model_mode: with {options.lookahead}, a call takes (window + gcap) * (ngram - 1) = "
                f"{options.lookahead.length} tokens. It may take {room}: half of max_seq_len, and no more than a "
                "sliding window. Lower one of the three."
            )

    def encodings(self, recipe: Recipe, graph: Graph, options: QnnOptions) -> Encodings:
        if recipe.activations not in _ARITHMETIC:
            raise InputError(f"the NPU has no `activations: {recipe.activations}`. Use {', '.join(_ARITHMETIC)}.")
        arithmetic, is_float = _ARITHMETIC[recipe.activations], recipe.activations == "float16"
        if recipe.kv_bits and (is_float or (recipe.kv_bits == 16 and arithmetic == "uint8")):
            raise InputError(f"kv_bits: {recipe.kv_bits} does not go with {recipe.activations} activations. Remove it.")
        self._check_chip(recipe, options.chip)
        unruled = {name: WeightEncoding(bits=8) for name in graph.unruled if name in graph.parts and not is_float}
        return Encodings(
            weights=unruled | self.schemes(recipe, graph),
            rotated=not graph.is_rotated,
            arithmetic=arithmetic,
            cache="float32" if is_float else "uint8" if recipe.kv_bits == 8 else arithmetic,
        )

    def scheme(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        if (rule.bits == "float") != (recipe.activations == "float16"):
            raise InputError(
                f"{part.name} has `bits: {rule.bits}`, but an NPU graph is all integer or all float16. "
                "Use 4 or 8 bits with static activations, and `bits: float` with float16."
            )
        if rule.bits == "float":
            return None
        if part.kind == "embedding" and (rule.bits != 8 or rule.group_size):
            raise InputError('the NPU looks up only 8-bit rows. Add the rule {match: "*embedding", bits: 8}.')
        if rule.group_size is None:
            return WeightEncoding(bits=rule.bits)
        if rule.bits != 4 or recipe.activations != "static16" or rule.group_size % self.group_multiple:
            raise InputError(
                f"the NPU has groups only at 4 bits, with static16 activations and a group_size that is a multiple of "
                f"{self.group_multiple}. Change the rule for {part.name}."
            )
        return WeightEncoding(bits=4, group_size=rule.group_size, scale_dtype="multiple")

    def can_run(self, scheme: WeightEncoding, options: QnnOptions) -> bool:
        return not scheme.group_size or "block_quantization" in options.chip.features

    def _check_chip(self, recipe: Recipe, chip: Soc) -> None:
        if lacking := sorted(_features_of(recipe) - chip.features):
            needs = " or ".join(f"{_FEATURE_WORDS[name]} (from v{first_architecture_with(name)})" for name in lacking)
            fitting = [name for name in self.recipes if _features_of(read_recipe(recipe_path(name))) <= chip.features]
            raise InputError(f"{chip} cannot run {needs}. These recipes work on it: {', '.join(fitting)}.")

    def weight_copies(self, options: QnnOptions) -> int:
        return 1 if options.shares_weights else len(options.ar_lengths)

    def overhead_bytes(self, spec: ModelSpec, options: QnnOptions) -> int:
        # Fitted to compiled files. A graph has operators for each head of each layer.
        counted = ((graph_of(spec), len(options.ar_lengths)), (media_graph_of(spec), 1))
        heads = [
            (sum(n.attention.heads for n in graph.with_op("attention")), count) for graph, count in counted if graph
        ]
        others = sum(node.op in ("delay", "embedding") for layer in graph_of(spec).layers for node in layer.nodes)
        size = sum(count * (300_000 + 27_000 * each) for each, count in heads)
        return size + 30_000 * others * len(options.ar_lengths)

    def lowering_bytes(self, spec: ModelSpec, options: QnnOptions, layers: range, shard_bytes: int) -> int:
        # The compiler takes as much for a weight of 4 bits as for one of 8.
        parts = (graph := graph_of(spec)).parts_by_block
        return 250_000_000 + 13 * sum(part.size for name in self.shard_blocks(graph, layers) for part in parts[name])

    def running_bytes(self, options: QnnOptions, file_bytes: int, cache_bytes: int) -> int:
        return 450_000_000 + 3 * len(options.ar_lengths) * file_bytes // 2

    def shard_budget(self, options: QnnOptions) -> int:
        return 1_000_000 * (options.shard_budget_mb or options.chip.shard_budget_mb)

    def check_shard(self, size: int, options: QnnOptions) -> str | None:
        if size <= self.shard_budget(options):
            return None
        return f"the budget of {self.shard_budget(options) / 1e6:.0f} MB (shard_budget_mb) on {options.chip}"

    def shard_blocks(self, graph: Graph, layers: range) -> list[str]:
        """Where the runner merges embeddings, it looks the tokens up on the CPU."""
        return super().shard_blocks(graph, layers)[layers.start == 0 and bool(graph.with_op("media")) :]

    def lower_job(self, options: QnnOptions) -> Job:
        return Job(lower_shard, _settings(options) | {"ar_lengths": options.ar_lengths})

    def lower_media_job(self, options: QnnOptions) -> Job:
        return Job(lower_encoder, {"soc": options.soc})

    def assemble_job(self, options: QnnOptions, checkpoint: Checkpoint) -> Job:
        return Job(assemble, _settings(options) | {"spec": checkpoint.spec, "lookahead": options.lookahead})

    def host_twin(self, options: QnnOptions) -> QnnOptions | None:
        return options.model_copy(update={"weight_sharing": False}) if options.shares_weights else None

    def bench(self, options: QnnOptions) -> Job:
        return Job(EmulatorBench, {"kv_updater": options.kv_updater})

    def runner(self, options: QnnOptions, checkpoint: Checkpoint) -> Runner:
        return static_runner(options, checkpoint.spec, checkpoint.frontend)


def _check_caches(graph: Graph, options: QnnOptions) -> None:
    runner = "Qualcomm's stock runner"
    if graph.with_op("delta_rule"):
        raise InputError(
            f"backend: a Gated DeltaNet layer rewrites a whole matrix at each token, and {runner} keeps nothing "
            "between calls but one new column of a cache for each token. Use xnnpack."
        )
    if len({node.attention.kv_heads for node in graph.with_op("attention")}) > 1:
        raise InputError(f"backend: {runner} takes one number of KV heads for all layers. Use xnnpack.")
    if any(node.shape[-1] % (2 * cache_heads(graph)) for node in graph.with_op("delay")):
        raise InputError("backend: a convolution's channels must divide among the KV heads, twice over. Use xnnpack.")
    if graph.has_state and options.kv_updater != "smart_mask":
        raise InputError("kv_updater: the model's convolutions need the cache to stay in place. Use smart_mask.")
    if graph.has_state and options.lookahead:
        raise InputError(
            "model_mode: a convolution reads a call's rows in order, and lookahead's are a tree. Use hybrid."
        )


def _settings(options: QnnOptions) -> dict[str, object]:
    return {"soc": options.soc, "max_seq_len": options.context, "weight_sharing": options.shares_weights}


def _features_of(recipe: Recipe) -> set[Feature]:
    needs: dict[Feature, bool] = {
        "fp16": recipe.activations == "float16",
        "kv16": recipe.activations == "static16" and recipe.kv_bits != 8,
        "block_quantization": any(rule.group_size for rule in recipe.weights),
    }
    return {feature for feature, needed in needs.items() if needed}
