"""A bundle as OpenVINO GenAI's model folder: its tokenizer and settings, and generating from it."""

import json
from math import ceil
from pathlib import Path
from typing import Any

import numpy
import tokenizers

from pteline.backends.openvino.library import load
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.errors import InputError

GENAI_MODEL = "openvino_model.xml"
# By default the CPU plugin also rounds activations and the cache, and computes in bfloat16 where it can.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}

_BLOCK_SIZE = 32  # the CPU plugin's


def write_genai_files(out: Path, tokenizer: Tokenizer, context: int) -> None:
    from transformers import PreTrainedTokenizerFast

    settings, ours = tokenizer.settings, tokenizers.Tokenizer.from_str(_with_splits_apart(tokenizer.json_text))
    # transformers would add a named token again that was left out for want of a row.
    names = {name: text for name, text in settings.special_tokens.items() if ours.token_to_id(text) is not None}
    theirs = PreTrainedTokenizerFast(tokenizer_object=ours, chat_template=tokenizer.chat_template, **names)
    try:
        pair = load("openvino_tokenizers").convert_tokenizer(theirs, with_detokenizer=True)
    except Exception as error:  # it has its own for each step that it lacks
        raise InputError(
            f"OpenVINO cannot convert this tokenizer ({error}). Remove `attention: paged`, or use xnnpack."
        ) from None
    for model, name in zip(pair, ("tokenizer", "detokenizer"), strict=True):
        load().save_model(model, out / f"openvino_{name}.xml", compress_to_fp16=False)
    stops = {"eos_token_id": settings.stop_ids} if settings.stop_ids else {}
    (out / "generation_config.json").write_text(json.dumps({"max_length": context, **stops}))


def _with_splits_apart(json_text: str) -> str:
    """The converter joins neighbouring splits into one pattern, which cuts the spaces before a digit otherwise.

    It leaves those that differ in `invert`, and that means nothing to a split that isolates.
    """
    content = json.loads(json_text)
    steps = (content["pre_tokenizer"] or {}).get("pretokenizers", [])
    for index, step in enumerate(steps):
        if step["type"] == "Digits" and step["individual_digits"]:
            step = steps[index] = {"type": "Split", "pattern": {"Regex": r"\p{N}"}, "behavior": "Isolated"}
        if step["type"] == "Split" and step["behavior"] == "Isolated":
            step["invert"] = (len(steps) - index) % 2 == 0
    return json.dumps(content)


def paged_attentions(folder: Path) -> int:
    """How many OpenVINO's own transformation makes."""
    model = load().Core().read_model(folder / GENAI_MODEL)
    load("openvino._offline_transformations").paged_attention_transformation(model)
    return sum(node.get_type_name() == "PagedAttentionExtension" for node in model.get_ops())


def open_pipeline(folder: Path, tokens: int, sequences: int, properties: dict[str, str]) -> Any:
    """With a cache for that many tokens in each of that many sequences."""
    genai = load("openvino_genai")
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks, scheduler.max_num_seqs = sequences * (ceil(tokens / _BLOCK_SIZE) + 1), sequences
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def greedy_tokens(pipeline: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Exactly `count` for each prompt, through continuous batching."""
    config = load("openvino_genai").GenerationConfig(max_new_tokens=count, ignore_eos=True)
    inputs = [load().Tensor(numpy.array([prompt], numpy.int64)) for prompt in prompts]
    return [list(result.m_generation_ids[0]) for result in pipeline.generate(inputs, [config] * len(prompts))]
