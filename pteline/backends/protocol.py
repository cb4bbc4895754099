"""What the pipeline asks of a backend. Answering needs neither torch nor ExecuTorch; the jobs that it names do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from pteline.model.spec import ModelSpec, Part
from pteline.quant.encodings import WeightEncoding
from pteline.quant.recipe import Recipe, Rule
from pteline.records import Settings
from pteline.store.bundle import Runner

DEFAULT_CONTEXT = 1024
DEFAULT_CHUNK = 128


class TargetOptions(Settings):
    """The keys that every target has. A backend's subclass adds its own."""

    backend: str
    quantization: str
    max_seq_len: int | None = Field(default=None, ge=8)
    prefill_ar_len: PositiveInt | None = None
    num_sharding: PositiveInt | None = None  # None is `auto`
    max_kl: PositiveFloat | None = None
    max_ppl_ratio: PositiveFloat | None = None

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
        if self.prefill_ar_len and self.prefill_ar_len > context:
            raise ValueError(
                f"prefill_ar_len ({self.prefill_ar_len}) is above max_seq_len ({context}), which is the whole "
                "context. Lower the first or raise the second."
            )
        return self

    @property
    def context(self) -> int:
        return self.max_seq_len or DEFAULT_CONTEXT

    @property
    def chunk(self) -> int:
        return self.prefill_ar_len or min(DEFAULT_CHUNK, self.context // 2)


@dataclass(frozen=True)
class Job:
    """A function to run in a child process, as `module:name`, with the settings that its result depends on."""

    function: str
    settings: Mapping[str, Any]


class Backend(Protocol):
    name: str
    delegate_id: str
    options: type[TargetOptions]
    recipes: tuple[str, ...]

    def encoding(self, part: Part, rule: Rule, recipe: Recipe) -> WeightEncoding | None:
        """The grid that this backend's kernels use for a rule; None for float. Raises InputError if there is none."""

    def shard_budget(self, options: TargetOptions) -> int:
        """The most bytes of weights that `num_sharding: auto` puts in one shard."""

    def shard_blocks(self, spec: ModelSpec, layers: range) -> list[str]:
        """The blocks whose weights lowering these layers reads."""

    def lower_job(self, options: TargetOptions) -> Job:
        """Called with `out`, `spec` and `shard`, a folder of quantized blocks. Fills `out` as it likes."""

    def assemble_job(self, options: TargetOptions) -> Job:
        """Called with `out`, `spec`, `tokens`, `quantized` and `lowered`, each shard's `out`. Writes `model.pte`."""

    def runner(self, options: TargetOptions) -> Runner:
        """The stock runner that loads the result."""
