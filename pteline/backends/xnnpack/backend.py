"""What XNNPACK can run, and the jobs that build for it."""

from pteline.backends.protocol import Job, TargetOptions
from pteline.errors import InputError
from pteline.model.spec import HEAD, ModelSpec, Part, layer_name
from pteline.quant.encodings import WeightEncoding
from pteline.quant.recipe import Recipe, Rule
from pteline.store.bundle import Runner

_GROUP_MULTIPLE = 32


class XnnpackOptions(TargetOptions):
    quantization: str = "8da4w"


class Xnnpack:
    name = "xnnpack"
    delegate_id = "XnnpackBackend"
    options: type[TargetOptions] = XnnpackOptions
    recipes: tuple[str, ...] = ("none", "8da8w", "8da4w")

    def encoding(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        if rule.bits == "float":
            return None
        if rule.bits == 4 and part.shape[1] % 2:
            raise InputError(f"{part.name} has an odd width, and 4-bit values are stored in pairs. Use 8 bits for it.")
        if part.kind == "linear":
            if rule.bits == 4 and rule.group_size is None:  # the compiler stores a 4-bit row as one group
                rule = rule.model_copy(update={"group_size": part.shape[1]})
            _check_linear(part, rule, recipe)
        if rule.group_size is None:
            return WeightEncoding(bits=rule.bits)
        if part.kind == "linear":
            return WeightEncoding(bits=rule.bits, group_size=rule.group_size, scale_dtype="bfloat16")
        return WeightEncoding(bits=rule.bits, group_size=rule.group_size, scale_dtype="float16")

    def shard_budget(self, options: TargetOptions) -> int:
        # Shards leave no trace in the file. Each repeats some compiling, so they are only as small as resuming needs.
        return 256_000_000

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        following = HEAD if layers.stop == spec.num_hidden_layers else layer_name(layers.stop)
        return [*map(layer_name, layers), following]

    def lower_job(self, options: TargetOptions) -> Job:
        return Job("pteline.backends.xnnpack.lowering:lower_shard", {})

    def assemble_job(self, options: TargetOptions) -> Job:
        settings = {"max_seq_len": options.context, "prefill_ar_len": options.chunk}
        return Job("pteline.backends.xnnpack.assembly:assemble", settings)

    def runner(self, options: TargetOptions) -> Runner:
        command = f"llama_main --model_path=model.pte --tokenizer_path=tokenizer.json --seq_len={options.context}"
        return Runner(name="TextLLMRunner", release="1.5", command=f"{command} --prompt='Once upon a time'")


def _check_linear(part: Part, rule: Rule, recipe: Recipe) -> None:
    if recipe.activations != "dynamic8":
        raise InputError(f"XNNPACK runs integer weights ({part.name}) only with `activations: dynamic8`. Set that.")
    if rule.group_size and rule.bits != 4:
        raise InputError(f"XNNPACK has groups only at 4 bits. Remove group_size from the rule for {part.name}.")
    if rule.group_size and rule.group_size % _GROUP_MULTIPLE:
        raise InputError(f"XNNPACK needs a group_size that is a multiple of 32; {part.name} has {rule.group_size}.")
