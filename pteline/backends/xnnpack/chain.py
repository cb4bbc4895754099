"""Our own decoder's lowered pieces in a row. Whoever runs them owns attention and the cache between them."""

from collections.abc import Callable, Container
from pathlib import Path

from torch import Tensor, nn

from pteline.backends.xnnpack.calls import PieceCall
from pteline.backends.xnnpack.delegates import named_bytes
from pteline.backends.xnnpack.lowering import PIECES_FILE, LoweredPiece, LoweredShard
from pteline.backends.xnnpack.parts import XnnpackParts
from pteline.backends.xnnpack.pieces import Piece, pieces_of
from pteline.model.rope import Angles
from pteline.model.spec import EMBEDDING_MIX, ModelSpec


class Chain(nn.Module):
    def __init__(self, spec: ModelSpec, calls: list[PieceCall]) -> None:
        super().__init__()
        self.angles, self.calls = Angles(spec), nn.ModuleList(calls)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Callable[[int, Tensor, Tensor, Tensor], Tensor],
        keep: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """From embeddings [1, tokens, hidden] to logits. `keep` picks the rows [n, hidden] that get them."""
        first, *middle, last, head = self.calls
        angles = self.angles(positions)
        q, k, v = first(x, *angles[0])
        for index, call in enumerate(middle):
            x, q, k, v = call(x, attend(index, q, k, v), *angles[index + 1])
        return head(keep(last(x, attend(len(middle), q, k, v))))


def chain_of(spec: ModelSpec, quantized: Path, lowered: list[Path]) -> tuple[nn.Module, Chain, dict[str, bytes]]:
    """Also gives the lookup that comes before it, and the head's named data that the lookup holds too."""
    pieces = {
        name: (piece, shard)
        for shard in lowered
        for name, piece in LoweredShard.read(shard / PIECES_FILE).pieces.items()
    }
    parts = XnnpackParts(spec, quantized)
    ordered, table = pieces_of(parts, range(spec.num_hidden_layers)), parts.embedding()
    aliases = _held_by(table, pieces[ordered[-1].name][0]) if parts.encodings.shared_table else {}
    calls = [_call_of(piece, spec, *pieces[piece.name], aliases) for piece in ordered]
    lookup = nn.Sequential(table, *([calls.pop(0)] if parts.has(EMBEDDING_MIX) else []))
    return lookup, Chain(spec, calls), aliases


def _call_of(piece: Piece, spec: ModelSpec, lowered: LoweredPiece, shard: Path, aliased: Container[str]) -> PieceCall:
    def shapes(x: Tensor) -> list[tuple[int, ...]]:
        return [
            (x.shape[0], *s[1:]) if piece.kind == "head" else (1, x.shape[1], *s[2:]) for s in piece.output_shapes(spec)
        ]

    return PieceCall(lowered, shard, shapes, aliased)


def _held_by(embedding: nn.Module, head: LoweredPiece) -> dict[str, bytes]:
    constants = dict(map(named_bytes, embedding.state_dict().values()))
    return {key: constants[key[-64:]] for key in head.data_keys if key[-64:] in constants}
