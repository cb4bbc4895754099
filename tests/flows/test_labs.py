"""A real Prefect server, and two real workers in their own processes and folders. The phones are stand-ins."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock
from uuid import uuid4

import psutil

from bench import QUICK_ANSWER, Bench, quick_order, working
from project import finish, serving, wait_until

DISPATCH = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pteline.device.orders import Order
from pteline.flows.dispatch import dispatch
order, files, store, count = json.load(sys.stdin)
send = lambda _: dispatch(Order(**order), {digest: Path(at) for digest, at in files.items()}, store).model_dump()
with ThreadPoolExecutor(count) as pool:
    print(json.dumps(list(pool.map(send, range(count)))))
"""
# A second runner on one phone would find the first one's process alive.
WATCHFUL = """pid=$(cat "$DEVICE/last" 2>/dev/null) && readlink "/proc/$pid/cwd" >> "$DEVICE/overlaps"
echo $$ > "$DEVICE/last"
"""


def send(folder, store, count=1):
    order, files = quick_order(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", DISPATCH], **pipes)
    process.stdin.write(json.dumps([order.model_dump(), {d: str(at) for d, at in files.items()}, store, count]))
    process.stdin.close()
    return lambda: json.load(process.stdout)


def test_two_labs_share_the_work_and_survive_each_other(published, bucket, tmp_path, monkeypatch):
    north, south = Bench(tmp_path / "north"), Bench(tmp_path / "south")
    phones = {"N1": north.plug("N1"), "S1": south.plug("S1", soc="SM8550")}
    with serving(published) as server, contextlib.ExitStack() as stack:
        monkeypatch.setenv("PREFECT_API_URL", f"{server.base_url}/api")
        monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
        workers = {
            "N1": stack.enter_context(working(north, "north", lease=20)),
            "S1": stack.enter_context(working(south, "south", lease=20)),
        }
        labs = published.json("lab", "list")["labs"]
        assert [(lab["name"], lab["online"], lab["devices"][0]["soc"]) for lab in labs] == [
            ("north", True, "SM8650"),
            ("south", True, "SM8550"),
        ]

        # A run goes to the SoC that it asks for, through S3.
        keys = ("--set", f"publish.remote={bucket.address}", "--set", "targets.cpu.benchmark.repeats=1")
        target = published.run(*keys, "--set", "targets.cpu.device=sm8550")
        assert (target["device"]["outcome"], target["device"]["device"]["lab"]) == ("measured", "south")
        report = Path(target["report"]).read_text()
        assert "S1 in the lab south (&lt;b&gt;Stand-in" in report and "31.2 (31.2 to 31.2)" in report
        assert not north.calls("push") and ".labs" not in str(bucket.client.list_objects_v2(Bucket=bucket.bucket))
        for worker in workers.values():
            process = psutil.Process(worker.pid)
            assert not [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert not [mapped for mapped in process.memory_maps() if "torch" in mapped.path]

        # Nothing has this one.
        absent = ("--set", "targets.cpu.device={soc: SM8750, timeout: 1}", "--set", "validation.require_device=true")
        target = published.stage("publish", *keys, *absent, expect=3)
        assert (target["cause"], target["device"]["outcome"]) == ("no_device", "not_run")
        assert "its SoC is SM8650, not SM8750" in target["error"]["message"]
        assert '<td>the .pte on a device</td><td class="not run">not run' in Path(target["report"]).read_text()

        # Twenty at once.
        for bench, serial in ((north, "N1"), (south, "S1")):
            bench.plug(serial, first=f"{WATCHFUL}sleep 0.3; {QUICK_ANSWER}")
        reports = send(tmp_path, bucket.address, 20)()
        assert [(report["outcome"], report["earlier_failures"]) for report in reports] == [("ran", [])] * 20
        assert {report["device"]["serial"] for report in reports} == set(phones)

        # Whichever worker takes the run is killed, and its runner stays on the phone.
        once = f'mkdir {tmp_path}/once 2>/dev/null && touch "$DEVICE/stuck" && exec sleep 600'
        for bench, serial in ((north, "N1"), (south, "S1")):
            bench.plug(serial, first=f"{WATCHFUL}{once}; {QUICK_ANSWER}")
        result = send(tmp_path, bucket.address)
        (victim,) = wait_until(lambda: [serial for serial, phone in phones.items() if (phone / "stuck").exists()])
        workers.pop(victim).kill()
        ((survivor, worker),) = workers.items()
        (report,) = result()
        assert (report["outcome"], report["device"]["serial"]) == ("ran", survivor)
        assert f"{victim} in the lab" in report["earlier_failures"][0]
        orphan = psutil.Process(int((phones[victim] / "last").read_text()))

        # The other lab gets that phone, as Z9, and stops the runner. Its own phone, which it tries first, has broken.
        bench = north if survivor == "N1" else south
        (bench.folder / "Z9").symlink_to(phones[victim])
        bench.plug(survivor, push="cut")
        for pushed in (phones[survivor] / "tmp" / "pteline" / "files").iterdir():
            pushed.unlink()
        wait_until(lambda: time.sleep(0.5) or '"Z9"' in server.post("/api/variables/filter").text)
        (report,) = send(tmp_path, bucket.address)()
        assert (report["outcome"], report["device"]["serial"]) == ("ran", "Z9")
        assert ["arrived damaged" in failure for failure in report["earlier_failures"]] == [True]
        assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
        assert [(phone / "overlaps").read_text() for phone in phones.values()] == ["", ""]

        worker.send_signal(signal.SIGINT)
        finish(worker)


def test_a_holder_that_cannot_renew_its_lease_stops():
    from pteline.flows.leases import Hold, Lease  # not at the top, where every worker would import Prefect

    cut_off = mock.Mock(**{"request.side_effect": ConnectionError})
    hold = Hold(cut_off, uuid4(), Lease(identity="A1", lab="north", run=uuid4(), seconds=0.5), time.monotonic())
    with hold.kept(lambda: True):
        assert wait_until(hold.is_set, seconds=60)


def test_with_no_server_a_release_says_that_it_was_not_run(published):
    target = published.stage("publish", "--set", "targets.cpu.device=SM8650")
    assert (target["status"], target["device"]["outcome"]) == ("published", "not_run")
    assert "PREFECT_API_URL names none" in target["warnings"][0] and "Not run: " in Path(target["report"]).read_text()
    assert published.plan("--set", "targets.cpu.device=SM8650")["stages"]["validate"]["reasons"] == [
        "no device has run it"
    ]
    assert (
        "PREFECT_API_URL" in published.call("tune", "pteline.yaml", "--set", "targets.cpu.device=any", expect=2).stderr
    )
