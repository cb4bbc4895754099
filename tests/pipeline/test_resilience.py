"""Kills, crashes, rivals and full disks."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from pydantic_core import to_jsonable_python

from project import STAGES, finish, reused, sampled, wait_until
from pteline.build import build
from pteline.errors import InputError
from pteline.stages.in_order import list_steps
from pteline.store.garbage import collect_garbage
from pteline.store.workspace import Workspace
from tiny import edit_tensors


def start_and_reach(project, log, *arguments, command=("run",), cold=False):
    """Start a run, and return once the step with this log has begun."""
    before = set(project.workspace.glob(f"logs/*/{log}.log"))
    process = project.start(*command, "pteline.yaml", "--json", *arguments, cold=cold)
    wait_until(lambda: set(project.workspace.glob(f"logs/*/{log}.log")) - before or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def assert_clean(project, but_for=None):
    wait_until(lambda: not project.processes(), seconds=60)
    store = Workspace(project.workspace).artifacts
    assert all(store.find(key) for key in store.keys())  # noqa: SIM118
    left = [*project.workspace.glob("scratch/*"), *project.workspace.rglob(".partial-*")]
    assert not [path for path in left if path.parent != but_for]


def test_a_run_killed_in_any_stage_leaves_nothing_and_resumes(project):
    steps = ["prefect-server", "calibrate-*", "quantize-cpu", "shard-cpu-*", "lower-cpu-part-2", "lower-cpu-assembly"]
    # Float weights would not wait for calibrate, and so could be ready before their turn to be killed.
    recipe = ("--set", "targets.cpu.quantization=8da8w", "--set", "targets.cpu.effort=draft")
    for log in [*steps, "validate-cpu-ladder", "publish-cpu"]:
        # Prefect takes long to start, so it is there for only some of the kills.
        command = ("run", "--jobs", "1") if log in (*steps[:2], "publish-cpu") else ("stage", "publish")
        with start_and_reach(project, log, *recipe, command=command) as process:
            process.kill()
        # The kill may cut a write to the release store, whose next writer removes the piece.
        assert_clean(project, but_for=project.workspace / "releases/tiny/cpu" if log == "publish-cpu" else None)
    target = project.run(*recipe)
    assert_clean(project)
    assert target["status"] == "published"
    assert reused(target)[:5] == STAGES[:5]
    assert target["metrics"]["kl"] < 0.005
    # The last kill in lower came after both shards had finished.
    runs = sorted(project.workspace.glob("logs/*"))
    assert [len(list(run.glob("lower-cpu-part-*"))) for run in runs[-3:]] == [0, 0, 0]


@pytest.mark.parametrize(
    ("death", "kind"),
    sampled([(signal.SIGSEGV, "crash"), (signal.SIGKILL, "out_of_memory")], (signal.SIGSEGV, "crash")),
)
def test_a_worker_that_dies_is_a_named_error(death, kind, published):
    process = start_and_reach(published, "lower-cpu-assembly", "--set", "targets.cpu.max_seq_len=96")
    wait_until(published.worker).send_signal(death)
    target = json.loads(finish(process, expect=1).stdout)["targets"]["cpu"]
    assert (target["status"], target["cause"], target["error"]["kind"]) == ("failed", "lower", kind)
    assert list(target["stages"]) == STAGES
    assert_clean(published)


def test_an_interrupt_stops_everything(published):
    process = start_and_reach(published, "lower-cpu-assembly", "--set", "targets.cpu.max_seq_len=96", cold=True)
    worker = wait_until(published.worker)
    worker.suspend()  # so that the run can end only by killing it
    process.send_signal(signal.SIGINT)
    assert finish(process, expect=1).stderr.count("Interrupted") == 1
    assert_clean(published)
    assert not psutil.pid_exists(worker.pid)


def test_a_thread_that_never_ends_does_not_outlast_an_interrupt(project):
    script = """
import signal, threading
from pteline.cli.interrupts import Terminal, end_soon_after_an_interrupt
end_soon_after_an_interrupt(Terminal(as_json=True))
threading.Thread(target=threading.Event().wait).start()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    pass
"""
    assert "Interrupted" in project.call("-c", script, program="python", expect=1, timeout=120).stdout


def test_a_step_that_passes_its_deadline_is_a_named_error(project):
    error = project.stage("calibrate", "--set", "step_timeout_minutes=0.001", expect=1)["error"]
    assert error["kind"] == "deadline"
    assert_clean(project)


def test_two_runs_at_once_both_succeed_and_share_the_work(published):
    shutil.rmtree(published.workspace / "prefect")  # both will want to create the database
    arguments = ("run", "pteline.yaml", "--json", "--set", "targets.cpu.prefill_ar_len=8")
    processes = [published.start(*arguments), published.start(*arguments)]
    targets = [json.loads(finish(process).stdout)["targets"]["cpu"] for process in processes]
    assert [target["version"] for target in targets] == [2, 2]
    assert sorted(target["stages"]["lower"]["cached"] for target in targets) == [False, True]
    assert_clean(published)


@pytest.fixture
def small_disk(published, tmp_path):
    """Moves the workspace to a file system of 64 MB."""
    saved = published.workspace.rename(tmp_path / "saved")
    published.workspace.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", published.workspace]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    shutil.copytree(saved, published.workspace, dirs_exist_ok=True)
    yield published
    subprocess.run(["umount", "--lazy", published.workspace], check=True)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(small_disk):
    project, longer = small_disk, ("--set", "targets.cpu.max_seq_len=96")
    kept = Workspace(project.workspace).artifacts.keys()
    process = start_and_reach(project, "lower-cpu-assembly", *longer)
    filler = project.workspace / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(70_000_000))
    assert json.loads(finish(process, expect=1).stdout)["targets"]["cpu"]["error"]["kind"] == "disk_full"
    assert "disk is too full" in project.call("run", "pteline.yaml", *longer, expect=1).stderr
    assert_clean(project)
    assert set(kept) <= set(Workspace(project.workspace).artifacts.keys())
    filler.unlink()
    assert reused(project.run()) == STAGES


@pytest.mark.parametrize("swapped", ["before", "midway", "and put back"])
def test_no_block_that_other_weights_went_into_is_resumed(swapped, project, monkeypatch):
    request, weights = project.request(), project.folder / "checkpoint" / "model.safetensors"
    artifacts = {"statistics": project.build_here("calibrate statistics")["calibrate statistics"]}
    (step,) = (result.step for result in list_steps(request) if result.step.stage == "quantize")
    arguments, right, unfinished = (
        to_jsonable_python(step.job.settings | artifacts),
        weights.read_bytes(),
        project.folder / "u",
    )

    def quantize(key, folder):
        return build(step.functions[0], arguments, project.folder / "store", key, project.folder / key, folder)

    def swap():
        (other := weights.with_name("other")).write_bytes(right)
        edit_tensors(other, lambda tensors: [tensor.mul_(1.5) for tensor in tensors.values()])
        other.replace(weights)

    def after_a_block(done, total):
        if done == 1 and swapped != "before":
            swap()
        if done == 1 and swapped == "and put back":
            weights.write_bytes(right)
        if done == 3:
            raise KeyboardInterrupt

    clean = quantize("clean", None)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed during the run"):
        patch.setattr("pteline.quant.quantizer.report_progress", after_a_block)
        swap() if swapped == "before" else None
        quantize("failed", unfinished)
    weights.write_bytes(right)
    assert len(list(unfinished.glob("*.safetensors"))) == (swapped != "before")
    assert quantize("again", unfinished) == clean


def test_a_workspace_in_the_users_folder_loses_none_of_their_files(tmp_path):
    workspace = Workspace(tmp_path)
    with workspace.in_use():
        (left := workspace.scratch / ("a" * 32)).mkdir(parents=True)
    names = ["scratch/notes.txt", "scratch/old/a", "artifacts/run1/a", "unfinished/a", "locks/a.lock"]
    mine = [tmp_path / name for name in (*names, *(f"logs/{year}/a" for year in range(2000, 2020)))]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with workspace.in_use():
        assert not left.exists()
    collect_garbage(workspace, everything=True, dry_run=False)
    assert all(path.exists() for path in mine)
