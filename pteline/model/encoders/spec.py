"""The architecture of what turns a picture or a sound into the decoder's embeddings. Needs no torch."""

from typing import Literal

from pteline.checkpoint.medium import Medium
from pteline.records import Record

Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


class EncoderSpec(Record):
    """A transformer with layer norms, and a projector. It takes one tile of a picture, or one chunk of a sound."""

    family: Literal["idefics3", "llava", "voxtral"]
    tower: Literal["clip", "siglip", "whisper"]
    input_shape: tuple[int, ...]  # [3, side, side], or [bins, frames]
    patch_size: int  # a patch's side, or the frames for one position
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int  # those that run
    stored_layers: int
    num_attention_heads: int
    layer_norm_eps: float
    activation: Activation
    output_size: int
    final_norm: bool = True
    drops_first: bool = False
    merge: int = 1  # the projector takes a square of this side, or a run of this length, as one token
    projector_activation: Activation | None = None  # without one, the projector is a single linear
    projector_bias: bool = False

    @property
    def medium(self) -> Medium:
        return "audio" if self.tower == "whisper" else "image"

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def side(self) -> int:
        """In patches, or in positions."""
        return self.input_shape[-1] // self.patch_size

    @property
    def positions(self) -> int:
        return self.side if self.medium == "audio" else self.side**2 + (self.tower == "clip")

    @property
    def merged(self) -> int:
        return self.merge if self.medium == "audio" else self.merge**2

    @property
    def tokens(self) -> int:
        """What a tile or a chunk takes of the decoder's context."""
        return (self.positions - self.drops_first) // self.merged
