"""A Qualcomm target's keys in the config."""

from typing import Annotated, Literal, Self

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from pteline.backends.options import TargetOptions
from pteline.backends.qnn.socs import Soc, first_architecture_with, known_socs
from pteline.ir.lookahead import LOOKAHEAD_KEYS, Lookahead
from pteline.model.spec import ModelSpec
from pteline.records import AnyCase, UnlessNone
from pteline.runtime.contracts import DECODE_METHOD, PREFILL_METHOD

DELEGATE_ID = "QnnBackend"
OPTIONS_KEY = "qnn_compile_spec"
# The families to which the runner passes a second mask, and its names for them.
WINDOW_MASK_RUNNERS = {"gemma2": "gemma2", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}
_Tunable = Annotated[int | Literal["auto"] | None, AnyCase, UnlessNone]


class QnnOptions(TargetOptions):
    quantization: str = "16a8w"
    soc: str
    model_mode: Annotated[Literal["hybrid", "kv", "lookahead"], AnyCase] = "hybrid"
    ngram: _Tunable = None
    window: _Tunable = None
    gcap: _Tunable = None
    kv_updater: Annotated[Literal["smart_mask", "shift_pointer"], AnyCase] = "smart_mask"
    weight_sharing: bool | None = None  # None is wherever the chip allows it
    shard_budget_mb: PositiveInt | None = None

    @field_validator("soc")
    @classmethod
    def _known(cls, given: str) -> str:
        if (soc := given.strip().upper()) not in known_socs():
            raise ValueError(f"ExecuTorch does not compile for '{given}'. Choose from: {', '.join(known_socs())}.")
        return soc

    @field_validator(*LOOKAHEAD_KEYS, mode="before")
    @classmethod
    def _auto_or_number(cls, given: object, field: ValidationInfo) -> object:
        text, least = str(given).strip().lower(), 2 if field.field_name == "ngram" else 1
        if text != "auto" and not (text.isdecimal() and int(text) >= least):
            raise ValueError(f"should be a whole number from {least} up, or 'auto', got {given!r}.")
        if field.data.get("model_mode") != "lookahead":
            raise ValueError("only lookahead decoding has this. Set model_mode: lookahead, or remove the key.")
        return text

    @model_validator(mode="after")
    def _can_share(self) -> Self:
        if self.weight_sharing and "weight_sharing" not in self.chip.features:
            raise ValueError(
                f"{self.chip} cannot share weights between graphs, which needs v"
                f"{first_architecture_with('weight_sharing')}. Set weight_sharing: false; with model_mode: kv the "
                "weights are then still stored once."
            )
        return self

    def for_model(self, spec: ModelSpec) -> Self:
        if self.lookahead:
            return self.model_copy(update=dict(self.lookahead))
        if not spec.medium or self.encoder_quantization:
            return self
        integer = "16a8w" if "kv16" in self.chip.features else "16a8w_kv8"
        return self.model_copy(update={"encoder_quantization": "fp16" if self.quantization == "fp16" else integer})

    @property
    def chip(self) -> Soc:
        return known_socs()[self.soc]

    @property
    def chunk(self) -> int:
        return 1 if self.model_mode == "kv" else super().chunk

    @property
    def lookahead(self) -> Lookahead | None:
        """Until a device has chosen, `auto` is the first number to try, or else the default."""
        numbers = {key: value for key in self.tuned_keys for value in getattr(self.tune, key)[:1] if value > 1}
        numbers |= {key: value for key in LOOKAHEAD_KEYS if isinstance(value := getattr(self, key), int)}
        return Lookahead(**numbers) if self.model_mode == "lookahead" else None

    @property
    def has_prefill(self) -> bool:
        return self.model_mode != "kv"

    @property
    def longest_prompt(self) -> int:
        return min(self.context - self.chunk or self.context, super().longest_prompt)

    @property
    def ar_lengths(self) -> dict[str, int]:
        decode = self.lookahead.length if self.lookahead else 1
        return {DECODE_METHOD: decode} | ({PREFILL_METHOD: self.chunk} if self.has_prefill else {})

    @property
    def shares_weights(self) -> bool:
        return self.has_prefill and "weight_sharing" in self.chip.features and self.weight_sharing is not False
