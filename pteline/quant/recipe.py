"""Recipe files: rules that give each weight a precision, and default gates."""

from collections import defaultdict
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from pteline.documents import describe_problems, read_mapping, refuse
from pteline.errors import InputError
from pteline.ir.graph import Graph, Part
from pteline.model.spec import EMBEDDING, HEAD
from pteline.quant.encodings import Encodings, abbreviated
from pteline.records import AnyCase, Settings

_Unquoted = BeforeValidator(lambda value: int(value) if isinstance(value, str) and value.strip().isdecimal() else value)
FormatVersion = Annotated[Literal[1], _Unquoted]


class Gates(Settings):
    max_kl: PositiveFloat
    max_ppl_ratio: PositiveFloat


class Rule(Settings):
    match: str
    bits: Annotated[Literal[4, 8, "float"], _Unquoted, AnyCase]
    group_size: PositiveInt | None = None


class Recipe(Settings):
    format_version: FormatVersion = 1
    activations: Annotated[Literal["float", "dynamic8", "float16", "static8", "static16"], AnyCase]
    kv_bits: Annotated[Literal[8, 16], _Unquoted] | None = None
    weights: list[Rule] = Field(min_length=1)
    gates: Gates


def recipe_path(quantization: str) -> Path:
    """`quantization` is a built-in recipe's name or an absolute path."""
    if Path(quantization).is_absolute():
        return Path(quantization)
    return Path(str(resources.files("pteline.configs"))) / "recipes" / f"{quantization}.yaml"


def read_recipe(path: Path) -> Recipe:
    try:
        return Recipe.model_validate(read_mapping(path))
    except ValidationError as error:
        raise refuse(path, describe_problems(error, Recipe)) from None


def recipe_text(recipe: Recipe, graph: Graph, encodings: Encodings) -> str:
    """`recipe` as a file, with a rule for each weight that says how `encodings` stores it."""
    names = defaultdict(list)
    for part in _ruled_parts(graph):
        scheme = encodings.weights.get(part.name)
        groups = f", group_size: {scheme.group_size}" if scheme and scheme.group_size else ""
        names[f"bits: {scheme.bits if scheme else 'float'}{groups}"].append(part.name)
    lines = [
        "# Chosen by pteline for max_size_mb. To change it, give an edited copy as `quantization`, with no limit.",
        f"format_version: {recipe.format_version}",
        f"activations: {recipe.activations}",
        *([f"kv_bits: {recipe.kv_bits}"] if recipe.kv_bits else []),
        "weights:",
        *(
            f'  - {{match: "{name}", {precision}}}'
            for precision, matched in names.items()
            for name in abbreviated(matched, len(graph.layers))
        ),
        f"gates: {{max_kl: {recipe.gates.max_kl}, max_ppl_ratio: {recipe.gates.max_ppl_ratio}}}",
    ]
    return "\n".join(lines) + "\n"


def _ruled_parts(graph: Graph) -> list[Part]:
    return [p for p in graph.parts.values() if p.kind in ("embedding", "linear") and p.name not in graph.unruled]


def assign_rules(recipe: Recipe, graph: Graph, group_multiple: int = 32) -> dict[Part, Rule]:
    """Return the last matching rule for each table and linear. Every weight needs a rule, and every rule a weight.

    A graph without tables can share a recipe that has rules for them.
    """
    parts, absent = _ruled_parts(graph), {EMBEDDING, HEAD} - graph.parts.keys()
    rules = [rule for rule in recipe.weights if rule.match.removeprefix("*") not in absent]
    recipe = recipe.model_copy(update={"weights": rules})
    winners: dict[Part, int] = {}
    for number, rule in enumerate(recipe.weights):
        matched = [part for part in parts if fnmatchcase(part.name, rule.match)]
        if not matched:
            examples = ", ".join(dict.fromkeys(part.name for part in (*parts[:2], *parts[-2:])))
            raise InputError(f"the rule '{rule.match}' matches no layer. Names look like: {examples}.")
        if rule.bits == "float" and rule.group_size:
            raise InputError(f"the rule '{rule.match}' keeps weights in float, so remove its group_size.")
        winners |= dict.fromkeys(matched, number)
    for number, rule in enumerate(recipe.weights):
        if number not in winners.values():
            raise InputError(f"later rules override all that '{rule.match}' matches. Move it below them, or remove it.")
    for part in parts:
        if part not in winners:
            raise InputError(f"no rule matches {part.name}. Add one; `bits: float` leaves a layer unquantized.")
        _check_groups(part, recipe.weights[winners[part]], group_multiple)
    return {part: recipe.weights[winners[part]] for part in parts}


def _check_groups(part: Part, rule: Rule, multiple: int) -> None:
    width = part.shape[1]
    if rule.group_size and width % rule.group_size:
        given, fitting = rule.group_size, [size for size in range(multiple, width + 1, multiple) if width % size == 0]
        nearest = min(fitting, key=lambda size: (size > given, abs(size - given)), default=None)
        offer = f"Use group_size: {nearest}" if nearest else "No group size of this backend does, so use 8 bits"
        raise InputError(f"{part.name} is {width} wide, which {given} does not divide. {offer} for it.")
