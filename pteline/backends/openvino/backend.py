"""What OpenVINO's CPU plugin can run, and the jobs that build for it."""

import os
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pteline.backends.cpu_encodings import cpu_encodings
from pteline.backends.protocol import Job, TargetOptions
from pteline.backends.text_runner import text_runner
from pteline.errors import InputError, UnavailableError
from pteline.model.graph import GRAPH_WEIGHTS
from pteline.model.spec import ModelSpec, Part, blocks
from pteline.process.child import Call, run_in_child
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Recipe, Rule, assign_rules
from pteline.store.bundle import EXACT_TOOLS, TEXT_RUNNER, Runner

if TYPE_CHECKING:
    from pteline.checkpoint.reader import Checkpoint

BLOB_FILE = "model.blob"

_PACKAGE = "pteline.backends.openvino"
_GROUP_MULTIPLE = 16
_LARGEST_FILE = 2_100_000_000  # the blob lies inside the flatbuffer, whose offsets have 31 bits


@cache
def _instruction_set() -> str:
    return run_in_child(Call("OpenVINO", f"{_PACKAGE}.library:instruction_set", {}, Path(os.devnull), 300)).result


class OpenvinoOptions(TargetOptions):
    quantization: str = "4w"


class Openvino:
    name = "openvino"
    delegate_id = "OpenvinoBackend"
    runner_name = TEXT_RUNNER
    keeps_shards = False
    widens_weights = True
    options = OpenvinoOptions
    recipes: tuple[str, ...] = ("none", "8w", "4w")
    quantize_function = "pteline.quant.quantizer:quantize"
    simulate_function: str | None = None
    audit_function: str | None = None

    def tool_versions(self) -> dict[str, str]:
        try:
            metadata.version("openvino-genai")
            return dict(zip(EXACT_TOOLS, (metadata.version("openvino"), _instruction_set()), strict=True))
        except metadata.PackageNotFoundError:
            raise UnavailableError("OpenVINO is not installed. Install pteline with its `openvino` extra.") from None

    def load_tools(self) -> None:
        """ExecuTorch's runtime finds the library in the package."""

    def check_options(self, spec: ModelSpec, options: OpenvinoOptions) -> None:
        if spec.encoder or spec.attn_logit_softcapping:
            what = "an encoder" if spec.encoder else "a soft cap on its scores"
            raise InputError(f"backend: pteline has no OpenVINO graph for a model with {what}. Use xnnpack.")
        if (options.num_sharding or 1) > 1 or options.tune.num_sharding:
            raise InputError("num_sharding: OpenVINO compiles the model whole. Remove the key.")
        if options.device and not options.device.is_host:
            raise InputError(
                "device: a file for OpenVINO runs on no phone. Use `host`, or a lab's with `serial: host`."
            )

    def encodings(self, recipe: Recipe, spec: ModelSpec, options: OpenvinoOptions) -> Encodings:
        if recipe.activations != "float" or recipe.kv_bits:
            raise InputError("OpenVINO has only `activations: float`, and no kv_bits. Set that.")
        rules = assign_rules(recipe, spec, _GROUP_MULTIPLE)
        schemes = {part.name: self.scheme(part, rule, recipe) for part, rule in rules.items()}
        encodings = cpu_encodings(spec, rules, schemes, True)
        size = sum(encodings.stored_bytes(part) for parts in encodings.blocks(spec).values() for part in parts)
        if size > _LARGEST_FILE:
            raise InputError(
                f"the weights take {size / 1e9:.1f} GB, and a .pte for OpenVINO holds {_LARGEST_FILE / 1e9} GB. "
                "Use fewer bits, or xnnpack."
            )
        return encodings

    def encoder_encodings(self, *_: object) -> NoReturn:
        raise AssertionError("check_options refuses a model with an encoder")

    encoder_jobs = encoder_encodings

    def scheme(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        if rule.bits == "float":
            return None
        if rule.bits == 4 and part.shape[1] % 2:
            raise InputError(f"{part.name} has an odd width, and 4-bit values are stored in pairs. Use 8 bits for it.")
        if rule.group_size and rule.group_size % _GROUP_MULTIPLE:
            raise InputError(
                f"OpenVINO needs a group_size that is a multiple of 16; {part.name} has {rule.group_size}."
            )
        return WeightEncoding(
            bits=rule.bits, group_size=rule.group_size, scale_dtype="float16" if rule.group_size else "float32"
        )

    def can_run(self, scheme: WeightEncoding, options: OpenvinoOptions) -> bool:
        return True

    def weight_copies(self, options: OpenvinoOptions) -> int:
        return 1

    def overhead_bytes(self, spec: ModelSpec, options: OpenvinoOptions) -> int:
        return 40_000 + 90_000 * spec.num_hidden_layers

    def lowering_bytes(self, spec: ModelSpec, options: OpenvinoOptions, layers: range, shard_bytes: int) -> int:
        return 400_000_000 + 8 * shard_bytes

    def running_bytes(self, options: OpenvinoOptions, file_bytes: int, cache_bytes: int) -> int:
        return 6 * file_bytes + 2 * cache_bytes

    def shard_budget(self, options: OpenvinoOptions) -> int:
        return 2**62

    def check_shard(self, size: int, options: OpenvinoOptions) -> str | None:
        return None

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        return [GRAPH_WEIGHTS] if spec.traced else list(blocks(spec))

    def lower_job(self, options: OpenvinoOptions, spec: ModelSpec) -> Job:
        settings = {"max_seq_len": options.context, "for_genai": options.attention == "paged"}
        return Job(f"{_PACKAGE}.lowering:lower_model", settings)

    def assemble_job(self, options: OpenvinoOptions) -> Job:
        settings = {"max_seq_len": options.context, "prefill_ar_len": options.chunk}
        return Job(f"{_PACKAGE}.assembly:assemble", settings, takes_checkpoint=options.attention == "paged")

    def host_twin(self, options: OpenvinoOptions) -> None:
        return None

    def measure_job(self, options: OpenvinoOptions) -> Job:
        return Job(f"{_PACKAGE}.validation:measure", {"max_seq_len": options.context, "prefill_ar_len": options.chunk})

    def runner(self, options: OpenvinoOptions, checkpoint: "Checkpoint") -> Runner:
        return text_runner(options, checkpoint.frontend)
