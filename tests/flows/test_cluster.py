"""One store on S3, shared by a teammate's machine, and by a real Dask scheduler's workers."""

import contextlib
import json
import shutil

import psutil
import pytest

from project import STAGES, Project, finish, reused, wait_until
from pteline.store.artifacts import ArtifactRecord
from pteline.store.shared import SharedStore
from pteline.store.workspace import Workspace
from s3_server import free_ports

ON_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextlib.contextmanager
def dask(folder, *arguments):
    folder.mkdir()
    command = ("-c", 'exec dask "$@" > log 2>&1', "dask", *arguments, *ON_LOOPBACK)
    with Project(folder).start(*command, program="sh") as process:
        try:
            wait_until(lambda: (folder / "log").exists())
            wait_until(lambda: any(word in (folder / "log").read_text() for word in ("Scheduler at", "Registered to")))
            yield process
        finally:
            process.kill()


def logs_in(folder):
    return {path.stem for path in folder.glob(".pteline/logs/*/*.log")}


def test_two_workers_build_the_same_file_and_one_may_die(project, first_run, bucket, tmp_path):
    (port,), one, two = free_ports(), tmp_path / "one", tmp_path / "two"
    address = f"tcp://127.0.0.1:{port}"
    arguments = ("run", "pteline.yaml", "--set", f"cache.remote={bucket.address}", "--set", f"dask={address}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask(tmp_path / "scheduler", "scheduler", "--port", port))
        worker = ("worker", address, "--nthreads", 1, "--no-nanny")
        workers = {folder: stack.enter_context(dask(folder, *worker)) for folder in (one, two)}
        run = project.start(*arguments, "--json")

        def lowering():
            assert run.poll() is None, run.communicate()
            return next((f for f in workers if "lower-cpu-part-2" in logs_in(f)), None)

        victim = wait_until(lowering)
        workers.pop(victim).kill()
        target = json.loads(finish(run).stdout)["targets"]["cpu"]
    ((survivor, _),) = workers.items()
    assert target["status"] == "published"
    assert {"lower-cpu-part-2", "lower-cpu-assembly", "validate-cpu-ladder"} <= logs_in(survivor)
    assert not [name for name in logs_in(project.folder) if name.startswith(("calibrate", "quantize", "lower"))]
    made, expected = (next(p.releases.glob("0001-*/model.pte")).read_bytes() for p in (project, first_run))
    assert made == expected
    wait_until(lambda: not Project(one).processes() + Project(two).processes(), 60)
    assert not psutil.pid_exists(run.pid)


def test_a_teammate_reuses_finished_steps_and_rebuilds_a_damaged_one(published, project, bucket):
    shared = ("--set", f"cache.remote={bucket.address}")
    assert reused(published.stage("validate", *shared)) == STAGES[:5]  # built before there was a store
    assert [name for name, stage in project.plan(*shared)["stages"].items() if stage["cached"]] == STAGES[:4]
    assert reused(project.stage("lower", *shared)) == STAGES[:4]
    assert not logs_in(project.folder)

    shutil.rmtree(project.workspace)
    digest = published.artifact("quantize cpu").files["layers.0.safetensors"]
    bucket.put(f"files/{digest[:4]}/{digest}", b"damaged")
    assert reused(project.stage("lower", *shared)) == ["calibrate", "shard", "lower"]
    shutil.rmtree(project.workspace)
    assert reused(project.stage("quantize", *shared)) == STAGES[:2]


@pytest.mark.parametrize("name", ["../outside", "/etc/outside", ""])
def test_a_record_cannot_name_a_file_outside_its_folder(name, tmp_path):
    store = SharedStore(str(tmp_path / "shared"), Workspace(tmp_path / "workspace"))
    for key, file in (("good", "inside"), ("bad", name)):
        record = ArtifactRecord(key=key, files={file: "0" * 64})
        store.objects.write(f"artifacts/{key}.json", record.to_json().encode(), None)
    assert store.record("good") and not store.record("bad")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["dask=tcp://127.0.0.1:1"], "Set cache.remote"),
        (["dask=the cluster", "cache.remote=shared"], "scheduler's address"),
        (["dask=tcp://scheduler.invalid:8786", "cache.remote=shared"], "set PREFECT_API_URL"),
        (["max_memory=8"], "such as 8GB"),
        (["max_memory=200MB"], "Raise max_memory"),
    ],
)
def test_a_mistake_is_named_before_any_work(settings, words, project):
    finished = project.call("run", "pteline.yaml", *(part for s in settings for part in ("--set", s)), expect=2)
    assert words in " ".join(finished.stderr.split()) and not logs_in(project.folder)
