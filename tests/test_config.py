import json
import sys
from pathlib import Path

import pytest

from project import CONFIG, NPU_CONFIG, ROOT
from pteline.config import load_config
from pteline.errors import InputError
from pteline.quant.recipe import read_recipe

LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)
)


def write(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "c.yaml"


def test_every_mistake_is_reported_at_once_with_the_nearest_key(tmp_path):
    text = CONFIG.replace("name: tiny\n", "").replace("max_kl", "max_kl_div").replace("max_seq_len", "max_seq_length")
    with pytest.raises(InputError) as raised:
        load_config(write(tmp_path, text.replace("8da4w", "8da4").replace("1024", "lots")))
    lines = str(raised.value).splitlines()
    assert "5 problems" in lines[0]
    assert {line.strip() for line in lines} >= {
        "name: this key is required.",
        "validation.max_kl_div: unknown key. Did you mean 'max_kl'?",
        "targets.cpu.max_seq_length: unknown key. Did you mean 'max_seq_len'?",
        "targets.cpu.quantization: '8da4' is neither a built-in recipe nor a file. Did you mean '8da4w'?",
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("name=../elsewhere", "names a folder"),
        ("targets={}", "at least one"),
        ("targets={../up: {backend: xnnpack}}", "names a folder"),
        ("targets.cpu=", "backend: this key is required"),
        ("targets.cpu.backend=xnpack", "Did you mean 'xnnpack'"),
        ("publish.remote=s3:/bucket/x", "with two slashes"),
        ("publish.remote=S3//bucket/x", "with two slashes"),
        ("cache.remote=${BUCKET}/x", "{BUCKET} is a variable"),
        ("publish.remote=s3://bucket/$TEAM", "TEAM is a variable"),
        ("publish.remote=/mnt/%TEAM%/x", "%TEAM% is a variable"),
        ("name=true", "Put it in quotes"),
        ("targets.cpu.prefill_ar_len=65", r"prefill_ar_len \(65\) is above max_seq_len \(64\)"),
        ("targets.cpu.max_seq_len=0", "max_seq_len: should be greater"),
        ("targets.cpu.num_sharding=many", "number of shards or 'auto'"),
        ("validation.max_kl=.nan", "max_kl: should be a finite number"),
        ("calibration.data=[absent.txt]", "absent.txt does not exist"),
        ("model=a/b", "model: expected indented lines"),
        ("calibration.data=s3://bucket/a.txt", "is not a path"),
        ("publish.remote=https://storage.example/models", "AWS_ENDPOINT_URL"),
        ("publish.git_push=true", "needs git_commit"),
        ("schedule=0 3 * *", "five fields"),
        ("schedule=often", "30s, 10m"),
        ("schedule={cron: '@daily', interval: 5m}", "either cron or interval"),
        ("schedule={interval: 5m, timezone: Mars/Base}", "Europe/Berlin"),
        ("format_version=2", "format_version: should be 1"),
        ("max_seq_len", "write KEY=VALUE"),
    ],
)
def test_a_bad_value_is_named(override, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, CONFIG), [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("name: a\nname: b\n", 'line 2.*duplicate key "name"'),
        ("model:\n\tsource: a\n", "line 2.*tab"),
        ("name: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        pytest.param("# " * 70_000, "larger than 128,000 bytes", id="large"),
        pytest.param("name: " + "[" * 50_000, "line 1: YAML may nest 16 deep", id="deep"),
        pytest.param(LAUGHS, "line 5: .* 20,000 values, aliases included", id="aliases"),
        ("name: &self [*self]\n", "20,000 values"),
        (b"name: \x81\x00\n", "save it as UTF-8"),
    ],
)
def test_a_file_that_is_not_a_config_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_config(write(tmp_path, text))


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("64", '"64"').replace("8da4w", "8DA4W").replace("xnnpack", "XNNPACK"),
        CONFIG.replace("0.5", "5e-1").replace("calibration:", "publish:\ncalibration:\n  data:"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, tmp_path):
    assert load_config(write(tmp_path, saved)) == load_config(write(tmp_path, CONFIG))


def test_a_qualcomm_target_as_people_type_it_reads_like_a_clean_one(tmp_path):
    typed = NPU_CONFIG.replace("SM8650", "sm8650").replace("16a8w", "16A8W").replace("96", '"96"').replace("qnn", "QNN")
    assert load_config(write(tmp_path, typed)) == load_config(write(tmp_path, NPU_CONFIG))


def test_paths_start_at_the_configs_folder(tmp_path):
    (tmp_path / "my notes.txt").write_text("text")
    config = load_config(write(tmp_path, CONFIG), ["calibration.data=my notes.txt", "publish.remote=~/out"])
    assert config.model.source == str(tmp_path / "checkpoint")
    assert config.calibration.data == [str(tmp_path / "my notes.txt")]
    assert config.publish.remote == str(Path.home() / "out")


def test_an_override_changes_one_of_two_targets_that_share_an_anchor(tmp_path):
    text = CONFIG.replace("  cpu:", "  cpu: &same") + "  v1.2: *same\n"
    targets = load_config(write(tmp_path, text), ["targets.v1.2.max_seq_len=32"]).targets
    assert {name: target.max_seq_len for name, target in targets.items()} == {"cpu": 64, "v1.2": 32}


def test_defaults_follow_the_model_and_gates_follow_the_nearest_setting(project):
    target = project.request("targets.cpu={backend: xnnpack, max_kl: 0.7}", "validation={max_kl: 0.2}").targets[0]
    assert (target.options.max_seq_len, target.options.prefill_ar_len, len(target.shards)) == (512, 128, 1)
    assert (target.gates.max_kl, target.gates.max_ppl_ratio) == (0.7, 1.25)
    assert project.request("targets.cpu.prefill_ar_len=").targets[0].options.prefill_ar_len == 32


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("targets.cpu.max_seq_len=513", "trained for 512 positions"),
        ("targets.cpu.num_sharding=3", "has 2 layers"),
        ("publish.remote=pteline.yaml/sub", "not a folder that you can write to"),
        ("model.revision=main", "applies to the hub and to DVC"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused_before_any_work(override, message, project):
    with pytest.raises(InputError, match=message):
        project.request(override)


@pytest.mark.parametrize("command", [["run"], ["plan"], ["stage", "lower"]])
def test_a_bad_config_exits_2_before_torch_or_prefect_is_imported(command, project):
    arguments = ("-X", "importtime", "-m", "pteline", *command, "pteline.yaml", "--set", "nme=x", "--json")
    finished = project.call(*arguments, program=sys.executable, expect=2)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "pteline.documents" in imported
    assert not imported & {"torch", "prefect", "transformers", "executorch"}
    assert "Did you mean 'name'?" in json.loads(finished.stdout)["error"]["message"]
    assert not project.workspace.exists()


def test_a_bad_command_line_is_one_json_document_too(project):
    assert "--nope" in project.json("run", "pteline.yaml", "--nope", expect=2)["error"]["message"]
    assert "'cpu'" in project.json("run", "pteline.yaml", "--target", "cpuu", expect=2)["error"]["message"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/smol*.yaml")), ids=lambda p: p.stem)
def test_a_shipped_config_loads(path):
    assert load_config(path).name == path.stem


@pytest.mark.parametrize(
    ("given", "cron", "seconds"),
    [("90", None, 90), ("10 min", None, 600), ("2H", None, 7200), ("'*/5 * * * *'", "*/5 * * * *", None)],
)
def test_a_schedule_is_one_line(given, cron, seconds, tmp_path):
    schedule = load_config(write(tmp_path, f"{CONFIG}schedule: {given}")).schedule
    assert (schedule.cron, schedule.interval) == (cron, seconds)


@pytest.mark.parametrize(
    "override",
    [
        "publish.remote=s3://KEY:hun/ter2@bucket/models",
        "model.repo=https://hunter2@git.example/team/models",
        "model.repo=ssh://git:hunter2@git.example/models",
        "calibration.data=https://data.example/text?signature=hunter2",
    ],
)
def test_an_address_with_a_credential_is_refused_and_not_repeated(override, tmp_path):
    with pytest.raises(InputError, match="holds a credential") as refusal:
        load_config(write(tmp_path, CONFIG), [override])
    assert "ter2" not in str(refusal.value)
    assert load_config(
        write(tmp_path, CONFIG), ["model.repo=ssh://git@git.example/m", "publish.remote=s3://bucket/a@2"]
    )


@pytest.mark.parametrize("text", ["1.10", "0123456", "007", "2025-01-05", "1e5", "12345e678", "0x1F", "1_000"])
def test_a_name_or_a_revision_is_the_text_that_was_typed(text, tmp_path):
    typed = CONFIG.replace("tiny", text).replace("cpu:", f"{text}:").replace("model:", f"model:\n  revision: {text}")
    config = load_config(write(tmp_path, typed))
    assert (config.name, config.model.revision, list(config.targets)) == (text, text, [text])
    assert load_config(write(tmp_path, CONFIG), [f"model.revision={text}"]).model.revision == text


def test_a_number_stays_a_number_however_it_is_spelled(tmp_path):
    config = load_config(write(tmp_path, CONFIG), ["calibration.tokens=1e3", "model.template_options={heat: 0.10}"])
    assert json.dumps([config.calibration.tokens, config.model.template_options]) == '[1000, {"heat": 0.1}]'


@pytest.mark.parametrize("name", ["./run #2", "./a: b", "*best", "&co", "@home", "!x", "100%", "it's"])
def test_an_override_is_text_as_typed(name, tmp_path):
    assert load_config(write(tmp_path, CONFIG), [f"model.source={name}"]).model.source == str(tmp_path / name)


def test_a_folder_with_an_odd_name_can_be_a_store(tmp_path):
    (tmp_path / "$HOME").mkdir()
    for name in ("$HOME/new", "./s3:new"):
        assert load_config(write(tmp_path, CONFIG), [f"publish.remote={name}"]).publish.remote == str(tmp_path / name)


def test_a_config_or_recipe_as_editors_leave_it_reads_as_the_clean_one(tmp_path):
    untidy = CONFIG.replace("tiny", "tiny\t# réglé").replace("8da4w", "8da4w\t\n    effort:").replace("len: ", "len:\t")
    assert load_config(write(tmp_path, untidy.encode("cp1252"))) == load_config(write(tmp_path, CONFIG))
    clean = "activations: float\nweights: [{match: a, bits: float}]\ngates: {max_kl: 1, max_ppl_ratio: 2}\n"
    untidy = "```yaml\n" + clean.replace(" float", "\xa0Float") + "kv_bits:\nformat_version:\n```"
    assert read_recipe(write(tmp_path, untidy)) == read_recipe(write(tmp_path, clean))
