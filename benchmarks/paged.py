"""Eight conversations in a paged cache, at once and one at a time, beside OpenVINO GenAI on the same work."""

import statistics
import time
from pathlib import Path

from measuring import CONFIG, MODEL, PTELINE, cost_of, new_folder_parser, parsed, report
from pteline.backends.openvino.genai import greedy_tokens, open_pipeline
from pteline.checkpoint.source import fetch
from pteline.model.reader import read_checkpoint
from pteline.runtime.batching import Batcher
from pteline.runtime.generation import Sampling
from pteline.runtime.session import open_session
from pteline.store.releases import find_bundle

_ROUNDS = 3
_NEW_TOKENS = 64
_TOPICS = ("the sea", "a lost key", "two rival bakers in a small town", "rain", "a robot who paints", "the first day "
           "of school", "a lighthouse keeper who is afraid of the dark", "bees")  # fmt: skip
_PROMPTS = [f"Here is a long story about {topic}. Once upon a time" for topic in _TOPICS]


def seconds(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def throughputs(ours: Path, theirs: Path) -> dict[str, dict]:
    tokenizer, model = read_checkpoint(fetch(MODEL)).tokenizer(), open_session(ours / "model.pte")
    prompts, sampling = list(map(tokenizer.encode, _PROMPTS)), Sampling(max_new_tokens=_NEW_TOKENS)
    pipeline = open_pipeline(theirs, max(map(len, prompts)) + _NEW_TOKENS, len(prompts), {})

    def with_ours(some):
        assert all(len(o.tokens) == _NEW_TOKENS for o in Batcher(model).answer(tokenizer, some, sampling))

    results = {}
    for name, answer in {
        "pteline": with_ours,
        "OpenVINO GenAI": lambda p: greedy_tokens(pipeline, p, _NEW_TOKENS),
    }.items():
        answer(prompts)  # to warm up
        alone = statistics.median(sum(seconds(lambda p=p, f=answer: f([p])) for p in prompts) for _ in range(_ROUNDS))
        together = statistics.median(seconds(lambda f=answer: f(prompts)) for _ in range(_ROUNDS))
        results[name] = {
            "one at a time (tokens/s)": round(len(prompts) * _NEW_TOKENS / alone),
            "eight at once (tokens/s)": round(len(prompts) * _NEW_TOKENS / together),
            "gain": round(alone / together, 2),
        }
    long = (tokenizer.encode(_PROMPTS[0]) * 256)[:256]
    pipeline = open_pipeline(theirs, 256 + 128, 1, {})
    first, whole = (
        statistics.median(seconds(lambda n=count: greedy_tokens(pipeline, [long], n)) for _ in range(1 + _ROUNDS))
        for count in (1, 128)
    )
    results["OpenVINO GenAI"] |= {
        "prefill of 256 (tokens/s)": round(256 / first),
        "decode after it (tokens/s)": round(127 / (whole - first)),
    }
    steps = []
    Batcher(model, lambda pool: steps.append((sum(len(held.tokens) for held in pool.live), pool.in_use))).answer(
        tokenizer, prompts, sampling
    )
    for tokens, blocks in [*steps[::16], steps[-1]]:
        results["pteline"][f"blocks of {model.allocator.block_size} for {tokens} tokens"] = blocks
    return results


def main() -> None:
    given = parsed(new_folder_parser(__doc__, is_cold=False))
    quickly = [f"--set=targets.{name}.effort=fast" for name in ("cpu", "openvino")]  # the files run as fast
    cost_of([*PTELINE, "run", CONFIG.with_name("paged.yaml"), "--workspace", given.workspace, *quickly], given.folder)
    releases = given.workspace / "releases/smollm2-135m-paged"
    report(throughputs(*(find_bundle(releases / name).folder for name in ("cpu", "openvino"))), given.folder)


if __name__ == "__main__":
    main()
