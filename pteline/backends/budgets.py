"""The precisions that a backend offers for each weight, and whether a size limit can be met with them."""

import contextlib
from math import ceil
from typing import Any

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.errors import InputError
from pteline.ir.graph import Graph, Part
from pteline.model.spec import EMBEDDING, ModelSpec
from pteline.quant.allocation import Budget, Choices, spread_evenly
from pteline.quant.encodings import Encodings, WeightEncoding
from pteline.quant.recipe import Recipe, Rule

_GROUP_SIZES = (32, 64, None)  # None is a whole row


def choices_of(backend: Backend[Any], recipe: Recipe, graph: Graph, encodings: Encodings) -> Choices:
    """Weights that the recipe leaves in float have no choices, and a shared table has the head's."""
    rounded = [part for part in graph.parts.values() if part.name in encodings.weights]
    return {
        part.name: list(dict.fromkeys([encodings.weights[part.name], *_offered(backend, part, recipe)]))
        for part in rounded
        if not (encodings.shared_table and part.name == EMBEDDING)
    }


def budget_of(
    backend: Backend[Any],
    recipe: Recipe,
    spec: ModelSpec,
    choices: Choices,
    options: TargetOptions,
    encoder_bytes: int = 0,
) -> Budget:
    return Budget(
        recipe=recipe,
        choices={
            name: [scheme for scheme in schemes if backend.can_run(scheme, options)]
            for name, schemes in choices.items()
        },
        copies=backend.weight_copies(options),
        overhead_bytes=backend.overhead_bytes(spec, options) + encoder_bytes,
        max_bytes=max(1, round(options.max_size_mb * 1e6)) if options.max_size_mb else None,
        widens_weights=backend.widens_weights,
    )


def fitted(graph: Graph, encodings: Encodings, budget: Budget) -> Encodings:
    if not budget.choices:
        raise InputError("max_size_mb: this recipe has no integer weights to choose among. Remove one of the two.")
    encodings = spread_evenly(graph, encodings, budget)
    if (size := budget.file_bytes(graph, encodings)) > (budget.max_bytes or size):
        raise InputError(f"max_size_mb: the smallest file for this model is {ceil(size / 1e4) / 100} MB. Allow that.")
    return encodings


def _offered(backend: Backend[Any], part: Part, recipe: Recipe) -> list[WeightEncoding]:
    sizes = [size for size in _GROUP_SIZES if part.shape[1] % (size or 1) == 0]
    schemes = []
    for rule in [Rule(match=part.name, bits=8), *(Rule(match=part.name, bits=4, group_size=size) for size in sizes)]:
        with contextlib.suppress(InputError):
            schemes.append(backend.scheme(part, rule, recipe))
    return [scheme for scheme in schemes if scheme]
