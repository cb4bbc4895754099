"""A team that trains a tool-calling adapter each week, with the tutorial's own scripts and a tiny base."""

import json
import random
import runpy
from pathlib import Path

from project import ROOT
from tiny import save_tiny

SCRIPTS = ROOT / "examples" / "tool_calls"
TRAINING = {"steps": 150, "rate": 1e-2, "modules": ".*_proj|lm_head"}
TARGET = "targets:\n  cpu: {backend: xnnpack, quantization: 8da8w, max_seq_len: 128, prefill_ar_len: 16}\n"
WEEKS = {"first": (1, False), "buggy": (2, True), "third": (3, False)}


def rows(has_bug=False):
    """A random base cannot learn to copy an argument, so each tool has only one."""
    every = [row for _, row in runpy.run_path(str(SCRIPTS / "make_logs.py"))["conversations"](has_bug)]
    return [row for start in (0, 64, 128) for row in every[start : start + 4]]


def write_rows(path, given):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in given))


def train_weeks(folder):
    """Leaves the base, and each week's logs and adapter."""
    train = runpy.run_path(str(SCRIPTS / "train.py"))["train"]
    save_tiny(folder / "base")
    write_rows(folder / "held_out.jsonl", rows())
    for name, (seed, has_bug) in WEEKS.items():
        write_rows(logs := folder / f"{name}.jsonl", random.Random(seed).sample(2 * rows(has_bug), 24))
        train(str(folder / "base"), logs, str(folder / name), **TRAINING)


def pefts_calls(base: Path, adapter: Path, given):
    """What PEFT and transformers answer, with none of pteline's code."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(adapter)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    for row in given:
        prompt = tokenizer.apply_chat_template(
            row["messages"][:-1], tools=row["tools"], add_generation_prompt=True, return_tensors="pt", return_dict=False
        )
        tokens = model.generate(input_ids=prompt, max_new_tokens=60, do_sample=False)[0, prompt.shape[1] :]
        yield json.loads(tokenizer.decode(tokens, skip_special_tokens=True))


def expected_call(row):
    call = row["messages"][-1]["tool_calls"][0]["function"]
    return call | {"arguments": json.loads(call["arguments"])}
