"""An XNNPACK target's keys in the config."""

from math import ceil
from typing import Annotated, Self

from pydantic import PositiveInt

from pteline.backends.options import TargetOptions
from pteline.errors import InputError
from pteline.ir.graph import AttentionShape
from pteline.model.spec import ModelSpec
from pteline.records import AnyCase
from pteline.runtime.contracts import PoolShape, Positions

_PAGED_KEYS = ("block_size", "max_sequences", "kv_pool_tokens")
_BLOCK_SIZE, _SEQUENCES, _CONTEXTS_IN_POOL = 16, 8, 2


class XnnpackOptions(TargetOptions):
    quantization: str = "8da4w"
    positions: Annotated[Positions | None, AnyCase] = None
    block_size: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    kv_pool_tokens: PositiveInt | None = None

    @property
    def pool(self) -> PoolShape | None:
        if self.attention != "paged":
            return None
        size = self.block_size or _BLOCK_SIZE
        blocks = ceil((self.kv_pool_tokens or _CONTEXTS_IN_POOL * self.context) / size)
        return PoolShape(blocks=blocks, block_size=size, sequences=self.max_sequences or _SEQUENCES)

    def cache_tokens(self, layer: AttentionShape, spec: ModelSpec) -> int:
        if self.pool:
            return self.pool.blocks * self.pool.block_size
        return layer.slots(self.context, self.context if spec.medium else self.chunk)

    def for_model(self, spec: ModelSpec) -> Self:
        if self.pool:
            if self.positions:
                raise InputError("positions: a paged file works them out from its tables. Remove the key.")
            if self.pool.blocks * self.pool.block_size < self.context:
                raise InputError(f"kv_pool_tokens: the pool must hold one whole context. Use {self.context} or more.")
            return self
        if key := next((key for key in _PAGED_KEYS if getattr(self, key)), None):
            raise InputError(f"{key}: this is for a paged cache. Add `attention: paged`, or remove the key.")
        takes_all = spec.media_family not in (None, "llava")
        filled: dict[str, str] = {"positions": self.positions or ("cache_position" if takes_all else "start_pos")}
        if spec.medium and not self.encoder_quantization:
            filled["encoder_quantization"] = "none" if self.quantization == "none" else "8da8w"
        return self.model_copy(update=filled)
