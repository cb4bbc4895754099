"""Checking what a target asks of a device, and which builds a tuning compares."""

from typing import Any

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.device.options import DeviceGates
from pteline.errors import InputError
from pteline.model.spec import ModelSpec
from pteline.store.bundle import Runner

_SHORTEST_CHUNK = 16


def fit_to_device(options: TargetOptions, runner: Runner, gates: DeviceGates, is_tuned: bool) -> TargetOptions:
    """Fills in the benchmark. An error is led by the key at fault."""
    device = options.device
    if not device and gates.keys_set:
        raise InputError(f"device: {gates.keys_set[0]} needs one. Add `device: host`, or ask for a lab's.")
    if not device and not is_tuned:
        return options
    if device and runner.soc and device.soc not in (None, runner.soc):
        raise InputError(
            f"device: the file is compiled for {runner.soc}, and runs on no {device.soc}. Make them agree."
        )
    if device and runner.soc and device.is_host and (keys := ["tuning"] * is_tuned + gates.keys_set):
        raise InputError(
            f"device: the host only emulates the NPU, and {keys[0]} needs a real one. Use `device: {runner.soc}`."
        )
    benchmark = options.benchmark.fitted(options.context, options.longest_prompt)
    longest = options.context - (benchmark.new_tokens or 0)
    if benchmark.prompt_tokens[-1] > (longest := longest if is_tuned else min(longest, options.longest_prompt)):
        raise InputError(
            f"benchmark.prompt_tokens: with {benchmark.new_tokens} new tokens, the runner takes a prompt of "
            f"{max(longest, 0)} at most. Use shorter ones, or raise max_seq_len."
        )
    return options.model_copy(update={"benchmark": benchmark})


def swept_options(backend: Backend[Any], options: TargetOptions, spec: ModelSpec) -> list[TargetOptions]:
    sweep, context = options.tune, options.context
    if not options.has_prefill:
        raise InputError("model_mode: kv has no prefill graph to tune. Use hybrid.")
    if sweep.num_sharding and not backend.keeps_shards:
        raise InputError(f"tune.num_sharding: on {backend.name} the file is the same for any number. Leave it out.")
    if max(sweep.num_sharding, default=0) > spec.num_hidden_layers:
        raise InputError(f"tune.num_sharding: the model has {spec.num_hidden_layers} layers. Use no more than that.")
    if max(sweep.prefill_ar_len, default=0) > context:
        raise InputError(f"tune.prefill_ar_len: max_seq_len is {context}. Use no more than that.")
    powers = [1 << n for n in range(context.bit_length()) if _SHORTEST_CHUNK <= 1 << n <= context // 2]
    counts: list[int | None] = [*sweep.num_sharding] or [options.num_sharding]
    candidates = [
        options.model_copy(update={"prefill_ar_len": length, "num_sharding": count})
        for count in counts
        for length in sweep.prefill_ar_len or powers or [context // 2]
    ]
    prompt = options.benchmark.prompt_tokens[-1]
    fitting = [candidate for candidate in candidates if candidate.longest_prompt >= prompt]
    if not fitting or (sweep.prefill_ar_len and fitting != candidates):
        raise InputError(
            f"tune.prefill_ar_len: the runner needs room for a prompt of {prompt} tokens beside it. "
            f"Use lengths up to {context - prompt}."
        )
    return fitting
