"""Several conversations in one paged file."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from project import Project
from pteline.errors import InputError
from pteline.runtime.session import open_session
from traced_table import CONTEXT, new_model, save_traced

CPU = {"backend": "xnnpack", "quantization": "none", "max_seq_len": CONTEXT, "prefill_ar_len": 24}
POOL = {"block_size": 4, "kv_pool_tokens": 96, "max_sequences": 4}
TEXT = st.lists(st.integers(3, 5), min_size=2, max_size=20)


@pytest.fixture(scope="module")
def paged(made_once):
    def build(folder):
        save_traced(folder, "starcoder2", cpu=CPU | POOL)
        Project(folder).build_here("publish cpu")

    return Project(made_once("paged", build))


def test_a_sequences_logits_do_not_depend_on_its_neighbours(paged):
    model, theirs = open_session(next(paged.releases.rglob("model.pte"))), new_model("starcoder2")

    @settings(max_examples=25)
    @given(st.lists(TEXT, min_size=1, max_size=4), st.integers(0, 7))
    def check(texts, shared):
        texts, held = [(texts[0][:shared] + text)[:20] for text in texts], []
        for text in texts:
            held.append(model.allocator.start(text[:-1]))
            model.feed_one(held[-1], text[len(held[-1].tokens) : -1])
        rows = model.feed_each([(own, text[-1:]) for own, text in zip(held, texts, strict=True)])
        for own, text, row in zip(held, texts, rows, strict=True):
            model.allocator.release(own)
            assert (row - theirs(torch.tensor([text])).logits[0, -1]).abs().max() < 1e-4

    check()
    assert model.allocator.in_use == 0


def test_generate_shares_a_prefix_and_finishes_every_answer_when_the_pool_is_full(paged):
    endings = ("a cat.", "it rained", "no", "a cat.", "we left early", "1 2 3")
    flags = [word for ending in endings for word in ("--prompt", f"Once upon a time, {ending}")]
    finished = paged.call("generate", paged.releases, *flags, "--raw", "--max-new-tokens", 30, "--json")
    result, theirs = json.loads(finished.stdout), new_model("starcoder2")
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(paged.folder / "checkpoint")
    for text, output in zip(flags[1::2], result["outputs"], strict=True):
        prompt = tokenizer(text).input_ids
        logits = theirs(torch.tensor([prompt + output["tokens"]])).logits[0, len(prompt) - 1 : -1, : len(tokenizer)]
        assert logits.argmax(1).tolist() == output["tokens"]
        assert len(output["tokens"]) == 30 or output["stop_reason"] == "stop_token"
    assert result["outputs"][1]["shared_tokens"] > 4
    assert result["pool"]["peak_sequences"] > 2 and result["pool"]["restarted"] and "kv_pool_tokens" in finished.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("attention=fixed", "starcoder2 is traced from transformers"),
        ("kv_pool_tokens=32", "must hold one whole context"),
        ("device=host", "only the stock runners"),
    ],
)
def test_keys_that_do_not_suit_a_paged_file_are_refused(override, message, paged):
    with pytest.raises(InputError, match=message):
        paged.request(f"targets.cpu.{override}")


def test_a_model_that_needs_remote_code_is_refused_by_name(paged, tmp_path):
    shutil.copy(paged.folder / "pteline.yaml", tmp_path)
    config = shutil.copytree(paged.folder / "checkpoint", tmp_path / "checkpoint") / "config.json"
    own = {"model_type": "chatglm", "auto_map": {"AutoModelForCausalLM": "modeling_chatglm.ChatGLM"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    with pytest.raises(InputError, match=r"chatglm.*code"):
        Project(tmp_path).request()
