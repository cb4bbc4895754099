"""What the pipeline asks of a backend. Answering needs neither torch nor ExecuTorch; the jobs that it names do.

The defaults export the float graph for TextLLMRunner, and give it to the backend's partitioners.
"""

from typing import Any, Generic, TypeVar

from pteline.backends.options import TargetOptions
from pteline.backends.text_runner import text_runner
from pteline.deferred import Job, deferred_imports
from pteline.errors import InputError
from pteline.ir.graph import Graph, Part
from pteline.model.graphs import graph_of, media_graph_of
from pteline.model.reader import Checkpoint
from pteline.model.spec import EMBEDDING, HEAD, ModelSpec
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.forms import EMBEDDING_MIX, HEAD_MIX, can_rotate
from pteline.quant.recipe import Recipe, Rule, assign_rules
from pteline.store.bundle import TEXT_RUNNER, Runner

with deferred_imports():
    from pteline.backends.exporting import export_and_partition, lower_nothing
    from pteline.evaluation.host_bench import HostBench
    from pteline.quant.quantizer import quantize, quantize_encoder

Options = TypeVar("Options", bound=TargetOptions)

CAPPED_ATTENTION = "attention with a soft cap"  # counts as an operator of its own
_IN_WORDS = {
    "media": "an encoder",
    CAPPED_ATTENTION: "a soft cap on its scores",
    "delay": "a convolution over its tokens",
}
_MIX = WeightEncoding(bits=8)


class Backend(Generic[Options]):
    name: str
    title: str
    delegate_id: str
    options: type[Options]
    recipes: tuple[str, ...] = ("none",)
    runner_name = TEXT_RUNNER
    caches: tuple[str, ...] = ("fixed",)
    activations: tuple[str, ...] = ("float",)
    group_multiple = 32
    tools: tuple[str, ...] = ()  # the keys of `tool_versions`
    notes: tuple[str, ...] = ()  # the files of its bundles that only people read
    keeps_shards = False  # whether their number changes the file
    widens_weights = False  # whether its compiler stores scales in float32, and a rounded shared table twice
    quantizing, quantizing_media = Job(quantize), Job(quantize_encoder)
    # Where the host can only emulate the file, `eval` scores this. It takes a `QuantizedModel` and gives `Logits`.
    simulation: Job | None = None
    # Takes `model`, and returns the `EncodingAudit` of a file whose tensors must agree on their encodings.
    audit: Job | None = None

    def tool_versions(self) -> dict[str, str]:
        """Return those of what it needs beyond ExecuTorch. Raise UnavailableError if this machine lacks it."""
        return {}

    def load_tools(self) -> None:
        """Called in a child process before it runs this backend's file."""

    def maps(self, operator: str) -> bool:
        return operator not in ("media", CAPPED_ATTENTION)

    def check_options(self, spec: ModelSpec, options: Options) -> None:
        """Raise InputError, led by the key at fault, if they do not suit this model."""
        for node in (node for graph in filter(None, (graph_of(spec), media_graph_of(spec))) for node in graph.nodes):
            operator = CAPPED_ATTENTION if node.op == "attention" and node.attention.cap else node.op
            if not self.maps(operator):
                what = _IN_WORDS.get(operator, operator)
                raise InputError(f"backend: pteline has no {self.title} graph for a model with {what}. Use xnnpack.")
        if (kind := options.attention or "fixed") not in self.caches:
            raise InputError(
                f"attention: pteline has no {kind} cache for {self.title}. Remove the key, or use xnnpack."
            )

    def encodings(self, recipe: Recipe, graph: Graph, options: Options) -> Encodings:
        """Return the schemes that this backend's kernels use for a recipe. Raise InputError if there are none."""
        if recipe.activations not in self.activations or recipe.kv_bits:
            known = " or ".join(f"`activations: {kind}`" for kind in self.activations)
            raise InputError(f"{self.title} has only {known}, and no kv_bits. Set that.")
        schemes, weights_only = self.schemes(recipe, graph), "dynamic8" not in self.activations
        if not can_rotate(graph):
            centred = bool(schemes) and not graph.is_rotated
            return Encodings(centred=centred, weights_only=weights_only).with_weights(schemes)
        rules = assign_rules(recipe, graph, self.group_multiple)
        tables = {(rule.bits, rule.group_size) for part, rule in rules.items() if part.name in (EMBEDDING, HEAD)}
        # Rotation makes two float tables differ.
        is_shared = graph.is_tied and len(tables) == 1 and (HEAD in schemes or not schemes)
        if HEAD in schemes:
            schemes |= dict.fromkeys([HEAD_MIX, EMBEDDING_MIX] if is_shared else [HEAD_MIX], _MIX)
        return Encodings(rotated=bool(schemes), shared_table=is_shared, weights_only=weights_only).with_weights(schemes)

    def schemes(self, recipe: Recipe, graph: Graph) -> dict[str, WeightEncoding]:
        rules = assign_rules(recipe, graph, self.group_multiple)
        return {part.name: scheme for part, rule in rules.items() if (scheme := self.scheme(part, rule, recipe))}

    def scheme(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        """Return that of one weight under one rule, on the most capable device."""
        if rule.bits == "float":
            return None
        if rule.bits == 4 and part.shape[1] % 2:
            raise InputError(f"{part.name} has an odd width, and 4-bit values are stored in pairs. Use 8 bits for it.")
        return self.integer_scheme(part, WeightEncoding(bits=rule.bits, group_size=rule.group_size), recipe)

    def integer_scheme(self, part: Part, wanted: WeightEncoding, recipe: Recipe) -> WeightEncoding:
        raise InputError(f"{self.title} keeps weights in float. Use `bits: float` for {part.name}.")

    def can_run(self, scheme: WeightEncoding, options: Options) -> bool:
        return True

    def weight_copies(self, options: Options) -> int:
        return 1

    def overhead_bytes(self, spec: ModelSpec, options: Options) -> int:
        """Return what the file holds beside its weights, or a little more."""
        return 40_000 + 45_000 * sum(len(spec.layer_types_of(layer)) for layer in range(spec.num_hidden_layers))

    def lowering_bytes(self, spec: ModelSpec, options: Options, layers: range, shard_bytes: int) -> int:
        """Return the memory that lowering a shard takes."""
        return 400_000_000 + 8 * shard_bytes

    def running_bytes(self, options: Options, file_bytes: int, cache_bytes: int) -> int:
        """Return the memory that the host's two runtimes take while the file is validated."""
        return 2 * (file_bytes + cache_bytes)

    def shard_budget(self, options: Options) -> int:
        """Return the most bytes of weights that `num_sharding: auto` puts in one shard."""
        return 2**62

    def check_shard(self, size: int, options: Options) -> str | None:
        """Return the device's limit that a shard of this size passes, in words."""
        return None

    def shard_blocks(self, graph: Graph, layers: range) -> list[str]:
        """Return the blocks whose weights lowering these layers reads."""
        return [block.name for block in graph.blocks_around(layers)]

    def lower_job(self, options: Options) -> Job:
        """It is called with `shard`, a folder of quantized blocks."""
        return Job(lower_nothing)

    def lower_media_job(self, options: Options) -> Job:
        """It is called with the whole encoder as `shard`."""
        return self.lower_job(options)

    def assemble_job(self, options: Options, checkpoint: Checkpoint) -> Job:
        """It is called with `tokens`, `quantized` and `lowered`, and with any `encoder` and `lowered_encoder`."""
        return Job(
            export_and_partition,
            {"backend": type(self), "max_seq_len": options.context, "prefill_ar_len": options.chunk},
        )

    def partitioners(self) -> list[Any]:
        """Return ExecuTorch's partitioners, for the default `assemble_job`."""
        return []

    def host_twin(self, options: Options) -> Options | None:
        """Return the nearest build that the host can run, if it cannot run this one."""
        return None

    def bench(self, options: Options) -> Job:
        """Return the `Bench` on which the ladder examines the file."""
        return Job(HostBench, {"prefill_ar_len": options.chunk})

    def runner(self, options: Options, checkpoint: Checkpoint) -> Runner:
        """Return the stock runner that loads the result."""
        return text_runner(options, checkpoint.frontend)
