"""The manifest's command, in the stock runners. TEST_QNN_RUNNER may name a real qnn_llama_runner for this host."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import tiny_tokenizers as families
from bench import QNN_RUNNERS, Bench, launcher, order_of, script
from project import CONFIG, NPU_CONFIG, Project, needs_npu, sampled
from pteline.checkpoint.tokenizer_files import eos_config
from pteline.device.orders import DevicePrompt
from pteline.lab.android import run_on_phone
from pteline.runtime.program import summarize
from pteline.runtime.stock_tokenizer import StockTokenizer
from stand_in_runners import qnn_stops
from tiny import edit_json, load_model, save_tiny, teach

QUESTION = [{"role": "user", "content": "Once upon a time"}]


def run_command(bundle, scratch, kind="stand-in", *more):
    """In a copy of the bundle. Returns what the runner wrote after its prompt."""
    folder = shutil.copytree(bundle, scratch / "on the phone", dirs_exist_ok=True)
    program, *words = shlex.split(json.loads((folder / "manifest.json").read_text())["runner"]["command"])
    script(scratch / "runner", launcher(Path(program).name, kind))
    finished = subprocess.run([scratch / "runner", *words, *map(str, more)], cwd=folder, capture_output=True)
    assert finished.returncode == 0, finished.stderr.decode(errors="replace")
    if program == "llama_main":
        prompt = [*words, *more][-1].removeprefix("--prompt=").encode()
        return finished.stdout.partition(prompt)[2].rpartition(b"\nPyTorchObserver")[0].removesuffix(b"\n")
    return (folder / "outputs.txt").read_bytes().removeprefix(b"prompt.bin")


def publish_a_speaker(folder, family, config, answer):
    """A model that gives this answer to a question, in transformers too, and then talks on."""
    rows = len(AutoTokenizer.from_pretrained(family(save_tiny(folder / "checkpoint"))))
    # Qualcomm's runner would sample a spare row too, and fail to decode it.
    theirs = AutoTokenizer.from_pretrained(checkpoint := family(save_tiny(folder / "checkpoint", vocab_size=rows)))
    prompt = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokens = theirs.encode(answer, add_special_tokens=False)
    ends = [prompt[-1], theirs.encode(QUESTION[0]["content"])[-1]]
    teach(checkpoint, ends, [*tokens, *theirs.convert_tokens_to_ids(["x", "z"])])
    assert load_model(checkpoint).generate(torch.tensor([prompt]), max_new_tokens=30)[0].tolist() == prompt + tokens
    (folder / "pteline.yaml").write_text(config)
    Project(folder).call("stage", "publish", "pteline.yaml")


def bundle_of(project):
    (bundle,) = project.releases.glob("0*")
    return bundle, json.loads((bundle / "manifest.json").read_text())["runner"]


@pytest.fixture(scope="module")
def qwen(made_once):
    """It says "!", which is id 0, and ends with the second of its two stop tokens."""
    config = NPU_CONFIG + "    weight_sharing: false\n"
    answer = "Yes! 日.<|endoftext|>"
    return Project(made_once("qwen", lambda folder: publish_a_speaker(folder, families.qwen, config, answer)), "npu")


def test_llama_main_writes_what_generate_writes_and_stops(tmp_path):
    publish_a_speaker(tmp_path, families.mistral_chatml, CONFIG, "It was so<|im_end|>")
    bundle, runner = bundle_of(project := Project(tmp_path))
    (output,) = project.json("generate", bundle, "--prompt", "Once upon a time")["outputs"]
    assert run_command(bundle, tmp_path).decode() == output["text"] + "<|im_end|>" == " It was so<|im_end|>"
    expected = AutoTokenizer.from_pretrained(tmp_path / "checkpoint").apply_chat_template
    assert runner["prompt_tokens"] == expected(QUESTION, add_generation_prompt=True)["input_ids"]


def test_llama_main_fills_the_context_and_does_not_overrun_it(first_run, tmp_path):
    bundle, _ = bundle_of(first_run)
    (output,) = Project(tmp_path).json("generate", bundle, "--prompt", "Once upon a time")["outputs"]
    assert output["stop_reason"] == "context_full"
    written = run_command(bundle, tmp_path).decode(errors="replace").replace("<s>", "")
    assert re.findall("[A-z]", written) == re.findall("[A-z]", output["text"]) != []  # it prints no lone high byte


@pytest.mark.parametrize(("context", "raw"), [(128, False), (16, True)])
def test_the_commands_prompt_has_the_ids_of_transformers_today(context, raw, project, checkpoint, tmp_path):
    theirs = AutoTokenizer.from_pretrained(families.llama_3(checkpoint))
    request = project.request(f"targets.cpu.max_seq_len={context}", "targets.cpu.prefill_ar_len=8")
    request.checkpoint.tokenizer().write(tmp_path)
    flags = dict(word.split("=", 1) for word in shlex.split(request.targets[0].runner.command)[1:])
    tokens = StockTokenizer(tmp_path / "tokenizer.json").encode(flags["--prompt"], "--num_bos" in flags)
    chat = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert tokens == (theirs("Once upon a time") if raw else chat)["input_ids"]
    assert len(tokens) + int(flags["--max_new_tokens"]) == context


@pytest.mark.parametrize(
    ("family", "model_type", "version"),
    [
        (families.qwen, "qwen3", "qwen3"),
        (families.llama_3, "llama", "llama3"),
        (families.granite, "granite", "granite"),
        (families.gemma, "gemma3_text", "gemma3"),
        (families.llama_2, "llama", "llama2"),
        (families.mistral_chatml, "llama", "smollm2_135m"),
        # These tags are plain text here, so the version for ChatML would stop at each "<".
        (lambda folder: families.llama_2(folder, template=families.CHATML), "llama", "llama2"),
    ],
)
def test_qualcomms_runner_stops_where_transformers_does(family, model_type, version, project, checkpoint, tmp_path):
    family(save_tiny(checkpoint))
    save_tiny(tmp_path / "other", model_type=model_type)
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(tmp_path / "other" / name, checkpoint / name)
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    request = project.request()
    runner = request.targets[0].runner
    request.checkpoint.tokenizer().write(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(eos_config(runner.eos_token))
    assert (runner.flags["decoder_model_version"], runner.warnings) == (version, [])
    assert qnn_stops(StockTokenizer(tmp_path), version) == set(load_model(checkpoint).generation_config.eos_token_id)


def test_plan_names_a_stop_token_that_qualcomms_runner_has_no_room_for(project, checkpoint):
    stops = ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"]
    families.byte_level(checkpoint, stops, "{{ messages[-1].content }}<|eot_id|>", stops)
    (project.folder / "pteline.yaml").write_text(NPU_CONFIG)
    (warning,) = Project(project.folder, "npu").plan()["warnings"]
    assert "does not stop at <|eom_id|>," in warning


@needs_npu()
@pytest.mark.parametrize("kind", QNN_RUNNERS)
def test_qualcomms_runner_writes_what_generate_writes_and_stops(kind, qwen, tmp_path):
    bundle, runner = bundle_of(qwen)
    (output,) = Project(tmp_path).json("generate", bundle, "--prompt", "Once upon a time")["outputs"]
    assert run_command(bundle, tmp_path, kind).decode() == output["text"] + "<|endoftext|>" == "Yes! 日.<|endoftext|>"
    assert runner["temperature_scale"] * summarize(bundle / "model.pte").metadata["get_logits_scale"] == pytest.approx(
        1
    )
    assert output["prompt_tokens"] == len(runner["prompt_tokens"]) == (bundle / "prompt.bin").stat().st_size // 8
    assert AutoTokenizer.from_pretrained(bundle).eos_token == "<|im_end|>"
    assert run_command(bundle, tmp_path, kind, "--tokenizer_path", "tokenizer.json") == b"Yes!"


@needs_npu()
@pytest.mark.parametrize("kind", sampled(QNN_RUNNERS, QNN_RUNNERS[1]))
def test_the_manifest_says_how_to_make_a_temperature_count(kind, qwen, tmp_path):
    bundle, runner = bundle_of(qwen)
    short = ("--seq_len", len(runner["prompt_tokens"]) + 4)
    greedy, unscaled, scaled = (
        run_command(bundle, tmp_path, kind, *short, "--temperature", temperature)
        for temperature in (0, 20, 20 * runner["temperature_scale"])
    )
    assert greedy == unscaled != scaled and "multiply the temperature" in runner["notes"][-1]


@needs_npu()
@pytest.mark.parametrize("kind", QNN_RUNNERS)
def test_a_lab_gets_the_whole_answer_from_qualcomms_runner(kind, qwen, tmp_path):
    bench = Bench(tmp_path / "bench", qnn_runner=kind)
    bench.plug("A1")
    bench.config()
    (phone,) = Project(tmp_path).json("lab", "check", bench.folder / "lab.yaml", qwen.releases)["devices"]
    assert (phone["outcome"], phone["text"]) == ("ran", "Yes! 日.<|endoftext|>")


@needs_npu()
@pytest.mark.parametrize("kind", QNN_RUNNERS)
def test_a_lab_sees_a_failed_prefill_though_the_runner_exits_with_0_and_gives_figures(kind, qwen, tmp_path):
    (bench := Bench(tmp_path / "bench", qnn_runner=kind)).plug("A1")
    bundle, runner = bundle_of(qwen)
    past_the_table = DevicePrompt(text="", tokens=[10**8] * 3, is_timed=True)
    order, files = order_of(bundle / "model.pte", bundle / "tokenizer.json", runner=runner, prompts=[past_the_table])
    trial = run_on_phone(order, files, bench.config(), "A1")["model"]
    assert not trial.readings and "could not execute the model" in trial.failure


@needs_npu()
def test_the_release_with_its_prompt_file_is_repaired_and_restored_whole(qwen, tmp_path):
    project = Project(shutil.copytree(qwen.folder, tmp_path / "copy"), "npu")
    prompt = (path := bundle_of(project)[0] / "prompt.bin").read_bytes()
    (project.releases / "versions" / "0001.json").unlink()
    assert project.json("releases", "show", "tiny")["version"] == 1 and not prompt.isascii()
    assert project.stage("publish")["version"] == 1
    path.unlink()
    assert project.stage("publish")["version"] == 1 and path.read_bytes() == prompt


def test_a_corrected_eos_token_is_a_new_release(published):
    edit_json(published.folder / "checkpoint" / "tokenizer_config.json", eos_token="<s>")
    target = published.stage("publish")
    assert target["version"] == 2 and AutoTokenizer.from_pretrained(target["bundle"]).eos_token == "<s>"
