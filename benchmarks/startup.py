"""A rerun with nothing to do beside an empty Prefect flow, and how soon help and a config error come."""

import statistics
import subprocess
import sys
import time
from os import environ

from measuring import CONFIG, PTELINE, cost_of, new_folder_parser, parsed, report

_ROUNDS = 5
_EMPTY_FLOW = "from prefect import flow; flow(lambda: None, name='empty')()"


def main() -> None:
    given = parsed(new_folder_parser(__doc__, is_cold=False))
    run = [*PTELINE, "run", CONFIG, "--target", "cpu", "--workspace", given.workspace]
    cost_of(run, given.folder)
    commands = {
        "a rerun with nothing to do": (run, 0),
        "an empty Prefect flow": ([sys.executable, "-c", _EMPTY_FLOW], 0),
        "--help": ([*PTELINE, "--help"], 0),
        "a config error": ([*run, "--set", "targets.cpu.max_seq_length=512"], 2),
    }
    settings = {"PREFECT_HOME": str(given.folder / "prefect"), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    settings["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "120"  # a slow core needs more than Prefect's 20
    environment = environ | settings | {"DO_NOT_TRACK": "1", "NO_PROXY": "127.0.0.1"}
    times = {name: [] for name in commands}
    for _ in range(1 + _ROUNDS):  # the first one creates Prefect's database
        for name, (command, code) in commands.items():
            started = time.perf_counter()
            finished = subprocess.run(command, cwd=given.folder, env=environment, capture_output=True, check=False)
            times[name].append(time.perf_counter() - started)
            assert finished.returncode == code, finished.stderr
    report({"seconds": {name: round(statistics.median(each[1:]), 2) for name, each in times.items()}}, given.folder)


if __name__ == "__main__":
    main()
