"""What XNNPACK can run, and the jobs that build for it."""

from typing import TYPE_CHECKING, Literal

from pteline.backends.protocol import Job, TargetOptions
from pteline.errors import InputError
from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, HEAD, HEAD_MIX, ModelSpec, Part, layer_name
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Recipe, Rule, assign_rules
from pteline.store.bundle import TEXT_RUNNER, Runner

if TYPE_CHECKING:
    from pteline.checkpoint.reader import Checkpoint

_GROUP_MULTIPLE = 32
_MIX = WeightEncoding(bits=8)


class XnnpackOptions(TargetOptions):
    quantization: str = "8da4w"


class Xnnpack:
    name = "xnnpack"
    delegate_id = "XnnpackBackend"
    runner_name = TEXT_RUNNER
    keeps_shards = False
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
        if recipe.activations not in ("float", "dynamic8") or recipe.kv_bits:
            raise InputError("XNNPACK has only `activations: float` or `dynamic8`, and no kv_bits. Use one of those.")
        rules = assign_rules(recipe, spec)
        chosen = {part.name: self.grid(part, rule, recipe) for part, rule in rules.items()}
        grids = {name: grid for name, grid in chosen.items() if grid}
        tables = {(rule.bits, rule.group_size) for part, rule in rules.items() if part.name in (EMBEDDING, HEAD)}
        # Rotation makes two float tables differ.
        is_shared = spec.tie_word_embeddings and len(tables) == 1 and (HEAD in grids or not grids)
        if HEAD in grids:
            grids |= dict.fromkeys([HEAD_MIX, EMBEDDING_MIX] if is_shared else [HEAD_MIX], _MIX)
        return Encodings(rotated=bool(grids), shared_table=is_shared).with_weights(grids)

    def grid(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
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

    def can_run(self, grid: WeightEncoding, options: TargetOptions) -> bool:
        return True

    def weight_copies(self, options: TargetOptions) -> int:
        return 1

    def overhead_bytes(self, spec: ModelSpec, options: TargetOptions) -> int:
        extras = spec.qk_norm + spec.post_norms + (spec.activation != "silu") + bool(spec.attn_logit_softcapping)
        each_layer = 14_000 + 4_000 * extras
        return 12_000 + each_layer * spec.num_hidden_layers + 8 * spec.hidden_size + 4 * spec.head_dim**2

    def shard_budget(self, options: TargetOptions) -> int:
        # Shards leave no trace in the file. Each repeats some compiling, so they are only as small as resuming needs.
        return 256_000_000

    def check_shard(self, size: int, options: TargetOptions) -> str | None:
        return None

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        following = HEAD if layers.stop == spec.num_hidden_layers else layer_name(layers.stop)
        return [EMBEDDING] * (layers.start == 0) + [*map(layer_name, layers), following]

    def lower_job(self, options: TargetOptions) -> Job:
        return Job("pteline.backends.xnnpack.lowering:lower_shard", {})

    def assemble_job(self, options: TargetOptions) -> Job:
        settings = {"max_seq_len": options.context, "prefill_ar_len": options.chunk}
        return Job("pteline.backends.xnnpack.assembly:assemble", settings)

    def host_twin(self, options: TargetOptions) -> None:
        return None

    def measure_job(self, options: TargetOptions) -> Job:
        return Job("pteline.backends.xnnpack.validation:measure", {"prefill_ar_len": options.chunk})

    def runner(self, options: TargetOptions, checkpoint: "Checkpoint") -> Runner:
        command = f"llama_main --model_path=model.pte --tokenizer_path=tokenizer.json --seq_len={options.context}"
        command += " --num_bos=1" if checkpoint.adds_bos else ""
        command += " --prompt='Once upon a time'"
        return Runner(
            name=TEXT_RUNNER, release="1.5", command=command, flags={"num_bos": str(int(checkpoint.adds_bos))}
        )


def _check_linear(part: Part, rule: Rule, recipe: Recipe) -> None:
    if recipe.activations != "dynamic8":
        raise InputError(f"XNNPACK runs integer weights ({part.name}) only with `activations: dynamic8`. Set that.")
    if rule.group_size and rule.bits != 4:
        raise InputError(f"XNNPACK has groups only at 4 bits. Remove group_size from the rule for {part.name}.")
    if rule.group_size and rule.group_size % _GROUP_MULTIPLE:
        raise InputError(f"XNNPACK needs a group_size that is a multiple of 32; {part.name} has {rule.group_size}.")
