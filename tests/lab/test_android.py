"""The adb driver, against a stand-in adb."""

import json

import pytest

from bench import NPU_RUNNER, QUICK_ANSWER, Bench, quick_order, script
from pteline.device.orders import DevicePrompt, mismatch
from pteline.errors import LabError
from pteline.lab import rounds
from pteline.lab.android import run_on_phone
from pteline.lab.discovery import find_devices

NPU = {"runner": NPU_RUNNER, "tools": {"qnn_sdk": "2.49.40.260202000000"}}
NO_SKEL = "QnnDsp <E> Failed to load skel, error:"
NPU_ANSWER = f'for p in prompt-*; do printf "$p" > outputs.txt; done; {QUICK_ANSWER}'


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "bench")


def run(bench, lab=None, **changes):
    order, files = quick_order(bench.folder, **changes)
    return run_on_phone(order, files, lab or bench.config(), "A1")["model"]


def test_it_pushes_only_what_is_missing_and_leaves_no_run_behind(bench):
    phone = bench.plug(first=QUICK_ANSWER) / "tmp" / "pteline"
    lab = bench.config(android={"adb_host": "rack-3", "adb_port": 5038})
    first, second = run(bench, lab, repeats=2).readings
    assert (first.load_ms, first.ttft_ms, first.decoded, second.temperature_c) == (70, 20, 4, 31.2)
    assert bytes.fromhex(first.answer) == b" there\n"
    assert len(bench.calls("push")) == 4 and not list((phone / "runs").iterdir())
    assert bench.calls("push")[0][:7] == ["-H", "rack-3", "-P", "5038", "-s", "A1", "push"]

    run(bench)
    assert len(bench.calls("push")) == 4
    model = max((phone / "files").iterdir(), key=lambda path: path.stat().st_size)
    model.write_bytes(model.read_bytes().replace(b"w", b"W", 1))
    run(bench)
    assert len(bench.calls("push")) == 5 and model.read_bytes().startswith(b"weights")


def test_what_users_wrote_stays_text_in_the_shell(bench):
    mark = bench.folder / "was-run"
    hostile = f"'; touch {mark} #\" $(touch {mark}) `touch {mark}`\n--help"
    phone = bench.plug(first=f'printf "%s\\0" "$@" > "$DEVICE/words"; {QUICK_ANSWER}')
    runner = quick_order(bench.folder)[0].runner.model_copy(update={"flags": {"num_bos": hostile, "etdump_path": "x"}})
    assert not run(bench, runner=runner, prompts=[DevicePrompt(text=hostile, tokens=[1, 2], is_timed=True)]).failure
    assert not mark.exists() and (phone / "words").read_text().split("\0")[-2] == f"--num_bos={hostile}"


@pytest.mark.parametrize(
    ("phone", "order", "words"),
    [
        ({"state": "offline"}, {}, "device offline"),
        ({"state": "unauthorized"}, {}, "device unauthorized"),
        ({"push": "cut"}, {}, "arrived damaged"),
        ({"push": "no space"}, {}, "No space left on device"),
        ({"drops": "llama_main --"}, {}, "connection dropped"),
        ({"soc": "SM8550"}, NPU, "its SoC is SM8550, not SM8650"),
        ({}, NPU | {"tools": {"qnn_sdk": "2.51.0.1"}}, "qnn_sdk is 2.49.0.260101000000, and the file was built with"),
        ({}, NPU | {"runner": NPU_RUNNER.model_copy(update={"architecture": 79})}, "no libraries for HTP v79"),
        ({"first": QUICK_ANSWER.replace("cat prompt-*", "echo Earlier")}, {}, "not from this run"),
        ({"first": QUICK_ANSWER.replace("$(date +%s%N)", "200")}, {"repeats": 2}, "figures of an earlier run"),
        ({"first": QUICK_ANSWER.replace(':2,"', ':3,"')}, {}, "read 3 tokens of a prompt that has 2"),
        ({"first": "echo 'QnnDsp <E> Failed to load skel, error: 1008' >&2; exit 0"}, NPU, "1008: the NPU's own"),
        ({"first": f"echo '{NO_SKEL} 4000; err 14001' >&2; exit 134"}, NPU, "4000: the NPU's own"),
        ({"first": f"echo '{NO_SKEL} 1002' >&2; {NPU_ANSWER}"}, NPU, "1002: the NPU's own"),
        ({"first": "echo 'Failed to create context from binary with err 0x1388' >&2"}, NPU, "5000: .* older than the"),
        ({"first": "echo 'CANNOT LINK EXECUTABLE' >&2; exit 1"}, {}, "does not start on this device"),
    ],
)
def test_the_labs_failures_are_not_the_models(bench, phone, order, words):
    bench.plug(**{"first": QUICK_ANSWER} | phone)
    with pytest.raises(LabError, match=words):
        run(bench, **order)
    if order and "first" not in phone:
        assert not bench.calls("push")


@pytest.mark.parametrize(
    ("first", "words"),
    [
        ("echo 'Error 0x12' >&2; exit 0", "exited with 0 but gave no figures: Error 0x12"),
        (f"echo 'QNN graph failed in execution. Error 6001' >&2; seq 30000 >&2; {NPU_ANSWER}", "not execute the model"),
        ("kill -SEGV $$", "ended with status 139"),
        ("echo 'Failed to create context from binary with err 0x3ea' >&2; exit 134", "1002: the NPU has no memory"),
        ('echo "Can\'t create context from binary. Error 5010." >&2; exit 0', "5010: the NPU's driver refused"),
    ],
)
def test_the_models_failures_are_named(bench, first, words):
    bench.plug(first=first)
    assert words in run(bench, **NPU).failure


def test_a_log_that_only_grumbles_fails_nothing(bench):
    bench.plug(first=f"echo 'failed to open /sys/cpu: Permission denied, error 13' >&2; {NPU_ANSWER}")
    assert not run(bench, **NPU).failure


def test_a_hang_ends_at_its_deadline(bench):
    bench.plug(first="exec sleep 600")
    assert "stopped after 1 s" in run(bench, bench.config(android={"run_timeout": 1})).failure
    bench.plug(hangs="push")
    with pytest.raises(LabError, match="adb push gave no answer in 3 s"):
        run(
            bench,
            bench.config(android={"adb_timeout": 3}),
            prompts=[DevicePrompt(text="new", tokens=[1], is_timed=True)],
        )


def test_an_answer_left_by_an_earlier_start_is_not_read(bench):
    once = """[ -e seen ] || { for p in prompt-*; do printf "$p" > outputs.txt; done; touch seen; }; """
    bench.plug(first=once + QUICK_ANSWER)
    assert not run(bench, **NPU).failure
    with pytest.raises(LabError, match="not from this run"):
        run(bench, **NPU, repeats=2)


def test_a_full_disk_is_first_cleared_of_old_files(bench):
    phone = bench.plug(first=QUICK_ANSWER)
    script(old := phone / "tmp" / "pteline" / "files" / "old", "")
    script(phone / "bin" / "df", f"echo header; echo /data 9 9 $([ -e {old} ] && echo 0 || echo 100) 99% /data")
    assert not run(bench).failure and not old.exists()
    script(phone / "bin" / "df", "echo header; echo /data 9 9 0 100% /data")
    with pytest.raises(LabError, match="its disk is full"):
        run(bench)


def test_a_hot_phone_is_waited_for(bench, monkeypatch):
    monkeypatch.setattr(rounds, "_COOLING_POLL_SECONDS", 0.01)
    phone = bench.plug(first=QUICK_ANSWER)
    (phone / "heat").write_text("450")
    cooling = 'echo "  temperature: $(($(cat "$DEVICE/heat") - 10))" | tee "$DEVICE/said"'
    script(phone / "bin" / "dumpsys", f'[ $1 = battery ] && {cooling} && cut -d: -f2 "$DEVICE/said" > "$DEVICE/heat"')
    assert run(bench).readings[0].temperature_c == 40
    script(phone / "bin" / "dumpsys", "echo 'Thermal Status: 2'")
    with pytest.raises(LabError, match="still hot"):
        run(bench, bench.config(cool_timeout=0.1))


def test_a_lab_says_what_each_device_is_and_why_it_takes_no_run(bench):
    bench.plug("A1", soc="SM8650-AB")
    bench.plug("B2", state="unauthorized")
    bench.plug("C3", state="no permissions (user in plugdev group; are your udev rules wrong?)")
    bench.plug("D4", soc="")
    lab = bench.config(host=True, android={"serials": ["A1", "B2", "C3", "D4", "E5"], "socs": {"D4": "sm8750"}})
    order = quick_order(bench.folder, **NPU)[0]
    assert {offer.serial: mismatch(order, offer) for offer in find_devices(lab, [])} == {
        "host": "it has no NPU",
        "A1": None,
        "B2": "adb has it as unauthorized. Allow USB debugging on its screen",
        "C3": "adb has it as no permissions. Add a udev rule for it",
        "D4": "its SoC is SM8750, not SM8650",
        "E5": "adb has it as missing. Connect it",
    }


def test_one_command_tries_a_bundle_on_each_device(published, bench):
    bench.plug("A1")
    bench.plug("B2", state="offline")
    bench.config(host=True)
    host, phone, other = published.json("lab", "check", bench.folder / "lab.yaml", published.releases)["devices"]
    assert [device["outcome"] for device in (host, phone, other)] == ["ran", "ran", "not_run"]
    readable = [[c for c in device["text"] if c.isascii() and c.isalpha()] for device in (host, phone)]
    assert readable[0] == readable[1] != []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("android:", "name a runner"),
        ("android: {llama_main: nowhere}", "nowhere does not exist"),
        ("android: {qnn_sdk: sdk}", "also needs qnn_llama_runner and qnn_backend"),
        ("android: {llama_main: adb, adb: no-such-program}", "give its path in android.adb"),
        ("hots: true", "Did you mean 'host'"),
        ("targets: {}", "a pipeline's config"),
        ("name: mine", "set PREFECT_API_URL"),
    ],
)
def test_a_lab_refuses_a_config_that_cannot_work(bench, capfd, content, words):
    from pteline.cli.app import invoke

    (bench.folder / "bad.yaml").write_text(content)
    assert invoke(["lab", str(bench.folder / "bad.yaml"), "--json"]) == 2
    assert words in json.loads(capfd.readouterr().out)["error"]["message"]
