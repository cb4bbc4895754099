"""The keys that every target has."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from pteline.device.options import Benchmark, DeviceChoice, DeviceGates, Sweep
from pteline.ir.graph import AttentionShape
from pteline.ir.lookahead import LOOKAHEAD_KEYS, Lookahead
from pteline.model.graphs import CacheKind
from pteline.model.spec import ModelSpec
from pteline.quant.effort import Effort
from pteline.records import AnyCase, Share

DEFAULT_CONTEXT = 1024
DEFAULT_CHUNK = 128


class TargetOptions(DeviceGates):
    """A backend's subclass adds its own keys."""

    backend: str
    quantization: str
    encoder_quantization: str | None = None
    attention: Annotated[CacheKind | None, AnyCase] = None  # None is fixed, for a model that can have that
    effort: Annotated[Effort, AnyCase] = "default"
    max_size_mb: PositiveFloat | None = None
    max_seq_len: int | None = Field(default=None, ge=8)
    prefill_ar_len: PositiveInt | Literal["auto"] | None = None
    num_sharding: PositiveInt | None = None  # None is `auto`
    max_kl: PositiveFloat | None = None
    max_ppl_ratio: PositiveFloat | None = None
    min_pass_rate: Share | None = None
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

    def cache_tokens(self, layer: AttentionShape, spec: ModelSpec) -> int:
        return self.context

    @property
    def chunk(self) -> int:
        return self.prefill_ar_len if isinstance(self.prefill_ar_len, int) else min(DEFAULT_CHUNK, self.context // 2)

    @property
    def tuned_keys(self) -> list[str]:
        return [key for key in ("prefill_ar_len", *LOOKAHEAD_KEYS) if getattr(self, key, None) == "auto"]

    @property
    def lookahead(self) -> Lookahead | None:
        return None

    @property
    def usable_context(self) -> int:
        """Return how many tokens a conversation can have."""
        return self.context + 1 - (self.lookahead.length if self.lookahead else 1)

    @property
    def has_prefill(self) -> bool:
        return True

    @property
    def longest_prompt(self) -> int:
        """In the stock runner."""
        return self.usable_context - 1
