import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from project import Project, wait_until
from pteline.errors import CrashError, DeadlineError, DiskFullError, InputError, OutOfMemoryError, PtelineError
from pteline.process.child import Call, run_in_child

JOBS = """
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
from pteline.errors import InputError
from pteline.process.progress import report_progress

def double(number: int):
    print("noise")
    os.system("echo native noise")
    report_progress(1, 2)
    held = b"x" * 200_000_000
    return 2 * number

def segfault(): ctypes.string_at(0)
def killed(): os.kill(os.getpid(), signal.SIGKILL)
def allocate(): raise MemoryError
def bad_input(): raise InputError("fix this")
def disk_full(): raise OSError(28, "No space left on device")
def bug(): return 1 / 0

def hang(scratch: Path):
    scratch.mkdir()
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (scratch / "half").write_text("written")
    (scratch.parent / "pids.tmp").write_text(f"{os.getpid()} {helper.pid}")
    (scratch.parent / "pids.tmp").rename(scratch.parent / "pids")
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock, as native code does
"""
PARENT = """
from pathlib import Path
from pteline.process.child import Call, run_in_child
scratch = Path("scratch").absolute()
run_in_child(Call("job", "jobs:hang", {"scratch": scratch}, Path("log"), 600, [scratch], {"PYTHONPATH": "."}))
"""


@pytest.fixture
def call(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)

    def make(name, deadline=600, **arguments):
        environment = {"PYTHONPATH": str(tmp_path)}
        return Call("job", f"jobs:{name}", arguments, tmp_path / "log", deadline, [tmp_path / "scratch"], environment)

    return make


def assert_nothing_is_left(folder: Path):
    def is_running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_running, (folder / "pids").read_text().split())), seconds=60)
    assert not (folder / "scratch").exists()


def test_result_progress_and_memory_come_back_and_noise_goes_to_the_log(call, tmp_path, capfd):
    messages = []
    finished = run_in_child(call("double", number="21"), messages.append)
    assert finished.result == 42
    assert 200e6 < finished.peak_rss_bytes < 400e6
    assert {"done": 1, "total": 2} in messages
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["native noise", "noise"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        ("segfault", CrashError, r"job crashed \(SIGSEGV\)"),
        ("killed", OutOfMemoryError, "memory ran out"),
        ("allocate", OutOfMemoryError, "Out of memory"),
        ("bad_input", InputError, "^job: fix this$"),
        ("disk_full", DiskFullError, "disk is full"),
        ("bug", PtelineError, r"ZeroDivisionError.*\(see .*log\)"),
    ],
)
def test_each_way_to_die_has_a_name(job, error, message, call):
    with pytest.raises(error, match=message):
        run_in_child(call(job))


def test_a_deadline_stops_a_job(call, tmp_path):
    with pytest.raises(DeadlineError, match="step_timeout_minutes"):
        run_in_child(call("hang", deadline=1, scratch=tmp_path / "scratch"))
    assert not (tmp_path / "scratch").exists()


def test_cancelling_ends_a_job_stuck_in_native_code_and_what_it_started(call, tmp_path):
    cancelled = threading.Event()
    threading.Thread(target=lambda: wait_until((tmp_path / "pids").exists) and cancelled.set()).start()
    with pytest.raises(PtelineError, match="cancelled"):
        run_in_child(call("hang", scratch=tmp_path / "scratch"), cancelled=cancelled)
    assert_nothing_is_left(tmp_path)


@pytest.mark.usefixtures("call")
def test_nothing_outlives_a_parent_killed_with_sigkill(tmp_path):
    with Project(tmp_path).start("-c", PARENT, program=sys.executable) as parent:
        wait_until((tmp_path / "pids").exists)
        parent.kill()
    assert_nothing_is_left(tmp_path)


def test_the_faster_matrix_products_keep_float32s_precision():
    code = """
import torch
from pteline.process.shortcuts import take_shortcuts
take_shortcuts()
x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
print(float(((x @ x).double() - x.double() @ x.double()).abs().max()))
"""
    environment = {name: value for name, value in os.environ.items() if "MAX" not in name}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) < 1e-3  # bfloat16 gives 0.2
