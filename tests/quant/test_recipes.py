import pytest

from pteline.errors import InputError
from tiny import edit_json, edit_tensors

FOUR_BITS = "{match: '*', bits: 4, group_size: 32}"


def encodings(project, rules, activations="dynamic8"):
    recipe = f"activations: {activations}\nweights: [{rules}]\ngates: {{max_kl: 1, max_ppl_ratio: 2}}\n"
    (project.folder / "my recipe.yaml").write_text(recipe)
    return project.request("targets.cpu.quantization=my recipe.yaml").targets[0].encodings


def test_the_last_matching_rule_wins_on_the_backends_grid(project):
    table = encodings(project, f"{FOUR_BITS}, {{match: 'layers.1.mlp.*', bits: 8}}, {{match: head, bits: float}}")
    assert str(table.weights["layers.1.mlp.up_proj"]) == "int8, per channel"
    assert table.weights["layers.0.mlp.up_proj"].scale_dtype == "bfloat16"
    assert table.weights["embedding"].scale_dtype == "float16"
    assert "head" not in table.weights
    assert set(table.activations) == {f"{name}.input" for name in table.weights if name != "embedding"}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (f"{FOUR_BITS}, {{match: lm_head, bits: 8}}", "'lm_head' matches no layer"),
        (f"{{match: head, bits: 8}}, {FOUR_BITS}", "later rules override all that 'head' matches"),
        ("{match: 'layers.*', bits: 8}", "no rule matches embedding"),
        ("{match: '*', bits: 4, group_size: 64}", "down_proj is 96 wide.*Use group_size: 32"),
        ("{match: '*', bits: 4, group_size: 16}", "multiple of 32"),
        ("{match: '*', bits: 8, group_size: 32}", "groups only at 4 bits"),
        ("{match: '*', bits: float, group_size: 32}", "remove its group_size"),
        ("{match: '*', bits: 3}", "bits: should be 4, 8 or 'float'"),
        ("{match: '*', bits: 4, groupsize: 32}", "Did you mean 'group_size'"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error_and_never_float(rules, message, project):
    with pytest.raises(InputError, match=message):
        encodings(project, rules)


def test_integer_weights_need_integer_activations(project):
    with pytest.raises(InputError, match="activations: dynamic8"):
        encodings(project, FOUR_BITS, activations="float")


@pytest.mark.parametrize(("recipe", "count"), [("none", 0), ("8da8w", 17), ("8da4w", 18)])
def test_a_built_in_recipe_quantizes_every_weight_or_none(recipe, count, project):
    assert len(project.request(f"targets.cpu.quantization={recipe}").targets[0].encodings.weights) == count


def test_a_table_is_shared_only_if_both_ends_have_the_same_numbers_and_precision(project):
    checkpoint = project.folder / "checkpoint"
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    assert not encodings(project, FOUR_BITS).shared_table
    edit_tensors(checkpoint / "model.safetensors", lambda t: t["lm_head.weight"].copy_(t["model.embed_tokens.weight"]))
    assert encodings(project, FOUR_BITS).shared_table
    assert not encodings(project, f"{FOUR_BITS}, {{match: embedding, bits: 8}}").shared_table
