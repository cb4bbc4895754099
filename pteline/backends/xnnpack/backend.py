"""What XNNPACK can run, and the jobs that build for it."""

from pteline.backends.base import Backend
from pteline.backends.xnnpack.options import XnnpackOptions
from pteline.deferred import Job, deferred_imports
from pteline.errors import InputError
from pteline.ir.graph import MEDIA, Graph, Part
from pteline.model.graphs import graph_of, media_graph_of
from pteline.model.reader import Checkpoint
from pteline.model.spec import ModelSpec
from pteline.quant.encodings import WeightEncoding
from pteline.quant.recipe import Recipe
from pteline.store.bundle import MULTIMODAL_RUNNER, OWN_RUNNER, Runner

with deferred_imports():
    from pteline.backends.xnnpack.assembly import assemble
    from pteline.backends.xnnpack.lowering import lower_shard

_ENCODER_BYTES, _ENCODER_LAYER_BYTES = 40_000, 16_000
_PAGED_BYTES, _PAGED_LAYER_BYTES = 25_000, 10_000
_OPERATOR_BYTES = {"delay": 2_000, "delta_rule": 14_000, "embedding": 12_000, "sigmoid": 1_000}
_FOURIER_BYTES, _BAND_BYTES = 650_000, 804  # for Whisper's frames of 400 samples


class Xnnpack(Backend[XnnpackOptions]):
    name = "xnnpack"
    title = "XNNPACK"
    delegate_id = "XnnpackBackend"
    options = XnnpackOptions
    recipes = ("none", "8da8w", "8da4w")
    caches = ("fixed", "paged")
    activations = ("float", "dynamic8")

    def maps(self, operator: str) -> bool:
        """Stock kernels run what the delegate does not take."""
        return True

    def integer_scheme(self, part: Part, wanted: WeightEncoding, recipe: Recipe) -> WeightEncoding:
        size = wanted.group_size
        if part.kind != "linear":
            return wanted.model_copy(update={"scale_dtype": "float16"}) if size else wanted
        if recipe.activations != "dynamic8":
            raise InputError(f"XNNPACK runs integer weights ({part.name}) only with `activations: dynamic8`. Set that.")
        if wanted.bits == 8:
            if size:
                raise InputError(f"XNNPACK has groups only at 4 bits. Remove group_size from the rule for {part.name}.")
            return wanted
        if (size := size or part.shape[1]) % self.group_multiple:  # the compiler stores a 4-bit row as one group
            raise InputError(f"XNNPACK needs a group_size that is a multiple of 32; {part.name} has {size}.")
        return WeightEncoding(bits=4, group_size=size, scale_dtype="bfloat16")

    def overhead_bytes(self, spec: ModelSpec, options: XnnpackOptions) -> int:
        extras = spec.qk_norm + spec.post_norms + (spec.activation != "silu")
        each_layer = 14_500 + 4_000 * extras
        size = 16_000 + each_layer * spec.num_hidden_layers + 8 * spec.hidden_size
        size += sum(4 * width**2 for width in set(map(spec.head_dim_of, range(len(spec.attention)))) or [spec.head_dim])
        size += sum(_OPERATOR_BYTES.get(node.op, 0) for layer in graph_of(spec).layers for node in layer.nodes)
        size += (_PAGED_BYTES + _PAGED_LAYER_BYTES * spec.num_hidden_layers) * (options.attention == "paged")
        if media := media_graph_of(spec):
            size += _ENCODER_BYTES + _ENCODER_LAYER_BYTES * len(media.layers)
            size += _FOURIER_BYTES + _BAND_BYTES * media.by_name[MEDIA].shape[1] if spec.medium == "audio" else 0
        return size

    def lowering_bytes(self, spec: ModelSpec, options: XnnpackOptions, layers: range, shard_bytes: int) -> int:
        return 200_000_000 + 12 * spec.vocab_size * spec.hidden_size  # the head is the largest piece

    def shard_budget(self, options: XnnpackOptions) -> int:
        # Shards leave no trace in the file. Each repeats some compiling, so they are only as small as resuming needs.
        return 256_000_000

    def shard_blocks(self, graph: Graph, layers: range) -> list[str]:
        """A piece reaches into the next block."""
        return list(dict.fromkeys([*super().shard_blocks(graph, layers), graph.blocks[layers.stop + 1].name]))

    def lower_job(self, options: XnnpackOptions) -> Job:
        return Job(lower_shard)

    def assemble_job(self, options: XnnpackOptions, checkpoint: Checkpoint) -> Job:
        cache = {"pool": options.pool} if options.pool else {"positions": options.positions}
        media = {"preprocessing": checkpoint.media.preprocessing} if checkpoint.media else {}
        return Job(assemble, {"max_seq_len": options.context, "prefill_ar_len": options.chunk, **cache, **media})

    def runner(self, options: XnnpackOptions, checkpoint: Checkpoint) -> Runner:
        if options.attention == "paged":
            return Runner(name=OWN_RUNNER, release="1.5", command=f"{OWN_RUNNER} . --prompt 'Once upon a time'")
        if medium := checkpoint.spec.medium:
            inputs = f"[make_token_input(before), make_{medium}_input({medium}), make_token_input(after)]"
            config = "GenerationConfig(temperature=0.0)"
            command = f"{MULTIMODAL_RUNNER}('model.pte', 'tokenizer.json').generate({inputs}, {config})"
            return Runner(name=MULTIMODAL_RUNNER, release="1.5", command=command)
        return super().runner(options, checkpoint)
