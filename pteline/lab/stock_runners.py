"""The command lines of ExecuTorch's two runners for Android, and what they print."""

import json
import re
from typing import NamedTuple

from pydantic import ValidationError

from pteline.device.orders import DevicePrompt, Order
from pteline.device.qualcomm import explain
from pteline.device.readings import Reading
from pteline.errors import LabError
from pteline.ir.lookahead import LOOKAHEAD_KEYS
from pteline.lab.adb import last_words
from pteline.lab.kits import PROGRAMS
from pteline.lab.rounds import ModelError
from pteline.records import Record
from pteline.store.bundle import STATIC_RUNNER, prompt_file

TOKENIZER = "tokenizer.json"
ANSWER_FILE = "outputs.txt"
_STATS = b"PyTorchObserver "
_FAILED_CALL = re.compile(r"^.*(failed in execution|Fail to execute graph|(execute|KernelCall) failed).*", re.MULTILINE)
_ACCEPTED = re.compile(r"n_accept = (\d+)")
_LABS_FAULTS = {
    r"CANNOT LINK EXECUTABLE|not executable|Exec format error|Permission denied": "it does not start on this device",
    r"unknown command line flag": "it is from an older ExecuTorch",
    r"Backend \S+ is not registered|Missing operator": "it was built without a backend or a kernel",
    r"No space left on device": "the device's disk is full",
}


class Ending(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes
    answer_file: bytes


class Stats(Record):
    prompt_tokens: int
    generated_tokens: int
    model_load_start_ms: int
    model_load_end_ms: int
    inference_start_ms: int
    prompt_eval_end_ms: int
    inference_end_ms: int


def prompt_content(order: Order, prompt: DevicePrompt) -> bytes:
    """Token ids where the runner takes them. Text goes in a file, so no shell sees it."""
    if order.runner.name == STATIC_RUNNER:
        return prompt_file(prompt.tokens)
    return prompt.text.encode()


def command(order: Order, label: str, model: str, prompt: DevicePrompt, prompt_name: str) -> list[str]:
    flags: dict[str, object] = {"model_path": model, "tokenizer_path": TOKENIZER, "temperature": 0}
    if order.runner.name == STATIC_RUNNER:
        known = ["decoder_model_version", "eval_mode", *LOOKAHEAD_KEYS]
        length = len(prompt.tokens) + order.new_tokens
        flags |= {"tokenized_prompt": prompt_name, "seq_len": length, "output_path": ANSWER_FILE, "shared_buffer": True}
        flags["tokenizer_path"] = "."  # only from a folder does it learn its EOS
    else:
        known = ["num_bos"]
        flags |= {"prompt_file": prompt_name, "max_new_tokens": order.new_tokens, "ignore_eos": True}
    flags |= {name: value for name, value in order.flags_of(label).items() if name in known}
    words = (f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items())
    return [f"./{PROGRAMS[order.runner.name]}", *words]


def read_ending(order: Order, prompt: int, prompt_name: str, ending: Ending) -> tuple[Reading, Stats]:
    """Both runners can exit with 0 after a failure. Qualcomm's even gives figures after a failed prefill."""
    printed, found, figures = ending.stdout.rpartition(_STATS)
    log = ending.stderr.decode(errors="replace")
    if ending.status or not found or _FAILED_CALL.search(log) or explain(log):
        raise _failure(PROGRAMS[order.runner.name], ending, log)
    try:
        stats = Stats.model_validate(json.loads(figures.splitlines()[0]))
    except (ValueError, IndexError, ValidationError):
        raise LabError(
            f"the runner's figures cannot be read. Build it from ExecuTorch {order.runner.release}"
        ) from None
    asked, is_static = order.prompts[prompt], order.runner.name == STATIC_RUNNER
    # Each echoes what it was given, and then answers.
    echo, text = (prompt_name.encode(), ending.answer_file) if is_static else (asked.text.encode(), printed)
    if echo not in text:
        raise LabError("the runner's output answers another prompt, so it is not from this run")
    if stats.prompt_tokens != len(asked.tokens):
        raise LabError(
            f"the runner read {stats.prompt_tokens} tokens of a prompt that has {len(asked.tokens)}. Build it from "
            f"ExecuTorch {order.runner.release} with SUPPORT_REGEX_LOOKAHEAD=ON"
        )
    reading = Reading(
        prompt=prompt,
        load_ms=stats.model_load_end_ms - stats.model_load_start_ms,
        ttft_ms=stats.prompt_eval_end_ms - stats.inference_start_ms,
        decode_ms=stats.inference_end_ms - stats.prompt_eval_end_ms,
        decoded=stats.generated_tokens,
        accepted=int(accepted[1]) if (accepted := _ACCEPTED.search(log)) else None,
        form="bytes" if is_static else "printed",
        answer=text.partition(echo)[2].hex(),
    )
    return reading, stats


def _failure(program: str, ending: Ending, log: str) -> Exception:
    if known := explain(log):
        return (LabError if known.is_labs_fault else ModelError)(f"{program} gave {known.words}")
    for pattern, words in _LABS_FAULTS.items():
        if re.search(pattern, log):
            return LabError(f"{program} failed, since {words}: {last_words(ending.stderr)}")
    if ending.status in (126, 127):
        return LabError(f"{program} does not start on this device: {last_words(ending.stderr)}")
    if failed := _FAILED_CALL.search(log):
        return ModelError(f"{program} could not execute the model: {failed[0].strip()[-200:]}")
    how = f"ended with status {ending.status}" if ending.status else "exited with 0 but gave no figures"
    return ModelError(f"{program} {how}: {last_words(ending.stderr)}")
