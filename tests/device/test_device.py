"""What is made of a device's readings, and this machine as a device."""

import json
from pathlib import Path

import pytest

from project import NPU_CONFIG, STAGES, reused
from pteline.device.agreement import Agreement
from pteline.device.options import DeviceGates
from pteline.device.orders import DevicePrompt, Offer
from pteline.device.readings import LabReport, Reading, Trial
from pteline.device.results import DeviceResults, result_of
from pteline.device.tables import tuning_table
from pteline.device.tuning import Setting, choose
from pteline.errors import InputError
from pteline.evaluation.device_rung import device_rung, device_warnings
from pteline.ir.lookahead import Lookahead

PHONE = Offer(lab="one", serial="A1", identity="A1")


def reading(prompt=0, ttft_ms=50, decode_ms=100):
    times = {"load_ms": 1, "ttft_ms": ttft_ms, "decode_ms": decode_ms}
    return Reading(prompt=prompt, decoded=4, form="bytes", answer="", **times)


def result(*readings, is_emulated=False, failure=None, shortfall=0):
    prompts = [DevicePrompt(text="", tokens=[0] * length, is_timed=length > 1) for length in (10, 1)]
    report = LabReport(outcome="ran", device=PHONE, trials={"m": Trial(readings=readings, failure=failure)})
    problem = "it strayed" if shortfall > 1 else None
    agreement = Agreement(tokens=5, same=4, shortfall=shortfall, limit=1, last_position=13, problem=problem)
    return result_of(report, "m", prompts, None if failure else agreement, is_emulated, "")


def test_the_figures_leave_out_the_warm_up_and_an_emulators_times():
    readings = [reading(prompt=1, ttft_ms=9000), *(reading(ttft_ms=ms) for ms in (40, 500, 50))]
    (speed,) = result(*readings).speeds
    assert (speed.runs, f"{speed.ttft_ms:.0f}", speed.prefill_tps.median) == (3, "50 (40 to 500)", 200)
    assert speed.decode_tps.median == 40
    emulated = result(*readings, is_emulated=True)
    assert (emulated.outcome, emulated.speeds, device_rung(emulated, DeviceGates()).status) == (
        "emulated",
        [],
        "not run",
    )
    assert choose([Setting(prefill_ar_len=8, num_sharding=1)], DeviceResults(results={"ar8x1": emulated})).best is None


def unrun(outcome):
    return result_of(LabReport(outcome=outcome, message="why"), "m", [], None, False, "")


@pytest.mark.parametrize(
    ("found", "gates", "status", "cause"),
    [
        (result(reading()), {"max_ttft_ms": 50, "min_decode_tps": 40, "require_device": True}, "passed", None),
        (result(reading()), {"max_ttft_ms": 49}, "failed", "speed"),
        (result(reading()), {"min_decode_tps": 41}, "failed", "speed"),
        (result(reading(), shortfall=2), {}, "failed", "device"),
        (result(failure="it crashed"), {}, "failed", "device"),
        (unrun("lab_failed"), {"require_device": True}, "not run", "lab"),
        (unrun("not_run"), {"require_device": True}, "not run", "no_device"),
        (unrun("not_run"), {"max_ttft_ms": 1}, "not run", None),
    ],
)
def test_three_outcomes_and_three_gates(found, gates, status, cause):
    rung = device_rung(found, DeviceGates(**gates))
    assert (rung.status, next((check.cause for check in rung.checks if not check.passed), None)) == (status, cause)
    if status == "not run" and not cause:
        assert "max_ttft_ms went unchecked" in device_warnings(found, DeviceGates(**gates), None)[0]


def test_the_lowest_median_wins_and_a_failed_candidate_does_not():
    times = {16: (30, 31, 90), 32: (10, 40, 41), 64: (95, 96, 97)}
    results = {f"ar{n}x1": result(*(reading(ttft_ms=ms) for ms in runs)) for n, runs in times.items()}
    settings = [Setting(prefill_ar_len=n, num_sharding=1) for n in (8, 16, 32, 64)]
    tuning = choose(settings, DeviceResults(results=results | {"ar8x1": result(failure="error 1002")}))
    assert (tuning.best.prefill_ar_len, tuning.best.ttft_ms) == (16, 31)
    assert "overlaps that of 32, so" in tuning.message and "error 1002" in tuning.remarks[1]


@pytest.mark.parametrize(
    ("target", "settings", "words"),
    [
        ("cpu", ["device=phone"], "write host, any, a SoC"),
        ("cpu", ["device={serail: x}"], "serail"),
        ("cpu", ["device={serial: 0123e456}"], "Put it in quotes"),
        ("cpu", ["max_ttft_ms=5"], "max_ttft_ms needs one"),
        ("cpu", ["device=host", "benchmark.prompt_tokens=60"], "a prompt of 48 at most"),
        ("cpu", ["prefill_ar_len=soon"], "or 'auto'"),
        ("cpu", ["prefill_ar_len=auto", "tune.num_sharding=2"], "the same for any number"),
        ("npu", ["device=sm8550"], "compiled for SM8650"),
        ("npu", ["device=host", "prefill_ar_len=Auto"], "only emulates the NPU, and tuning"),
        ("npu", ["device={serial: host}", "min_decode_tps=1"], "only emulates the NPU, and min_decode_tps"),
        ("npu", ["prefill_ar_len=auto", "model_mode=kv"], "no prefill graph"),
        ("npu", ["prefill_ar_len=auto", "tune.prefill_ar_len=16,64"], "lengths up to 48"),
        ("npu", ["ngram=3"], "Set model_mode: lookahead"),
        ("npu", ["model_mode=lookahead", "gcap=0"], "from 1 up"),
        ("npu", ["model_mode=lookahead"], "= 64 tokens. It may take 48"),
        ("npu", ["model_mode=lookahead", "ngram=auto", "tune.ngram=2,4"], "has 49 tokens, and the benchmark needs 60"),
    ],
)
def test_what_no_device_can_do_is_refused_before_the_work(project, target, settings, words):
    if target == "npu":
        (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    with pytest.raises(InputError, match=words):
        project.request(*(f"targets.{target}.{setting}" for setting in settings))


def test_the_fastest_decode_picks_the_lookahead_and_the_first_token_the_length():
    slow, fast = Lookahead(ngram=3), Lookahead(ngram=5)
    figures = {(16, slow): (10, 90), (32, slow): (11, 90), (16, fast): (30, 50), (32, fast): (20, 60)}
    settings = [Setting(prefill_ar_len=n, num_sharding=1, lookahead=shape) for n, shape in figures]
    results = [result(reading(ttft_ms=first, decode_ms=rest)) for first, rest in figures.values()]
    tuning = choose(settings, DeviceResults(results={s.label: r for s, r in zip(settings, results, strict=True)}))
    assert (tuning.best.prefill_ar_len, tuning.best.lookahead) == (32, fast)
    assert "fastest with ngram 5, window 8 and gcap 8" in tuning.message
    assert tuning_table(tuning).rows[3][:5] == ["32", "1", "5", "8", "8"]


def test_a_sweep_takes_the_powers_of_two_with_each_shard_count(project):
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    keys = ("prefill_ar_len=auto", "max_seq_len=128", "tune.num_sharding=[1, 2]")
    (target,) = project.request(*(f"targets.npu.{key}" for key in keys)).targets
    assert [c.setting.label for c in target.candidates] == [f"ar{n}x{s}" for s in (1, 2) for n in (16, 32, 64)]


def test_tune_times_each_chunk_here_and_a_run_builds_on_the_winner(published):
    config = published.folder / "pteline.yaml"
    text = config.read_text().replace("prefill_ar_len: 16", "prefill_ar_len: auto")
    config.write_text(f"{text}    device: host\n    tune: {{prefill_ar_len: [1, 16]}}\n")
    tuned = published.json("tune", "pteline.yaml")
    times = {candidate["prefill_ar_len"]: candidate["ttft_ms"] for candidate in tuned["candidates"]}
    assert list(times) == [1, 16] and times[tuned["best"]["prefill_ar_len"]] == min(times.values()) > 0
    assert "Time to the first token by prefill length" in Path(tuned["report"]).read_text()
    assert not list((published.workspace / "logs").glob("*/quantize*"))[1:]

    target = published.stage("publish", "--set", "publish.all_or_nothing=true")
    assert (target["tuning"]["best"], reused(target)) == (tuned["best"], STAGES[:4])
    manifest = json.loads((Path(target["bundle"]) / "manifest.json").read_text())
    assert manifest["config"]["targets"]["cpu"]["prefill_ar_len"] == tuned["best"]["prefill_ar_len"]
    assert target["device"]["outcome"] == "measured" and target["device"]["speeds"][0]["prompt_tokens"] == 32
    report = Path(target["report"]).read_text()
    assert "48 of 48 greedy tokens are the host" in report
    assert "this machine" in target["runs"][0]["ran_on"][-1]
    assert "Measured: on this machine" in report and "The prefill length" in report
    assert all(stage["cached"] for stage in published.plan("--set", "publish.all_or_nothing=true")["stages"].values())

    slow = published.stage("publish", "--set", "validation.min_decode_tps=1e9", expect=3)
    assert (slow["cause"], slow["device"]) == ("speed", target["device"])
