"""Timing a command and everything that it starts, and printing results side by side."""

import argparse
import contextlib
import json
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Path(__file__).absolute().parents[1] / "configs" / "smollm2-135m.yaml"
PTELINE = [sys.executable, "-m", "pteline"]
_SAMPLE_SECONDS = 1.0


def new_folder_parser(description: str, needs_text: bool = False, is_cold: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="a new folder for the files and logs")
    parser.add_argument("--text", type=Path, required=needs_text, help="WikiText-2's test split, to score accuracy on")
    if not is_cold:
        parser.add_argument("--workspace", type=os.path.abspath, help="one with finished steps, to save time")
    return parser


def parsed(parser: argparse.ArgumentParser) -> argparse.Namespace:
    given = parser.parse_args()
    if given.text and not given.text.is_file():
        parser.error(f"{given.text} is not a file")
    if given.folder.exists():
        parser.error(f"{given.folder} exists, and the run must be cold; name a new folder")
    given.folder = given.folder.absolute()
    given.folder.mkdir(parents=True)
    given.workspace = Path(getattr(given, "workspace", None) or given.folder / "workspace")
    return given


def cost_of(
    command: list,
    folder: Path,
    environment: dict[str, str] | None = None,
    watch: Callable = lambda process: None,
    exit_codes: tuple[int, ...] = (0,),
) -> dict[str, float]:
    """Wall time, CPU time, and the peak of all its processes' memory together (PSS). Output goes to `folder`."""
    folder.mkdir(exist_ok=True)
    # ExecuTorch looks for flatc on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | (environment or {})
    cpu, started, peak = _cpu_of_children(), time.monotonic(), 0
    with (folder / "log").open("wb") as log, (folder / "out").open("wb") as out:
        process = psutil.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=out, stderr=log)
    while process.poll() is None:
        before, peak = time.process_time(), max(peak, _memory_of_tree(process))
        watch(process)
        time.sleep(
            max(_SAMPLE_SECONDS, 30 * (time.process_time() - before))
        )  # reading gigabytes of page tables is slow
    if process.returncode not in exit_codes:
        sys.exit(f"{command} failed; see {folder / 'log'}")
    return {
        "wall time (s)": round(time.monotonic() - started),
        "CPU time (s)": round(_cpu_of_children() - cpu),
        "peak memory (GB)": round(peak / 1e9, 2),
    }


def run_command(target: str, workspace: Path, model: str = MODEL, **keys: object) -> list:
    """Of the shipped config, with these keys of its target changed."""
    settings = [f"model.source={model}", *(f"targets.{target}.{key}={value}" for key, value in keys.items())]
    options = [*(f"--set={each}" for each in settings), f"--target={target}", f"--workspace={workspace}", "--json"]
    return [*PTELINE, "run", CONFIG, *options]


def cold_run(target: str, folder: Path, model: str = MODEL, **keys: object) -> tuple[dict[str, float], Path]:
    """Return its cost, and its bundle."""
    cost = cost_of(run_command(target, folder / "workspace", model, **keys), folder)
    summary = json.loads((folder / "out").read_text())["targets"][target]
    lowering = sum(summary["stages"][stage]["seconds"] for stage in ("shard", "lower"))
    return cost | {"shard and lower, all steps summed (s)": round(lowering)}, Path(summary["bundle"])


def accuracy_of(file: Path, text: Path, model: str = MODEL) -> dict[str, float]:
    command = [*PTELINE, "eval", str(file), "--model", model, "--text", str(text), "--json"]
    score = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {name: round(score[name], 5) for name in ("kl", "kl_standard_error", "perplexity", "top1")}


def report(results: dict[str, dict], folder: Path) -> None:
    """Print a table, and keep it in `folder/results.json`."""
    versions = {name: metadata.version(name) for name in ("pteline", "executorch", "torch")}
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    content = {"machine": machine, "versions": versions, "results": results}
    (folder / "results.json").write_text(json.dumps(content, indent=2))
    print(f"{machine}; {versions}\n\n| | {' | '.join(results)} |\n|---|{'---|' * len(results)}")
    for row in dict.fromkeys(name for figures in results.values() for name in figures):
        print(f"| {row} | {' | '.join(str(figures.get(row, '')) for figures in results.values())} |", flush=True)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of_tree(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total
