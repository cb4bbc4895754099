"""A file's encoder, and the rows that it gave for the prompt at hand."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pteline.errors import InputError
from pteline.media.attachments import normalized
from pteline.model.encoders.preprocessing import Preprocessing

# By ExecuTorch's ScalarType.
DTYPES = {0: "uint8", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 15: "bfloat16", 27: "uint16"}


class Encoder:
    def __init__(self, program: Any, method: str) -> None:
        self._program, self._method = program, method
        taken = program.metadata(method).input_tensor_meta(0)
        self._dtype, self._shape = getattr(torch, DTYPES[taken.dtype()]), tuple(taken.sizes())
        self.rows: Tensor | None = None  # what negative tokens stand for

    def encode(self, inputs: Sequence[Tensor] | Tensor, preprocessing: Preprocessing) -> Tensor:
        """Tiles as bytes, or chunks as features. A file that takes floats expects them normalised."""
        self.rows = torch.cat([self._encode(one, preprocessing) for one in inputs])
        return self.rows

    def _encode(self, one: Tensor, preprocessing: Preprocessing) -> Tensor:
        if one.shape != self._shape[-one.dim() :]:
            raise InputError(
                f"{self._method} takes {list(self._shape)}, but the model's processor makes {list(one.shape)}. "
                "Give the model that this file was exported from."
            )
        one = one if self._dtype == torch.uint8 else normalized(one, preprocessing).to(self._dtype)
        batch = one[None] if len(self._shape) > one.dim() else one
        rows = self._program.load_method(self._method).execute([batch.contiguous()])[0].flatten(0, -2)
        if len(rows) != preprocessing.tokens:
            raise InputError(
                f"{self._method} gives {len(rows)} embeddings where the model's config implies {preprocessing.tokens}. "
                "Give the model that this file was exported from."
            )
        return rows
