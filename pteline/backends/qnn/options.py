"""A Qualcomm target's keys in the config."""

from typing import Annotated, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from pteline.backends.options import TargetOptions
from pteline.backends.qnn.socs import Soc, first_architecture_with, known_socs
from pteline.model.spec import ModelSpec
from pteline.records import AnyCase
from pteline.runtime.contracts import DECODE_METHOD, PREFILL_METHOD

DELEGATE_ID = "QnnBackend"
OPTIONS_KEY = "qnn_compile_spec"
# The families to which the runner passes a second mask, and its names for them.
WINDOW_MASK_RUNNERS = {"gemma2": "gemma2", "gemma3_text": "gemma3"}


class QnnOptions(TargetOptions):
    quantization: str = "16a8w"
    soc: str
    model_mode: Annotated[Literal["hybrid", "kv"], AnyCase] = "hybrid"
    kv_updater: Annotated[Literal["smart_mask", "shift_pointer"], AnyCase] = "smart_mask"
    weight_sharing: bool | None = None  # None is wherever the chip allows it
    shard_budget_mb: PositiveInt | None = None

    @field_validator("soc")
    @classmethod
    def _known(cls, given: str) -> str:
        if (soc := given.strip().upper()) not in known_socs():
            raise ValueError(f"ExecuTorch does not compile for '{given}'. Choose from: {', '.join(known_socs())}.")
        return soc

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
    def has_prefill(self) -> bool:
        return self.model_mode == "hybrid"

    @property
    def longest_prompt(self) -> int:
        return self.context - self.chunk or self.context - 1

    @property
    def ar_lengths(self) -> dict[str, int]:
        return {DECODE_METHOD: 1} | ({PREFILL_METHOD: self.chunk} if self.model_mode == "hybrid" else {})

    @property
    def shares_weights(self) -> bool:
        allowed = self.model_mode == "hybrid" and "weight_sharing" in self.chip.features
        return allowed and self.weight_sharing is not False
