"""A lab's folder, with stand-in phones."""

import contextlib
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from shlex import join, quote

import pytest

from project import Project
from pteline.backends.qnn.sdk import find_sdk
from pteline.device.options import DeviceChoice
from pteline.device.orders import DevicePrompt, File, Order
from pteline.lab.config import load_lab
from pteline.store.bundle import Runner

TESTS = Path(__file__).parent
_REAL_RUNNER = os.getenv("TEST_QNN_RUNNER")
QNN_RUNNERS = [
    "stand-in",
    pytest.param("real", marks=pytest.mark.skipif(not _REAL_RUNNER, reason="no TEST_QNN_RUNNER")),
]
TEXT_RUNNER = Runner(name="TextLLMRunner", release="1.5", command="", flags={"num_bos": "0"})
NPU_RUNNER = Runner(name="qnn_llama_runner", release="1.5", command="", soc="SM8650", architecture=75)
# For tests of what surrounds a run: it echoes its prompt as llama_main does, and executes nothing.
QUICK_ANSWER = r"""cat prompt-*; printf ' there\nPyTorchObserver {"prompt_tokens":2,"generated_tokens":4,
"model_load_start_ms":0,"model_load_end_ms":70,"inference_start_ms":100,"prompt_eval_end_ms":120,
"inference_end_ms":%s}\n' "$(date +%s%N)"; exit""".replace(",\n", ",")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def launcher(name, kind="stand-in"):
    """The shell lines that start a runner with the script's arguments."""
    if kind == "stand-in" or name != "qnn_llama_runner":
        return f'unset LD_LIBRARY_PATH\nexec {join([sys.executable, str(TESTS / "stand_in_runners.py"), name])} "$@"'
    wheel = Path(find_spec("executorch").submodule_search_locations[0])
    libraries = os.pathsep.join(
        filter(None, [str(find_sdk().folder), str(wheel / "lib"), os.getenv("LD_LIBRARY_PATH")])
    )
    return (
        'for word; do shift; [ "$word" = --shared_buffer ] || set -- "$@" "$word"; done  # it crashes off Android\n'
        f'LD_LIBRARY_PATH={quote(libraries)} exec {quote(str(Path(_REAL_RUNNER).absolute()))} "$@"'
    )


class Bench:
    def __init__(self, folder, sdk="2.49.0.260101000000", qnn_runner="stand-in"):
        self.folder, python = folder, quote(sys.executable)
        script(folder / "adb", f'exec {python} -S {quote(str(TESTS / "stand_in_adb.py"))} {quote(str(folder))} "$@"')
        pushed = "ls libQnnHtp.so libQnnSystem.so libQnnHtpV75Stub.so libQnnHtpV75Skel.so libqnn_executorch_backend.so"
        for name, first in (("llama_main", ""), ("qnn_llama_runner", f"{pushed} > /dev/null || exit 1")):
            script(folder / "built" / name, f'. "$DEVICE/first"\n{first}\n{launcher(name, qnn_runner)}')
        libraries = [f"aarch64-android/libQnn{name}.so" for name in ("Htp", "System", "HtpPrepare", "HtpV75Stub")]
        for name in [*libraries, "hexagon-v75/unsigned/libQnnHtpV75Skel.so"]:
            script(folder / "sdk" / "lib" / name, f"# {name} v{sdk}")
        script(folder / "built" / "backend.so", "")

    def plug(self, serial="A1", soc="SM8650", state="device", first="", **faults):
        """`first` is what its runners do before they start."""
        folder = self.folder / serial
        properties = {"ro.soc.model": soc, "ro.product.model": "<b>Stand-in</b>", "ro.serialno": serial}
        script(folder / "bin" / "getprop", "\n".join(f"echo '[{key}]: [{value}]'" for key, value in properties.items()))
        script(folder / "bin" / "dumpsys", "echo '  temperature: 312'")
        (folder / "first").write_text(first)
        (folder / "next").write_text(json.dumps({"state": state, **faults}))
        (folder / "next").replace(folder / "device.json")
        return folder

    def config(self, name="bench", android=None, **keys):
        paths = {"llama_main": "built/llama_main", "qnn_llama_runner": "built/qnn_llama_runner", "qnn_sdk": "sdk"}
        android = {"adb": "./adb", "qnn_backend": "built/backend.so", **paths, **(android or {})}
        (self.folder / "lab.yaml").write_text(json.dumps({"name": name, "android": android, **keys}))
        return load_lab(self.folder / "lab.yaml")

    def calls(self, command):
        return [
            words for words in map(json.loads, (self.folder / "calls").read_text().splitlines()) if command in words
        ]


def order_of(model, tokenizer, **changes):
    """With its files by digest."""
    files = {path: File.of(path) for path in (model, tokenizer)}
    defaults = {"title": "test", "choice": DeviceChoice(), "runner": TEXT_RUNNER, "tools": {}, "new_tokens": 8}
    defaults |= {"prompts": [DevicePrompt(text="Hi", tokens=[1, 2], is_timed=True)], "repeats": 1}
    order = Order(models={"model": files[model]}, tokenizer=files[tokenizer], **defaults | changes)
    return order, {file.digest: path for path, file in files.items()}


def quick_order(folder, **changes):
    (folder / "model").write_bytes(b"weights" * 1000)
    (folder / "tokenizer").write_text("{}")
    return order_of(folder / "model", folder / "tokenizer", **changes)


@contextlib.contextmanager
def working(bench, name, **keys):
    bench.config(name, **keys)
    worker = Project(bench.folder).start("lab", "lab.yaml", "--json", cold=True)
    try:
        while (line := worker.stdout.readline()) != "}\n":
            assert line, worker.stderr.read()
        yield worker
    finally:
        worker.kill()
