"""pteline's whole cold run beside ExecuTorch's export_llm, and both files in the stock runner."""

import statistics
import timeit
from pathlib import Path

import torch

from measuring import MODEL, accuracy_of, cold_run, cost_of, new_folder_parser, parsed, report
from pteline.checkpoint.source import fetch
from pteline.runtime.kernels import load_kernels
from xnnpack_peer import export_command

_ROUNDS = 9
_NEW_TOKENS = 128
# Both files carry on with a repetition, so neither stops early.
_PROMPT = "The quick brown fox jumps over the lazy dog. " * 25 + "The quick brown fox jumps"


def stock_runner_rates(models: dict[str, Path], tokenizer: Path) -> dict[str, dict[str, str]]:
    """Tokens a second: the median and range of rounds that alternate between the files, after one to warm up."""
    load_kernels()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runners = {name: TextLLMRunner(str(model), str(tokenizer)) for name, model in models.items()}
    config = GenerationConfig(max_new_tokens=_NEW_TOKENS, temperature=0.0, echo=False)
    rates = {name: {"prefill (tokens/s)": [], "decode (tokens/s)": []} for name in models}
    for _ in range(1 + _ROUNDS):
        for name, runner in runners.items():

            def record(stats, measured=rates[name]):
                prefill_ms = stats.prompt_eval_end_ms - stats.inference_start_ms
                decode_ms = stats.inference_end_ms - stats.prompt_eval_end_ms
                assert stats.num_generated_tokens >= _NEW_TOKENS - 1, "the answer ended early"
                measured["prefill (tokens/s)"].append(1000 * stats.num_prompt_tokens / prefill_ms)
                measured["decode (tokens/s)"].append(1000 * stats.num_generated_tokens / decode_ms)

            runner.reset()
            runner.generate(_PROMPT, config, lambda text: None, record)
    return {name: {row: _spread(values[1:]) for row, values in rows.items()} for name, rows in rates.items()}


def read_bandwidth() -> float:
    """Bytes a second that all cores read from memory: the best of several passes over far more than the caches hold."""
    values = torch.ones(128_000_000)
    return values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=20))


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def main() -> None:
    given, checkpoint = parsed(new_folder_parser(__doc__)), fetch(MODEL)  # neither side is timed downloading
    ours, theirs = given.folder / "pteline", given.folder / "export_llm"
    peer_cost = cost_of(export_command(checkpoint, theirs), theirs)
    cost, bundle = cold_run("cpu", ours)
    draft_cost, draft = cold_run("cpu", given.folder / "draft", "draft")
    results = {"pteline": cost, "draft": draft_cost, "export_llm": peer_cost}
    models = {"pteline": bundle / "model.pte", "draft": draft / "model.pte", "export_llm": theirs / "peer.pte"}
    rates = stock_runner_rates(models, bundle / "tokenizer.json")
    results["pteline"]["memory bandwidth (GB/s)"] = round(read_bandwidth() / 1e9, 1)
    for name, model in models.items():
        results[name] |= {"file (MB)": round(model.stat().st_size / 1e6, 1), **rates[name]}
        results[name] |= accuracy_of(model, given.text) if given.text else {}
    report(results, given.folder)


if __name__ == "__main__":
    main()
