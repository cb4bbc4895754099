"""What OpenVINO's CPU plugin can run, and the jobs that build for it."""

import os
from functools import cache
from importlib import metadata
from pathlib import Path

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.deferred import Job, deferred_imports
from pteline.errors import InputError, UnavailableError
from pteline.ir.graph import STATEFUL, Graph, Part
from pteline.model.reader import Checkpoint
from pteline.model.spec import ModelSpec
from pteline.process.child import Call, run_in_child
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Recipe
from pteline.store.bundle import EXACT_TOOLS

with deferred_imports():
    from pteline.backends.openvino.assembly import assemble
    from pteline.backends.openvino.bench import OpenvinoBench
    from pteline.backends.openvino.library import instruction_set
    from pteline.backends.openvino.lowering import lower_model

BLOB_FILE = "model.blob"

_LARGEST_FILE = 2_100_000_000  # the blob lies inside the flatbuffer, whose offsets have 31 bits


@cache
def _instruction_set() -> str:
    return run_in_child(Call("OpenVINO", instruction_set, {}, Path(os.devnull), 300)).result


class OpenvinoOptions(TargetOptions):
    quantization: str = "4w"


class Openvino(Backend[OpenvinoOptions]):
    name = "openvino"
    tools = EXACT_TOOLS
    title = "OpenVINO"
    delegate_id = "OpenvinoBackend"
    options = OpenvinoOptions
    recipes = ("none", "8w", "4w")
    caches = ("fixed", "paged")
    group_multiple = 16
    widens_weights = True

    def tool_versions(self) -> dict[str, str]:
        try:
            metadata.version("openvino-genai")
            return dict(zip(EXACT_TOOLS, (metadata.version("openvino"), _instruction_set()), strict=True))
        except metadata.PackageNotFoundError:
            raise UnavailableError("OpenVINO is not installed. Install pteline with its `openvino` extra.") from None

    def check_options(self, spec: ModelSpec, options: OpenvinoOptions) -> None:
        super().check_options(spec, options)
        if (options.num_sharding or 1) > 1 or options.tune.num_sharding:
            raise InputError("num_sharding: OpenVINO compiles the model whole. Remove the key.")
        if options.device and not options.device.is_host:
            raise InputError(
                "device: a file for OpenVINO runs on no phone. Use `host`, or a lab's with `serial: host`."
            )

    def encodings(self, recipe: Recipe, graph: Graph, options: OpenvinoOptions) -> Encodings:
        encodings = super().encodings(recipe, graph, options)
        size = sum(map(encodings.stored_bytes, encodings.applied_to(graph).parts.values()))
        if size > _LARGEST_FILE:
            raise InputError(
                f"the weights take {size / 1e9:.1f} GB, and a .pte for OpenVINO holds {_LARGEST_FILE / 1e9} GB. "
                "Use fewer bits, or xnnpack."
            )
        return encodings

    def maps(self, operator: str) -> bool:
        return super().maps(operator) and operator not in STATEFUL

    def integer_scheme(self, part: Part, wanted: WeightEncoding, recipe: Recipe) -> WeightEncoding:
        if (size := wanted.group_size) and size % self.group_multiple:
            raise InputError(f"OpenVINO needs a group_size that is a multiple of 16; {part.name} has {size}.")
        return wanted.model_copy(update={"scale_dtype": "float16"}) if size else wanted

    def running_bytes(self, options: OpenvinoOptions, file_bytes: int, cache_bytes: int) -> int:
        return 6 * file_bytes + 2 * cache_bytes

    def lower_job(self, options: OpenvinoOptions) -> Job:
        return Job(lower_model, {"max_seq_len": options.context, "for_genai": options.attention == "paged"})

    def assemble_job(self, options: OpenvinoOptions, checkpoint: Checkpoint) -> Job:
        for_genai = {"checkpoint": checkpoint} if options.attention == "paged" else {}
        return Job(assemble, {"max_seq_len": options.context, "prefill_ar_len": options.chunk, **for_genai})

    def bench(self, options: OpenvinoOptions) -> Job:
        return Job(OpenvinoBench, {"prefill_ar_len": options.chunk})
