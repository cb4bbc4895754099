import contextlib
import gc
import json
import os
import shutil
import signal
import sys
import uuid
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

for name in [name for name in os.environ if name.startswith(("PREFECT_", "PTELINE_", "QNN_", "AWS_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", DVC_NO_ANALYTICS="1", DO_NOT_TRACK="1", OPENVINO_TELEMETRY_OPTOUT="1"
)
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", OV_CPU_MAX_ISA="AVX2")  # OpenVINO then computes in float32 anywhere
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_DEFAULT_REGION="us-east-1")
os.environ.update(dict.fromkeys(["NO_PROXY", "no_proxy"], f"127.0.0.1,{os.environ.get('NO_PROXY', '')}"))
# A shell starts background jobs with SIGINT ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(200_000, 20, 20)  # as in pteline's own workers, where it saves a third of the compiler's time
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import command_server  # noqa: E402
import s3_server  # noqa: E402
from bundles import S3Remote  # noqa: E402
from project import AUTHOR, CONFIG, Project, share_stamps  # noqa: E402
from pteline.runtime.kernels import limit_threads  # noqa: E402
from pteline.store import s3  # noqa: E402
from tiny import save_tiny  # noqa: E402

if os.environ.get("OMP_NUM_THREADS") == "1":  # the runtime's threads spin while another worker has their core
    limit_threads(1)
os.environ.update(AUTHOR)
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One command server serves all workers. Real models are exported by the installed command, with nothing shared."""
    if config.option.markexpr == "real" or sys.platform != "linux":
        return
    if "PYTEST_XDIST_WORKER" not in os.environ:
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        os.environ["TEST_COMMAND_FOLDER"] = stack.enter_context(command_server.serving())


@pytest.fixture(scope="session", autouse=True)
def _shared_stamps():
    if folder := os.environ.get("TEST_COMMAND_FOLDER"):
        share_stamps(Path(folder))


def pytest_collection_modifyitems(items):
    # OpenVINO crashes in a process that has loaded Qualcomm's libraries before it.
    items.sort(key=lambda item: "openvino" not in item.nodeid)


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
def real_workspace(made_once, monkeypatch):
    """One for all real models, so that they are calibrated and quantized once. TEST_WORKSPACE keeps it for a rerun."""
    folder = os.environ.get("TEST_WORKSPACE") or made_once("real", lambda folder: None)
    monkeypatch.setenv("PTELINE_WORKSPACE", str(folder))


@pytest.fixture(scope="session", autouse=True)
def _dvc_state(tmp_path_factory):
    os.environ["DVC_SITE_CACHE_DIR"] = str(tmp_path_factory.mktemp("dvc"))


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """A new bucket, and the environment that leads pteline to it."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    s3._client.cache_clear()
    remote = S3Remote(s3_server.client(s3_endpoint), f"test-{uuid.uuid4().hex}")
    remote.client.create_bucket(Bucket=remote.bucket)
    return remote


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
        finished = Project(folder).call("run", "pteline.yaml", "--json", cold=True)
        (folder / "printed.json").write_text(json.dumps({"stdout": finished.stdout, "stderr": finished.stderr}))

    return Project(made_once("published", build))


@pytest.fixture
def published(first_run, tmp_path):
    """A copy, in another place, of a project that has been run once."""
    return Project(shutil.copytree(first_run.folder, tmp_path / "my copy"))
