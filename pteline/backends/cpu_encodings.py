"""How a decoder's weights are arranged where activations stay in float between operators."""

from collections.abc import Mapping

from pteline.model.spec import EMBEDDING, EMBEDDING_MIX, HEAD, HEAD_MIX, ModelSpec, Part
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Rule

_MIX = WeightEncoding(bits=8)


def cpu_encodings(
    spec: ModelSpec, rules: Mapping[Part, Rule], chosen: Mapping[str, WeightEncoding | None], weights_only: bool = False
) -> Encodings:
    schemes = {name: scheme for name, scheme in chosen.items() if scheme}
    if spec.traced:
        return Encodings(weights_only=weights_only).with_weights(schemes)
    tables = {(rule.bits, rule.group_size) for part, rule in rules.items() if part.name in (EMBEDDING, HEAD)}
    # Rotation makes two float tables differ.
    is_shared = spec.tie_word_embeddings and len(tables) == 1 and (HEAD in schemes or not schemes)
    if HEAD in schemes:
        schemes |= dict.fromkeys([HEAD_MIX, EMBEDDING_MIX] if is_shared else [HEAD_MIX], _MIX)
    return Encodings(rotated=bool(schemes), shared_table=is_shared, weights_only=weights_only).with_weights(schemes)
