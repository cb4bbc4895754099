"""One config at several sizes: each stage's time, memory and disk, beside what `plan` predicted. Needs Linux."""

import contextlib
import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import psutil

from measuring import CONFIG, PTELINE, cost_of, new_folder_parser, parsed, report
from pteline.cache.step import STAGES
from pteline.checkpoint.source import fetch
from pteline.errors import GateError
from random_checkpoint import SHAPES, write_random

_RANDOM_SETTINGS = ["max_memory=16GB", "targets.cpu.effort=draft", "targets.cpu.max_seq_len=512"]


class StageCosts:
    """A step's process writes to a log that is named after its stage and target."""

    def __init__(self) -> None:
        self.seconds, self.memory, self._seen = Counter(), Counter(), {}

    def watch(self, root: psutil.Process) -> None:
        now = Counter()
        with contextlib.suppress(psutil.Error):
            for process in root.children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    stage, _, rest = Path(f"/proc/{process.pid}/fd/2").readlink().stem.partition("-")
                    name = stage if stage == "calibrate" else f"{stage} {rest.partition('-')[0]}"
                    used = sum(process.cpu_times()[:2])
                    self.seconds[name] += used - self._seen.get(process.pid, 0)
                    self._seen[process.pid] = used
                    now[name] = max(now[name], process.memory_full_info().pss)
        self.memory |= now


def measure(size: str, targets: list[str], folder: Path) -> dict:
    if size in SHAPES:
        settings = [f"model.source={write_random(size, folder / 'checkpoint')}", *_RANDOM_SETTINGS]
    else:
        fetch(model := f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        settings = [f"model.source={model}"]
    arguments = [CONFIG.with_name("smollm2-1.7b.yaml"), *(f"--set={each}" for each in settings), "--json"]
    arguments += ["--workspace", folder / "workspace", *(f"--target={name}" for name in targets)]
    plan, on_one_core = (
        json.loads(subprocess.check_output([*prefix, *PTELINE, "plan", *arguments]))["targets"]
        for prefix in ([], ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))])
    )
    costs = StageCosts()
    figures = cost_of([*PTELINE, "run", *arguments], folder, watch=costs.watch, exit_codes=(0, GateError.exit_code))
    figures["planned memory (GB)"] = round(max(target["peak_memory_bytes"] for target in plan.values()) / 1e9, 2)
    for name in (name for name in costs.seconds if name.split()[0] in STAGES):
        figures[f"{name}: CPU s, GB"] = f"{costs.seconds[name]:.0f}, {costs.memory[name] / 1e9:.1f}"
    for name, target in json.loads((folder / "out").read_text())["targets"].items():
        metrics = target["metrics"]
        figures[f"{name}: MB, and planned"] = f"{metrics['size_bytes'] / 1e6:.1f}, {plan[name]['file_bytes'] / 1e6:.1f}"
        figures[f"{name}: planned quantize (CPU s)"] = on_one_core[name]["quantize_seconds"][plan[name]["effort"]]
        figures[f"{name}: KL"] = f"{metrics['kl']:.3f}, {target['status']}"
    files = {path.stat().st_ino: path.stat().st_size for path in (folder / "workspace").rglob("*") if path.is_file()}
    return figures | {"disk (GB)": round(sum(files.values()) / 1e9, 2)}


def main() -> None:
    parser = new_folder_parser(__doc__)
    parser.add_argument("--sizes", default="135M,360M,1.7B", help=f"of SmolLM2; or random drafts: {', '.join(SHAPES)}")
    parser.add_argument("--target", action="append", default=[], help="cpu or sm8650; both if not given")
    given = parsed(parser)
    report({size: measure(size, given.target, given.folder / size) for size in given.sizes.split(",")}, given.folder)


if __name__ == "__main__":
    main()
