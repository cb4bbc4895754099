import pytest
import torch

from pteline.checkpoint.reader import read_checkpoint
from pteline.evaluation.reference import reference_head, reference_states
from pteline.model.decoder import Head, Parts, final_residuals
from tiny import edit_json, edit_tensors, random_tokens, save_tiny, transformers_logits

LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "grouped heads": {},
    "one key head": {"num_key_value_heads": 1},
    "no grouping": {"num_key_value_heads": 4},
    "wide heads": {"head_dim": 24},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "large eps": {"rms_norm_eps": 0.01},
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}},
    "bf16": {"dtype": torch.bfloat16},
    "fp16 in several files": {"dtype": torch.float16, "max_shard_size": "60KB"},
}


def assert_matches_transformers(folder):
    checkpoint, windows = read_checkpoint(folder), [random_tokens(70), random_tokens(9, seed=2)]
    parts = Parts(checkpoint.spec, checkpoint.weights())
    ours, streamed = final_residuals(parts, windows), reference_states(checkpoint, windows)
    for window, residual, state in zip(windows, ours, streamed, strict=True):
        expected = transformers_logits(folder, window)
        assert (Head(parts)(residual) - expected).abs().max() < 1e-3
        assert (reference_head(checkpoint)(state) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_decoder_and_streamed_reference_match_transformers(variant, tmp_path):
    assert_matches_transformers(save_tiny(tmp_path, **VARIANTS[variant]))


def test_the_older_rope_layout_matches_transformers(checkpoint):
    scaling = {"rope_type": "llama3", **LLAMA3_ROPE}
    edit_json(checkpoint / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert read_checkpoint(checkpoint).spec.rope.rope_theta == 500
    assert_matches_transformers(checkpoint)


def test_a_head_of_its_own_wins_over_a_config_that_says_tied(checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(checkpoint)


def test_a_tied_table_may_be_stored_as_the_head(checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    edit_tensors(checkpoint / "model.safetensors", lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert_matches_transformers(checkpoint)
