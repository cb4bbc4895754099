"""The flags of ExecuTorch's Qualcomm `llama.py`, and the config that they mean."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from pteline.cli.naming import name_of, release_name
from pteline.errors import InputError, suggestion
from pteline.ir.lookahead import LOOKAHEAD_KEYS, Lookahead

TARGET = "npu"

# llama.py's names for models that it downloads. The others need --checkpoint.
_MODELS: dict[str, str | None] = {
    "gemma-2b": "google/gemma-2b-it",
    "gemma2-2b": "google/gemma-2-2b-it",
    "gemma3-1b": "google/gemma-3-1b-it",
    "granite_3_3-2b_instruct": "ibm-granite/granite-3.3-2b-instruct",
    "phi_4_mini": "microsoft/Phi-4-mini-instruct",
    "qwen2_5-0_5b": "Qwen/Qwen2.5-0.5B",
    "qwen2_5-1_5b": "Qwen/Qwen2.5-1.5B",
    "qwen3-0_6b": "Qwen/Qwen3-0.6B",
    "qwen3-1_7b": "Qwen/Qwen3-1.7B",
    "smollm2_135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3-3b": "HuggingFaceTB/SmolLM3-3B",
    "llama3_2-1b_instruct": "meta-llama/Llama-3.2-1B-Instruct",
    "llama3_2-3b_instruct": "meta-llama/Llama-3.2-3B-Instruct",
    **dict.fromkeys(["llama3_2", "stories110m", "stories260k"]),
}
# Flags that change nothing here, by the reason. A name that ends in = takes values.
_IDLE = {
    "prompts run on the emulator; for a phone, start `pteline lab` and add --set targets.npu.device=any": (
        *("-b|--build_folder=", "-H|--host=", "-s|--device=", "--target=", "--direct_build_folder="),
        *("--shared_buffer", "--skip_push", "--ip=", "--port=", "--profile_level=", "--htp_performance_mode="),
    ),
    "the bundle's tokenizer comes from --tokenizer_model": ("--tokenizer_bin=",),
    "only the stock runner takes it": ("--system_prompt=",),
    "every file is validated on the emulator": ("-x|--enable_x86_64", "--ci"),
    "calibration is in float32, on --calib_samples, --calib_hf_dataset or built-in text": (
        *("--calib_tasks=", "--calib_limit=", "--calib_num_fewshot=", "--calib_hf_limit=", "--batch_size="),
        *("-d|--dtype-override=", "--quant_recipe_suggestion"),
    ),
    "the report has the scores, and `pteline eval` gives more": (
        *("--eval_methods=", "--eval_tasks=", "--eval_limit=", "--eval_num_fewshot=", "--tasks=", "--limit="),
    ),
    "details go to the run's log folder": ("-v|--verbose", "--dump_intermediate_outputs"),
}
# Flags that ask for a file which pteline does not make.
_REFUSED = {
    "pteline has no attention sink": ("--use_attention_sink=",),
    "pteline does not train": ("--qat",),
    "pteline runs the whole model on the NPU, compiled ahead of time": (
        *("-E|--embedding-quantize=", "--online_prepare", "--skip_delegate_node_ids=", "--skip_delegate_node_ops="),
    ),
    "pteline exports only text models": ("--audio_path=", "--image_path="),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Add --help to see the options.")


def parser() -> argparse.ArgumentParser:
    about = (
        "Build a config from the flags of ExecuTorch's Qualcomm llama.py, and run it. Its other flags are explained."
    )
    flags = _Parser(prog="pteline export", description=about, add_help=False, allow_abbrev=False)
    add = flags.add_argument
    add("--checkpoint", help="A file of weights, a folder or a hub id.")
    add("--params", help="Meta's params.json, if it is not beside the weights.")
    add("--tokenizer_model", help="The tokenizer, if it is not beside the weights.")
    add("--decoder_model", "--llama_model", help="One of llama.py's names, or a hub id. --checkpoint wins.")
    add("--model_mode", type=str.lower, choices=["hybrid", "kv", "lookahead"], default="hybrid")
    for key, default in Lookahead():
        add(f"--{key}", help=f"Of lookahead. Default: {default}.")
    add("--ptq", default="16a8w", help="A recipe. Default: 16a8w.")
    add("-F", "--use_fp16", action="store_true", help="The same as --ptq fp16.")
    add("-m", "--soc_model", "--model", help="Such as SM8650.")
    add("--max_seq_len", type=int, default=512, help="The whole context. Default: 512.")
    add("--max_context_len", type=int, help="The same, and it wins.")
    add("--prefill_ar_len", type=int, help="Default: 32.")
    add("--num_sharding", help="Default: auto.")
    add("--kv_updater", help="smart_mask or shift_pointer.")
    add("--calib_samples", nargs="+", default=[], help="Files to calibrate on. Default: built-in text.")
    add("--calib_hf_dataset", help="A hub data set to calibrate on.")
    add("--seed", type=int, help="Seeds calibration and sampling.")
    add("--prompt", nargs="+", action="extend", default=[], help="Answered on the emulator; each on its own.")
    add("--temperature", type=float, default=0.8, help="Default: 0.8.")
    add("-a", "--artifact", type=Path, default=Path("llama_qnn"), help="Where the result goes. Default: ./llama_qnn")
    add("-c", "--compile_only", action="store_true", help="Answer no prompt. The file is still validated.")
    add("--pre_gen_pte", type=Path, help="Build nothing, and answer with what an earlier export put in this folder.")
    own = flags.add_argument_group("pteline's own").add_argument
    own("--save-config", type=Path, metavar="FILE", help="Also write the config, for `pteline run`.")
    own("--plan", action="store_true", help="Check and show what would run, and stop.")
    own("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a config key. May be repeated.")
    own("--max-new-tokens", type=int, default=16, metavar="N", help="Of each answer. Default: 16.")
    own("--json", action="store_true", help="Print one JSON document and nothing else.")
    own("--workspace", type=Path, help="Where state is kept.")
    own("-h", "--help", action="store_true")
    for spelling in (spelling for table in (_IDLE, _REFUSED) for group in table.values() for spelling in group):
        kind: dict[str, Any] = {"nargs": "+"} if spelling.endswith("=") else {"action": "store_true"}
        add(*spelling.removesuffix("=").split("|"), dest=spelling, help=argparse.SUPPRESS, **kind)
    return flags


def remarks_on(flags: argparse.Namespace) -> list[str]:
    """A sentence for each flag that does nothing. One that cannot be honoured is an error."""

    def given(table: dict[str, tuple[str, ...]]) -> list[tuple[str, str]]:
        pairs = ((spelling, reason) for reason, group in table.items() for spelling in group)
        return [(s.removesuffix("=").replace("|", "/"), reason) for s, reason in pairs if getattr(flags, s)]

    for flag, reason in given(_REFUSED):
        raise InputError(f"{flag}: {reason}. Leave it out.")
    if flags.compile_only and flags.pre_gen_pte:
        raise InputError("--compile_only builds without running, and --pre_gen_pte runs without building. Give one.")
    if not (0 <= flags.temperature < float("inf") and flags.max_new_tokens > 0):
        raise InputError("--temperature must be 0 or more, and --max-new-tokens 1 or more.")
    idle = given(_IDLE)
    if flags.prompt and flags.compile_only:
        idle.append(("--prompt", "--compile_only runs nothing, and pteline does not calibrate on the prompt"))
    if flags.prefill_ar_len and flags.model_mode == "kv":
        idle.append(("--prefill_ar_len", "kv mode has no prefill graph"))
    if flags.model_mode != "lookahead":
        idle += [(f"--{key}", "it is for --model_mode lookahead") for key in LOOKAHEAD_KEYS if getattr(flags, key)]
    if flags.decoder_model and flags.checkpoint:
        idle.append(
            ("--decoder_model", "the checkpoint's own files say what the model is, so it only names the release")
        )
    return [f"{flag} has no effect: {reason}." for flag, reason in idle]


def config_of(flags: argparse.Namespace) -> dict[str, Any]:
    """Its paths start at the current folder."""
    if not flags.soc_model:
        raise InputError("Name the chip with -m, such as -m SM8650.")
    source, context = flags.checkpoint or _named_model(flags.decoder_model), flags.max_context_len or flags.max_seq_len
    target = {
        "backend": "qnn",
        "soc": flags.soc_model,
        "quantization": "fp16" if flags.use_fp16 else flags.ptq,
        "model_mode": flags.model_mode,
        "max_seq_len": context,
        "prefill_ar_len": None if flags.model_mode == "kv" else flags.prefill_ar_len or min(32, context),
        "num_sharding": None if flags.num_sharding == "0" else flags.num_sharding,
        "kv_updater": flags.kv_updater,
        **{key: getattr(flags, key) for key in LOOKAHEAD_KEYS if flags.model_mode == "lookahead"},
    }
    data = [*flags.calib_samples, *([f"hf://datasets/{flags.calib_hf_dataset}"] if flags.calib_hf_dataset else [])]
    return {
        "name": release_name(name_of(flags.decoder_model or source)),
        "model": _given({"source": source, "params": flags.params, "tokenizer": flags.tokenizer_model}),
        "calibration": _given({"data": data or None, "seed": flags.seed}),
        "targets": {TARGET: _given(target)},
        "publish": {"remote": str(flags.artifact)},
    }


def _given(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _named_model(name: str | None) -> str:
    if not name:
        raise InputError("Name the model with --checkpoint or --decoder_model.")
    if "/" in name or Path(name).exists():
        return name
    if name.lower() not in _MODELS:
        raise InputError(f"--decoder_model: pteline does not know '{name}'. Give a hub id. {suggestion(name, _MODELS)}")
    if source := _MODELS[name.lower()]:
        return source
    raise InputError(f"--decoder_model {name} is not downloaded. Give its weights with --checkpoint.")
