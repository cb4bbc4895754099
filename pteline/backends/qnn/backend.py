"""What Qualcomm's NPU can run, and the jobs that build for it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from pteline.backends.protocol import EncoderJobs, Job
from pteline.backends.qnn.options import DELEGATE_ID, QnnOptions
from pteline.backends.qnn.runner import static_runner
from pteline.backends.qnn.sdk import find_sdk, load_sdk
from pteline.backends.qnn.socs import Feature, Soc, first_architecture_with
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.device.qualcomm import SDK
from pteline.errors import InputError
from pteline.model.encoder_parts import STEM_FIRST
from pteline.model.encoder_spec import EncoderSpec
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec, Part, blocks, layer_name
from pteline.quant.encodings import Dtype, Encodings, WeightEncoding
from pteline.quant.recipe import Recipe, Rule, assign_encoder_rules, assign_rules, read_recipe, recipe_path
from pteline.store.bundle import STATIC_RUNNER, Runner

if TYPE_CHECKING:
    from pteline.checkpoint.reader import Checkpoint

_PACKAGE = "pteline.backends.qnn"
_BLOCK_MULTIPLE = 16
_ARITHMETIC: dict[str, Dtype] = {"static16": "uint16", "static8": "uint8", "float16": "float16"}
_FEATURE_WORDS = {"kv16": "a 16-bit KV cache", "block_quantization": "block quantization", "fp16": "float16"}


class Qnn:
    name = "qnn"
    delegate_id = DELEGATE_ID
    runner_name = STATIC_RUNNER
    keeps_shards = True
    widens_weights = False
    options = QnnOptions
    recipes: tuple[str, ...] = ("16a8w", "16a8w_kv8", "16a4w", "16a4w_block", "8a8w", "fp16")
    quantize_function = f"{_PACKAGE}.ranges:quantize_with_ranges"
    simulate_function: str | None = f"{_PACKAGE}.validation:simulated_logits"
    audit_function: str | None = f"{_PACKAGE}.audit:audit_encodings"

    def tool_versions(self) -> dict[str, str]:
        return {SDK: find_sdk().version}

    def load_tools(self) -> None:
        load_sdk()

    def check_options(self, spec: ModelSpec, options: QnnOptions) -> None:
        if spec.traced:
            raise InputError(f"backend: pteline has no NPU graph for {spec.model_type}. Use xnnpack or openvino.")
        if options.attention == "paged":
            raise InputError("attention: the NPU's graphs have fixed shapes, and so no paged cache. Remove the key.")
        if spec.encoder and not _has_graph(spec.encoder):
            raise InputError(
                "backend: Qualcomm's stock runner and pteline's graphs take only SmolVLM's kind of encoder (idefics3, "
                "with GELU and whole patches). Use xnnpack for this model."
            )
        if options.kv_updater != "smart_mask" and (window := spec.smallest_window(options.context)):
            raise InputError(
                f"kv_updater: the model's window of {window} tokens needs the cache to stay in place. Use smart_mask."
            )

    def encodings(self, recipe: Recipe, spec: ModelSpec, options: QnnOptions) -> Encodings:
        return self._encodings(recipe, options, lambda: assign_rules(recipe, spec, _BLOCK_MULTIPLE))

    def encoder_encodings(self, recipe: Recipe, spec: EncoderSpec, options: QnnOptions) -> Encodings:
        encodings = self._encodings(recipe, options, lambda: assign_encoder_rules(recipe, spec, _BLOCK_MULTIPLE))
        stem = {STEM_FIRST: WeightEncoding(bits=8)} if encodings.weights else {}
        return encodings.model_copy(update={"weights": stem | encodings.weights, "rotated": False})

    def encoder_jobs(self, options: QnnOptions, preprocessing: Preprocessing) -> EncoderJobs:
        return EncoderJobs(
            quantize=Job(f"{_PACKAGE}.ranges:quantize_encoder_with_ranges", {}),
            lower=Job(f"{_PACKAGE}.lowering:lower_encoder", {"soc": options.soc}),
            measure=Job(
                f"{_PACKAGE}.media_validation:measure_media",
                {"context": options.context, "kv_updater": options.kv_updater},
            ),
            for_assembly={},
        )

    def _encodings(self, recipe: Recipe, options: QnnOptions, rules: Callable[[], dict[Part, Rule]]) -> Encodings:
        if recipe.activations not in _ARITHMETIC:
            raise InputError(f"the NPU has no `activations: {recipe.activations}`. Use {', '.join(_ARITHMETIC)}.")
        arithmetic, is_float = _ARITHMETIC[recipe.activations], recipe.activations == "float16"
        if recipe.kv_bits and (is_float or (recipe.kv_bits == 16 and arithmetic == "uint8")):
            raise InputError(f"kv_bits: {recipe.kv_bits} does not go with {recipe.activations} activations. Remove it.")
        self._check_chip(recipe, options.chip)
        chosen = {part.name: self.scheme(part, rule, recipe) for part, rule in rules().items()}
        return Encodings(
            weights={name: scheme for name, scheme in chosen.items() if scheme},
            rotated=True,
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
            raise InputError("the NPU looks up only 8-bit rows. Add the rule {match: embedding, bits: 8}.")
        if rule.group_size is None:
            return WeightEncoding(bits=rule.bits)
        if rule.bits != 4 or recipe.activations != "static16" or rule.group_size % _BLOCK_MULTIPLE:
            raise InputError(
                f"the NPU has groups only at 4 bits, with static16 activations and a group_size that is a multiple of "
                f"{_BLOCK_MULTIPLE}. Change the rule for {part.name}."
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
        decoder = len(options.ar_lengths) * (300_000 + 27_000 * spec.num_hidden_layers * spec.num_attention_heads)
        if not (encoder := spec.encoder):
            return decoder
        return decoder + 300_000 + 27_000 * encoder.num_hidden_layers * encoder.num_attention_heads

    def lowering_bytes(self, spec: ModelSpec, options: QnnOptions, layers: range, shard_bytes: int) -> int:
        # The compiler takes as much for a weight of 4 bits as for one of 8.
        parts = blocks(spec)
        return 250_000_000 + 13 * sum(part.size for name in self.shard_blocks(spec, layers) for part in parts[name])

    def running_bytes(self, options: QnnOptions, file_bytes: int, cache_bytes: int) -> int:
        return 450_000_000 + 3 * len(options.ar_lengths) * file_bytes // 2

    def shard_budget(self, options: QnnOptions) -> int:
        return 1_000_000 * (options.shard_budget_mb or options.chip.shard_budget_mb)

    def check_shard(self, size: int, options: QnnOptions) -> str | None:
        if size <= self.shard_budget(options):
            return None
        return f"the budget of {self.shard_budget(options) / 1e6:.0f} MB (shard_budget_mb) on {options.chip}"

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        first, last = layers.start == 0 and not spec.encoder, layers.stop == spec.num_hidden_layers
        return [EMBEDDING] * first + [*map(layer_name, layers)] + [HEAD] * last

    def lower_job(self, options: QnnOptions, spec: ModelSpec) -> Job:
        return Job(f"{_PACKAGE}.lowering:lower_shard", _settings(options) | {"ar_lengths": options.ar_lengths})

    def assemble_job(self, options: QnnOptions) -> Job:
        return Job(f"{_PACKAGE}.assembly:assemble", _settings(options))

    def host_twin(self, options: QnnOptions) -> QnnOptions | None:
        return options.model_copy(update={"weight_sharing": False}) if options.shares_weights else None

    def measure_job(self, options: QnnOptions) -> Job:
        return Job(f"{_PACKAGE}.validation:measure", {})

    def runner(self, options: QnnOptions, checkpoint: "Checkpoint") -> Runner:
        return static_runner(options, checkpoint.spec, checkpoint.frontend)


def _has_graph(encoder: EncoderSpec) -> bool:
    is_whole = encoder.side * encoder.patch_size == encoder.input_shape[-1]
    return encoder.family == "idefics3" and encoder.activation in ("gelu", "gelu_tanh") and is_whole


def _settings(options: QnnOptions) -> dict[str, object]:
    return {"soc": options.soc, "max_seq_len": options.context, "weight_sharing": options.shares_weights}


def _features_of(recipe: Recipe) -> set[Feature]:
    needs: dict[Feature, bool] = {
        "fp16": recipe.activations == "float16",
        "kv16": recipe.activations == "static16" and recipe.kv_bits != 8,
        "block_quantization": any(rule.group_size for rule in recipe.weights),
    }
    return {feature for feature, needed in needs.items() if needed}
