"""Tokens a second in the stock TextLLMRunner, beside export_llm's file. Run it on an idle machine."""

import multiprocessing
import resource
import statistics
import time
import timeit
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from measuring import accuracy_of, cold_run, cost_of, report
from pteline.checkpoint.source import fetch
from pteline.runtime.kernels import load_kernels
from xnnpack_peer import CONTEXT, declare_shorter_chunks, export_command

_MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_PROMPTS, _NEW_TOKENS, _ROUNDS = (256, 1500), 128, 5
# Both files carry on with a repetition, so neither stops early. A sentence has ten tokens.
_WORDS = ["The", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog", "."]
_NESTING = ("Method::execute", "DELEGATE_CALL", "OPERATOR_CALL")  # events that hold others


def prompt_of(tokens: int) -> str:
    return " ".join((_WORDS * tokens)[:tokens]).replace(" .", ".")


def one_round(model: Path, tokenizer: Path) -> dict[str, float]:
    """In a process of its own, so that loading and memory are one file's."""
    load_kernels()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    runner = TextLLMRunner(str(model), str(tokenizer))
    runner.generate("The", GenerationConfig(max_new_tokens=1, temperature=0.0, echo=False), lambda text: None)
    figures = {"load, to the first token (ms)": 1000 * (time.perf_counter() - started)}
    config = GenerationConfig(max_new_tokens=_NEW_TOKENS, temperature=0.0, echo=False)

    def record(stats):
        assert stats.num_generated_tokens >= _NEW_TOKENS - 1, "the answer ended early"
        prompt, prefill_ms = stats.num_prompt_tokens, stats.prompt_eval_end_ms - stats.inference_start_ms
        decode_ms = stats.inference_end_ms - stats.prompt_eval_end_ms
        figures[f"prefill of {prompt} (tokens/s)"] = 1000 * prompt / prefill_ms
        figures[f"decode after {prompt} (tokens/s)"] = 1000 * stats.num_generated_tokens / decode_ms

    for tokens in (_PROMPTS[0], *_PROMPTS):  # the first warms up
        runner.reset()
        runner.generate(prompt_of(tokens), config, lambda text: None, record)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak memory that the runner adds (MB)": (peak - before) / 1e6}


def in_turns(models: dict[str, Path], tokenizer: Path) -> dict[str, dict[str, str]]:
    """The median and range of rounds that alternate between the files."""
    rounds = {name: [] for name in models}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in [*models] * _ROUNDS:
            rounds[name].append(pool.submit(one_round, models[name], tokenizer).result())
    return {name: {row: _spread([each[row] for each in its]) for row in its[0]} for name, its in rounds.items()}


def profile(model: Path, dump: Path) -> dict[str, str]:
    """Each operator's share of a call at position 1280, by ExecuTorch's own profiler (ETDump)."""
    load_kernels()
    import torch
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    module, chunk = _load_for_executorch(str(model), enable_etdump=True), torch.arange(256)[None]
    for start in [*range(0, 1280, 256), *[1280] * _ROUNDS]:
        module.forward([chunk + start, torch.tensor([start])])
    for token in range(_ROUNDS):
        module.forward([chunk[:, token, None], torch.tensor([1280])])
    module.write_etdump_result_to_file(str(dump))
    runs, rows = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data, {}
    for phase, calls in (("prefill", runs[-2 * _ROUNDS : -_ROUNDS]), ("decode", runs[-_ROUNDS:])):
        times = Counter()
        for event in (event.profile_event for call in calls for event in call.events if event.profile_event):
            name = (event.name or event.delegate_debug_id_str).split("#")[0].strip()
            times[name] += event.end_time - event.start_time
        whole = times["Method::execute"]
        shown = [(name, part) for name, part in times.most_common() if part > whole / 50 and name not in _NESTING]
        rows |= {f"{phase}: {name} (%)": f"{100 * part / whole:.0f}" for name, part in shown}
    return rows


def read_bandwidth() -> float:
    """Bytes a second that all cores read from memory: the best of several passes over far more than the caches hold."""
    import torch

    values = torch.ones(128_000_000)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=20))


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def export_both(size: str, folder: Path) -> dict[str, Path]:
    """Ours is a draft, since effort changes only the numbers in a file."""
    checkpoint, peer = fetch(model := _MODEL.format(size)), folder / "export_llm"
    if not (peer / "peer.pte").exists():
        cost_of(export_command(checkpoint, peer), peer)
        declare_shorter_chunks(peer / "peer.pte")
    _, bundle = cold_run("cpu", folder / "draft", model, max_seq_len=CONTEXT, effort="draft")
    return {f"{size} pteline": bundle / "model.pte", f"{size} export_llm": peer / "peer.pte"}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files; those that are there are used again")
    parser.add_argument("--sizes", default="135M,360M", help="of SmolLM2")
    parser.add_argument("--text", type=Path, help="WikiText-2's test split, to score accuracy on")
    given, results, files = parser.parse_args(), {}, {}
    for size in given.sizes.split(","):
        (folder := given.folder.absolute() / size).mkdir(parents=True, exist_ok=True)
        ours, _ = (models := export_both(size, folder)).values()
        files |= models
        for name, figures in in_turns(models, ours.with_name("tokenizer.json")).items():
            results[name] = figures | {"file (MB)": round(models[name].stat().st_size / 1e6, 1)}
            results[name] |= accuracy_of(models[name], given.text, _MODEL.format(size)) if given.text else {}
    for name, model in files.items():  # last, since the runtime's threads stay
        results[name] |= profile(model, given.folder / "profile.etdump")
    report(results, given.folder)
    print(f"\nMemory gives {read_bandwidth() / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
