"""`pteline export`, with the flags of ExecuTorch's llama.py."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from model_table import stories
from project import STAGES, Project, needs_npu, reused
from pteline.cli.app import invoke
from pteline.cli.llama_flags import config_of, parser, remarks_on
from pteline.config import load_config


def flags(line):
    return parser().parse_args(shlex.split(line))


def test_a_command_from_llama_pys_manual_means_this_config():
    given = flags(
        "-b build-android -s 1234 -H lab -m SM8650 --ptq 16a4w --checkpoint ck/consolidated.00.pth --params p.json "
        "--tokenizer_model t.model --llama_model llama3_2 --model_mode hybrid --prefill_ar_len 64 --max_seq_len 256 "
        "--num_sharding 4 --kv_updater shift_pointer --prompt 'what is 1+1' again --temperature 0 "
        "--calib_samples a.json b.json --calib_tasks wikitext -a out"
    )
    target = {"soc": "SM8650", "quantization": "16a4w", "model_mode": "hybrid", "max_seq_len": 256}
    target |= {"backend": "qnn", "prefill_ar_len": 64, "num_sharding": "4", "kv_updater": "shift_pointer"}
    assert config_of(given) == {
        "name": "llama3_2",
        "model": {"source": "ck/consolidated.00.pth", "params": "p.json", "tokenizer": "t.model"},
        "calibration": {"data": ["a.json", "b.json"]},
        "targets": {"npu": target},
        "publish": {"remote": "out"},
    }
    idle = ["-b/--build_folder", "-H/--host", "-s/--device", "--calib_tasks", "--decoder_model"]
    assert [remark.partition(" has no effect: ")[0] for remark in remarks_on(given)] == idle
    assert given.prompt == ["what is 1+1", "again"]
    assert config_of(flags("-m sm8750 --decoder_model qwen3-0_6b"))["model"] == {"source": "Qwen/Qwen3-0.6B"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--checkpoint checkpoint", "Name the chip with -m"),
        ("-m SM8650", "Name the model"),
        ("-m SM8650 --decoder_model stories110m", "Give its weights with --checkpoint"),
        ("-m SM8650 --decoder_model qwen3-06b", "Did you mean 'qwen3-0_6b'?"),
        ("-m SM8650 --checkpoint checkpoint --model_mode lookahead --ngram 1", "a whole number from 2 up"),
        ("-m SM8650 --checkpoint checkpoint --use_attention_sink 4,32", "no attention sink. Leave it out"),
        ("-m SM8650 --checkpoint checkpoint --ptq 16a2w", "Did you mean '16a"),
        ("-m SM8650 --checkpoint checkpoint --nope", "unrecognized arguments: --nope"),
        ("-m SM8650 --checkpoint checkpoint --save-config pteline.yaml", "exists and says something else"),
        ("--compile_only --pre_gen_pte out", "Give one"),
        ("--pre_gen_pte checkpoint --prompt Hi", "is not a bundle"),
    ],
)
def test_flags_that_cannot_be_honoured_exit_2_before_any_work(line, message, project, monkeypatch, capfd):
    monkeypatch.chdir(project.folder)
    assert invoke(["export", *shlex.split(line), "--json"]) == 2
    assert message in json.loads(capfd.readouterr().out)["error"]["message"]
    assert sorted(path.name for path in project.folder.iterdir()) == ["checkpoint", "pteline.yaml"]


@needs_npu()
def test_export_builds_answers_and_saves_a_config_that_means_the_same(tmp_path):
    stories(tmp_path / "my model")
    (tmp_path / "samples.json").write_text(
        json.dumps([{"messages": [{"role": "user", "content": "Hello there. " * 40}]}])
    )
    project, prompting = (
        Project(tmp_path, "npu"),
        ("--prompt", "Once", "Twice", "--temperature", 0, "--max-new-tokens", 3),
    )
    building = (
        "--checkpoint 'my model/stories1M.pt' -m sm8650 --model_mode kv --max_seq_len 32 --calib_samples samples.json"
    )
    arguments = (
        *shlex.split(building),
        "--set",
        "validation={max_kl: 0.3, max_ppl_ratio: 1.35}",
        "-a",
        "out",
        "-s",
        "1234",
    )
    result = project.json("export", *arguments, *prompting, "--save-config", "pteline.yaml")
    bundle = Path(result["targets"]["npu"]["bundle"])
    assert (tmp_path / "out/kv_llama_qnn.pte").read_bytes() == (bundle / "model.pte").read_bytes()
    assert [len(output["tokens"]) for output in result["outputs"]] == [3, 3]
    assert result["notes"][0].startswith("-s/--device has no effect")

    moved = Project(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} moved")), "npu")
    assert reused(moved.plan()) == STAGES
    assert load_config(moved.folder / "pteline.yaml").model.source == str(moved.folder / "my model/stories1M.pt")
    again = moved.json("export", "--pre_gen_pte", "out", "--model_mode", "kv", *prompting)
    assert [output["tokens"] for output in again["outputs"]] == [output["tokens"] for output in result["outputs"]]
