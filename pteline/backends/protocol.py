"""What the pipeline asks of a backend. Answering needs neither torch nor ExecuTorch; the jobs that it names do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, Self, TypeVar

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from pteline.checkpoint.preprocessing import Preprocessing
from pteline.device.options import Benchmark, DeviceChoice, DeviceGates, Sweep
from pteline.model.encoder_spec import EncoderSpec
from pteline.model.spec import ModelSpec, Part
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.methods import Effort
from pteline.quant.recipe import Recipe, Rule
from pteline.records import AnyCase
from pteline.store.bundle import Runner

if TYPE_CHECKING:
    from pteline.checkpoint.reader import Checkpoint

DEFAULT_CONTEXT = 1024
DEFAULT_CHUNK = 128


class TargetOptions(DeviceGates):
    """The keys that every target has. A backend's subclass adds its own."""

    backend: str
    quantization: str
    encoder_quantization: str | None = None
    attention: Annotated[Literal["fixed", "paged"] | None, AnyCase] = None  # None is paged only for a traced model
    effort: Annotated[Effort, AnyCase] = "default"
    max_size_mb: PositiveFloat | None = None
    max_seq_len: int | None = Field(default=None, ge=8)
    prefill_ar_len: PositiveInt | Literal["auto"] | None = None
    num_sharding: PositiveInt | None = None  # None is `auto`
    max_kl: PositiveFloat | None = None
    max_ppl_ratio: PositiveFloat | None = None
    device: DeviceChoice | None = None
    benchmark: Benchmark = Benchmark()
    tune: Sweep = Sweep()

    @field_validator("prefill_ar_len", mode="before")
    @classmethod
    def _auto_or_length(cls, value: object) -> object:
        if value is None or (text := str(value).strip().lower()) == "auto":
            return value and "auto"
        if not text.removesuffix(".0").isdecimal() or not float(text):
            raise ValueError(f"should be a number of tokens above 0, or 'auto', got {value!r}.")
        return value

    @field_validator("num_sharding", mode="before")
    @classmethod
    def _auto_or_count(cls, value: object) -> object:
        if str(value).strip().lower() in ("auto", "none"):
            return None
        if not str(value).strip().isdecimal():
            raise ValueError(f"should be a number of shards or 'auto', got {value!r}.")
        return value

    @model_validator(mode="after")
    def _chunk_fits(self) -> Self:
        context = self.max_seq_len or DEFAULT_CONTEXT
        if isinstance(self.prefill_ar_len, int) and self.prefill_ar_len > context:
            raise ValueError(
                f"prefill_ar_len ({self.prefill_ar_len}) is above max_seq_len ({context}), which is the whole "
                "context. Lower the first or raise the second."
            )
        return self

    def for_model(self, spec: ModelSpec) -> Self:
        """With the defaults that depend on the model filled in."""
        return self

    @property
    def context(self) -> int:
        return self.max_seq_len or DEFAULT_CONTEXT

    @property
    def cache_tokens(self) -> int:
        return self.context

    @property
    def chunk(self) -> int:
        return self.prefill_ar_len if isinstance(self.prefill_ar_len, int) else min(DEFAULT_CHUNK, self.context // 2)

    @property
    def has_prefill(self) -> bool:
        return True

    @property
    def longest_prompt(self) -> int:
        """In the stock runner."""
        return self.context - 1


Options = TypeVar("Options", bound=TargetOptions)


@dataclass(frozen=True)
class Job:
    """A function to run in a child process, as `module:name`, with the settings that its result depends on."""

    function: str
    settings: Mapping[str, Any]
    takes_checkpoint: bool = False


@dataclass(frozen=True)
class EncoderJobs:
    # Called with `out`, `checkpoint`, `encodings`, `rotation_seed`, and `media` if the encodings need calibration.
    quantize: Job
    # Called with `out`, `spec`, `quantized` and the tool versions. The assemble job gets its `out` as `encoder`.
    lower: Job
    # Called as the measure job is, with `media`, `encoder` and `rotation_seed` for `context`.
    # Writes `MediaMeasurements`.
    measure: Job
    for_assembly: Mapping[str, Any]  # further settings of the assemble job


class Backend(Protocol[Options]):
    name: str
    delegate_id: str
    runner_name: str
    keeps_shards: bool  # whether their number changes the file
    widens_weights: bool  # whether its compiler stores scales in float32, and a rounded shared table twice
    options: type[Options]
    recipes: tuple[str, ...]
    # Called with `out`, `checkpoint`, `encodings`, `methods`, `statistics`, `choices`, `size_limit` and `unfinished`.
    quantize_function: str
    # Where the host can only emulate the file, `eval` scores this: from `spec`, `quantized` and `windows` to logits.
    simulate_function: str | None
    # Called with `model`. Returns the `EncodingAudit` of a file whose tensors must agree on their encodings.
    audit_function: str | None

    def tool_versions(self) -> dict[str, str]:
        """Of what the backend needs beyond ExecuTorch. Raises UnavailableError if this machine lacks it."""

    def load_tools(self) -> None:
        """Called in a child process before it runs this backend's file."""

    def check_options(self, spec: ModelSpec, options: Options) -> None:
        """Raises InputError, led by the key at fault, if they do not suit this model."""

    def encodings(self, recipe: Recipe, spec: ModelSpec, options: Options) -> Encodings:
        """The schemes that this backend's kernels use for a recipe. Raises InputError if there are none."""

    def encoder_encodings(self, recipe: Recipe, spec: EncoderSpec, options: Options) -> Encodings: ...

    def encoder_jobs(self, options: Options, preprocessing: Preprocessing) -> EncoderJobs: ...

    def scheme(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        """The same for one weight under one rule, on the most capable device."""

    def can_run(self, scheme: WeightEncoding, options: Options) -> bool: ...

    def weight_copies(self, options: Options) -> int: ...

    def overhead_bytes(self, spec: ModelSpec, options: Options) -> int:
        """What the file holds beside its weights, or a little more."""

    def lowering_bytes(self, spec: ModelSpec, options: Options, layers: range, shard_bytes: int) -> int:
        """The memory that lowering a shard takes."""

    def running_bytes(self, options: Options, file_bytes: int, cache_bytes: int) -> int:
        """The memory that the host's runtimes take while the file is validated."""

    def shard_budget(self, options: Options) -> int:
        """The most bytes of weights that `num_sharding: auto` puts in one shard."""

    def check_shard(self, size: int, options: Options) -> str | None:
        """The device's limit that a shard of this size passes, in words."""

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        """The blocks whose weights lowering these layers reads."""

    def lower_job(self, options: Options, spec: ModelSpec) -> Job:
        """Called with `out`, `spec`, `shard` (a folder of quantized blocks) and the tool versions."""

    def assemble_job(self, options: Options) -> Job:
        """Called with `out`, `spec`, `tokens`, `quantized` and `lowered`, each shard's `out`. Writes `model.pte`.

        For a model with an encoder, also with `encoder`.
        """

    def host_twin(self, options: Options) -> Options | None:
        """If the host cannot run this build, the nearest one that it can."""

    def measure_job(self, options: Options) -> Job:
        """Called with `out`, `checkpoint`, `reference`, `context`, `quantized`, `model` and any `twin`.

        It writes `Measurements`. `context` is the folder of a `WholeContext`.
        """

    def runner(self, options: Options, checkpoint: "Checkpoint") -> Runner:
        """The stock runner that loads the result."""
