import gc
import json
import os
import shutil
import signal

import pytest
from filelock import FileLock
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("PREFECT_", "PTELINE_", "QNN_"))]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", DVC_NO_ANALYTICS="1", DO_NOT_TRACK="1")
# A shell starts background jobs with SIGINT ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(200_000, 20, 20)  # as in pteline's own workers, where it saves a third of the compiler's time
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

from project import CONFIG, Project  # noqa: E402
from tiny import save_tiny  # noqa: E402

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Builds a folder once for all of the run's workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def make(name, build):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                folder.mkdir()  # fails at once if an earlier attempt did
                build(folder)
                done.touch()
        return folder

    return make


@pytest.fixture
def checkpoint(made_once, tmp_path):
    return shutil.copytree(made_once("checkpoint", save_tiny), tmp_path / "my project" / "checkpoint")


@pytest.fixture
def project(checkpoint):
    """A config and a checkpoint, never run."""
    (checkpoint.parent / "pteline.yaml").write_text(CONFIG)
    return Project(checkpoint.parent)


@pytest.fixture(scope="session")
def first_run(made_once):
    def build(folder):
        shutil.copytree(made_once("checkpoint", save_tiny), folder / "checkpoint")
        (folder / "pteline.yaml").write_text(CONFIG)
        finished = Project(folder).call("run", "pteline.yaml", "--json")
        (folder / "printed.json").write_text(json.dumps({"stdout": finished.stdout, "stderr": finished.stderr}))

    return Project(made_once("published", build))


@pytest.fixture
def published(first_run, tmp_path):
    """A copy, in another place, of a project that has been run once."""
    return Project(shutil.copytree(first_run.folder, tmp_path / "my copy"))
