"""Checking what a target asks of a device, and which builds a tuning compares."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from pteline.backends.base import Backend
from pteline.backends.options import TargetOptions
from pteline.device.options import DeviceGates
from pteline.errors import InputError
from pteline.ir.lookahead import LOOKAHEAD_KEYS
from pteline.model.spec import ModelSpec
from pteline.store.bundle import Runner

_SHORTEST_CHUNK = 16
_LOOKAHEADS = {"ngram": (3, 5), "window": (4, 8), "gcap": (4, 8)}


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
    benchmark = options.benchmark.fitted(options.usable_context, options.longest_prompt)
    longest = options.usable_context - (benchmark.new_tokens or 0)
    if benchmark.prompt_tokens[-1] > (longest := longest if is_tuned else min(longest, options.longest_prompt)):
        raise InputError(
            f"benchmark.prompt_tokens: with {benchmark.new_tokens} new tokens, the runner takes a prompt of "
            f"{max(longest, 0)} at most. Use shorter ones, or raise max_seq_len."
        )
    return options.model_copy(update={"benchmark": benchmark})


def swept_options(
    backend: Backend[Any], options: TargetOptions, spec: ModelSpec, keys: list[str]
) -> list[TargetOptions]:
    """`keys` are those that the config sets to `auto`."""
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
    lengths = sweep.prefill_ar_len or powers or [context // 2] if "prefill_ar_len" in keys else [options.chunk]
    candidates = [
        each.model_copy(update={"prefill_ar_len": length, "num_sharding": count})
        for each in _with_each_lookahead(backend, options, spec, [key for key in keys if key in LOOKAHEAD_KEYS])
        for count in counts
        for length in lengths
    ]
    prompt = options.benchmark.prompt_tokens[-1]
    fitting = [candidate for candidate in candidates if candidate.longest_prompt >= prompt]
    if not fitting or (sweep.prefill_ar_len and fitting != candidates):
        raise InputError(
            f"tune.prefill_ar_len: the runner needs room for a prompt of {prompt} tokens beside it. "
            f"Use lengths up to {context - prompt}."
        )
    return fitting


def _with_each_lookahead(
    backend: Backend[Any], options: TargetOptions, spec: ModelSpec, keys: list[str]
) -> Iterator[TargetOptions]:
    if 1 in options.tune.ngram:
        raise InputError("tune.ngram: an n-gram has at least 2 tokens. Leave 1 out.")
    needed = options.benchmark.prompt_tokens[-1] + (options.benchmark.new_tokens or 0)
    for numbers in product(*(getattr(options.tune, key) or _LOOKAHEADS[key] for key in keys)):
        backend.check_options(spec, each := options.model_copy(update=dict(zip(keys, numbers, strict=True))))
        if each.usable_context < needed:
            raise InputError(
                f"tune: with {each.lookahead}, a conversation has {each.usable_context} tokens, and the benchmark "
                f"needs {needed}. Try smaller numbers, or raise max_seq_len."
            )
        yield each
