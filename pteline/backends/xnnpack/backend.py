"""What XNNPACK can run, and the jobs that build for it."""

from typing import TYPE_CHECKING, Literal

from pteline.backends.cpu_encodings import cpu_encodings
from pteline.backends.protocol import EncoderJobs, Job, TargetOptions
from pteline.backends.text_runner import text_runner
from pteline.backends.xnnpack.options import XnnpackOptions
from pteline.checkpoint.preprocessing import Preprocessing
from pteline.errors import InputError
from pteline.model.encoder_spec import EncoderSpec
from pteline.model.graph import GRAPH_WEIGHTS
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec, Part, layer_name
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Recipe, Rule, assign_encoder_rules, assign_rules
from pteline.store.bundle import MULTIMODAL_RUNNER, OWN_RUNNER, TEXT_RUNNER, Runner

if TYPE_CHECKING:
    from pteline.checkpoint.reader import Checkpoint

_PACKAGE = "pteline.backends.xnnpack"
_GROUP_MULTIPLE = 32
_ENCODER_BYTES, _ENCODER_LAYER_BYTES = 40_000, 16_000
_PAGED_BYTES, _PAGED_LAYER_BYTES = 25_000, 5_000
_TRACED_VECTORS = 24  # the means, factors and biases that quantize adds to a traced layer, in widths
_FOURIER_BYTES, _BAND_BYTES = 650_000, 804  # for Whisper's frames of 400 samples


class Xnnpack:
    name = "xnnpack"
    delegate_id = "XnnpackBackend"
    runner_name = TEXT_RUNNER
    keeps_shards = False
    widens_weights = False
    options = XnnpackOptions
    recipes: tuple[str, ...] = ("none", "8da8w", "8da4w")
    quantize_function = "pteline.quant.quantizer:quantize"
    simulate_function: str | None = None
    audit_function: str | None = None

    def tool_versions(self) -> dict[str, str]:
        return {}

    def load_tools(self) -> None:
        """XNNPACK is part of ExecuTorch's runtime."""

    def encodings(self, recipe: Recipe, spec: ModelSpec, options: TargetOptions) -> Encodings:
        _check_activations(recipe)
        rules = assign_rules(recipe, spec)
        return cpu_encodings(spec, rules, {part.name: self.scheme(part, rule, recipe) for part, rule in rules.items()})

    def encoder_encodings(self, recipe: Recipe, spec: EncoderSpec, options: TargetOptions) -> Encodings:
        _check_activations(recipe)
        chosen = {
            part.name: self.scheme(part, rule, recipe) for part, rule in assign_encoder_rules(recipe, spec).items()
        }
        return Encodings().with_weights({name: scheme for name, scheme in chosen.items() if scheme})

    def encoder_jobs(self, options: TargetOptions, preprocessing: Preprocessing) -> EncoderJobs:
        return EncoderJobs(
            quantize=Job("pteline.quant.encoder_quantizer:quantize_encoder", {}),
            lower=Job(f"{_PACKAGE}.encoder_lowering:lower_encoder", {"preprocessing": preprocessing}),
            measure=Job(f"{_PACKAGE}.media_validation:measure_media", {}),
            for_assembly={"preprocessing": preprocessing},
        )

    def scheme(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        if rule.bits == "float":
            return None
        if rule.bits == 4 and part.shape[1] % 2:
            raise InputError(f"{part.name} has an odd width, and 4-bit values are stored in pairs. Use 8 bits for it.")
        group_size = rule.group_size
        if part.kind == "linear":
            if rule.bits == 4:
                group_size = group_size or part.shape[1]  # the compiler stores a 4-bit row as one group
            _check_linear(part, rule.model_copy(update={"group_size": group_size}), recipe)
        if group_size is None:
            return WeightEncoding(bits=rule.bits)
        scale_dtype: Literal["bfloat16", "float16"] = "bfloat16" if part.kind == "linear" else "float16"
        return WeightEncoding(bits=rule.bits, group_size=group_size, scale_dtype=scale_dtype)

    def check_options(self, spec: ModelSpec, options: TargetOptions) -> None:
        """Every family runs with any options."""

    def can_run(self, scheme: WeightEncoding, options: TargetOptions) -> bool:
        return True

    def weight_copies(self, options: TargetOptions) -> int:
        return 1

    def overhead_bytes(self, spec: ModelSpec, options: TargetOptions) -> int:
        extras = spec.qk_norm + spec.post_norms + (spec.activation != "silu") + bool(spec.attn_logit_softcapping)
        each_layer = 14_000 + 4_000 * extras
        size = 12_000 + each_layer * spec.num_hidden_layers + 8 * spec.hidden_size + 4 * spec.head_dim**2
        size += (_PAGED_BYTES + _PAGED_LAYER_BYTES * spec.num_hidden_layers) * (options.attention == "paged")
        size += 4 * (spec.vocab_size + _TRACED_VECTORS * spec.num_hidden_layers * spec.hidden_size) * bool(spec.traced)
        if encoder := spec.encoder:
            size += _ENCODER_BYTES + _ENCODER_LAYER_BYTES * encoder.num_hidden_layers
            size += _FOURIER_BYTES + _BAND_BYTES * encoder.input_shape[0] if encoder.medium == "audio" else 0
        return size

    def lowering_bytes(self, spec: ModelSpec, options: TargetOptions, layers: range, shard_bytes: int) -> int:
        return 200_000_000 + 12 * spec.vocab_size * spec.hidden_size  # the head is the largest piece

    def running_bytes(self, options: TargetOptions, file_bytes: int, cache_bytes: int) -> int:
        return 2 * (file_bytes + cache_bytes)  # in two runtimes

    def shard_budget(self, options: TargetOptions) -> int:
        # Shards leave no trace in the file. Each repeats some compiling, so they are only as small as resuming needs.
        return 256_000_000

    def check_shard(self, size: int, options: TargetOptions) -> str | None:
        return None

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        if spec.traced:
            return [GRAPH_WEIGHTS]
        following = HEAD if layers.stop == spec.num_hidden_layers else layer_name(layers.stop)
        return [EMBEDDING] * (layers.start == 0) + [*map(layer_name, layers), following]

    def lower_job(self, options: TargetOptions, spec: ModelSpec) -> Job:
        return Job(f"{_PACKAGE}.lowering:{'lower_graph' if spec.traced else 'lower_shard'}", {})

    def assemble_job(self, options: XnnpackOptions) -> Job:
        sizes = {"max_seq_len": options.context, "prefill_ar_len": options.chunk}
        if options.pool:
            return Job(f"{_PACKAGE}.paged_assembly:assemble", {**sizes, "pool": options.pool})
        return Job(f"{_PACKAGE}.assembly:assemble", {**sizes, "positions": options.positions})

    def host_twin(self, options: TargetOptions) -> None:
        return None

    def measure_job(self, options: TargetOptions) -> Job:
        return Job(f"{_PACKAGE}.validation:measure", {"prefill_ar_len": options.chunk})

    def runner(self, options: TargetOptions, checkpoint: "Checkpoint") -> Runner:
        if options.attention == "paged":
            return Runner(name=OWN_RUNNER, release="1.5", command=f"{OWN_RUNNER} . --prompt 'Once upon a time'")
        if encoder := checkpoint.spec.encoder:
            inputs = (
                f"[make_token_input(before), make_{encoder.medium}_input({encoder.medium}), make_token_input(after)]"
            )
            config = "GenerationConfig(temperature=0.0)"
            command = f"{MULTIMODAL_RUNNER}('model.pte', 'tokenizer.json').generate({inputs}, {config})"
            return Runner(name=MULTIMODAL_RUNNER, release="1.5", command=command)
        return text_runner(options, checkpoint.frontend)


def _check_activations(recipe: Recipe) -> None:
    if recipe.activations not in ("float", "dynamic8") or recipe.kv_bits:
        raise InputError("XNNPACK has only `activations: float` or `dynamic8`, and no kv_bits. Use one of those.")


def _check_linear(part: Part, rule: Rule, recipe: Recipe) -> None:
    if recipe.activations != "dynamic8":
        raise InputError(f"XNNPACK runs integer weights ({part.name}) only with `activations: dynamic8`. Set that.")
    if rule.group_size and rule.bits != 4:
        raise InputError(f"XNNPACK has groups only at 4 bits. Remove group_size from the rule for {part.name}.")
    if rule.group_size and rule.group_size % _GROUP_MULTIPLE:
        raise InputError(f"XNNPACK needs a group_size that is a multiple of 32; {part.name} has {rule.group_size}.")
