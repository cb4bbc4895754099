"""Checkpoints on S3 and in DVC, and what the watch flow sees of each kind of source."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

import stand_in_hub
from project import Project
from pteline.config import load_config
from pteline.errors import InputError
from pteline.model.reader import read_checkpoint
from pteline.pipeline import watching
from pteline.pipeline.watching import Watched, settled, sight
from pteline.sources.snapshot import snapshot_from
from pteline.store.garbage import collect_garbage
from pteline.store.workspace import Workspace
from tiny import CHAT_TEMPLATE, edit_tensors, save_tokenizer


def retrain(checkpoint):
    edit_tensors(checkpoint / "model.safetensors", lambda tensors: tensors["model.norm.weight"][0].add_(1e-3))


def config_of(project, *overrides):
    return load_config(project.folder / "pteline.yaml", overrides)


@pytest.mark.parametrize(
    ("named", "others", "wanted"),
    [
        (
            None,
            ["pytorch_model.bin", "optimizer.pt", "trainer_state.json"],
            ["model-1-of-2.safetensors", "model-2-of-2.safetensors"],
        ),
        ("stories.pt", [], ["stories.pt"]),
        ("consolidated.00.pth", [], ["consolidated.00.pth", "consolidated.01.pth"]),
    ],
)
def test_only_what_an_export_reads_makes_a_version(named, others, wanted):
    names = ["config.json", "README.md", "other.pt", *others, *wanted]
    assert list(snapshot_from(dict.fromkeys(names, ""), named).files) == ["config.json", *wanted]


def test_a_copy_from_s3_follows_the_source_and_outlives_gc_while_in_use(project, bucket):
    folder, source = project.folder / "checkpoint", f"model.source={bucket.address}"
    with pytest.raises(InputError, match="holds no checkpoint files"):
        project.request(source)
    bucket.put_folder(folder)
    assert project.request(f"{source}/model.safetensors").checkpoint.digest == read_checkpoint(folder).digest
    assert collect_garbage(Workspace(project.workspace), everything=True, dry_run=False).in_use
    retrain(folder)
    bucket.put_folder(folder)
    assert project.request(source).checkpoint.digest == read_checkpoint(folder).digest


def test_a_dvc_checkpoint_is_a_source_at_any_revision_here_or_elsewhere(project, tmp_path):
    trainer = Project(tmp_path / "training")
    weights, digests = shutil.copytree(project.folder / "checkpoint", trainer.folder / "models" / "best"), []
    trainer.start_dvc(tmp_path / "storage")
    for tag in ("v1", "v2"):
        retrain(weights)
        digests.append(read_checkpoint(weights).digest)
        trainer.shell(f"dvc add -q models/best && git add --all && git commit -m {tag} && git tag {tag}")
    trainer.shell("dvc push --all-tags && rm -r .dvc/cache models/best")

    elsewhere = (f"model.repo=file://{trainer.folder}", "model.source=models/best")
    old = project.request(*elsewhere, "model.revision=v1")
    assert (old.checkpoint.digest, old.commit) == (digests[0], trainer.shell("git rev-parse v1").strip())
    assert project.request(*elsewhere).checkpoint.digest == digests[1]
    with pytest.raises(InputError, match=r"DVC did not give it .* at v3"):
        project.request(*elsewhere, "model.revision=v3")
    shutil.copy(project.folder / "pteline.yaml", trainer.folder)
    assert trainer.request("model.source=models/best").checkpoint.digest == digests[1]  # never pulled
    assert trainer.request("model.source=models/best", "model.revision=v1").checkpoint.digest == digests[0]
    assert not weights.exists()


def test_a_revision_holds_for_all_that_is_versioned_beside_the_source(project, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    project.start_dvc(tmp_path / "storage")
    keys, digests = ("model.adapter=./adapter", "model.tokenizer=./tokenizer"), []
    save_tokenizer((project.folder / "tokenizer").mkdir() or project.folder / "tokenizer")
    for tag in ("week1", "week2"):
        base = AutoModelForCausalLM.from_pretrained(project.folder / "checkpoint")
        tuned = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        tuned.save_pretrained(project.folder / "adapter")
        (project.folder / "tokenizer" / "chat_template.jinja").write_text(CHAT_TEMPLATE + tag)
        digests.append(project.request(*keys).checkpoint.digest)
        project.shell(f"dvc add -q checkpoint adapter && git add --all && git commit -m {tag} && git tag {tag}")
    assert project.request(*keys, "model.revision=week1").checkpoint.digest == digests[0] != digests[1]
    fresh = shutil.copytree(project.folder / "adapter", project.folder / "fresh")  # in no revision
    assert (
        project.request("model.adapter=./fresh", "model.revision=week1")
        .checkpoint.paths["adapter/adapter_config.json"]
        .is_relative_to(fresh)
    )


def test_a_folder_has_a_new_version_only_if_the_model_or_the_config_changed(project):
    first = sight(config_of(project))
    (project.folder / "checkpoint" / "train.log").write_text("step 9")
    assert sight(config_of(project, "schedule=1h")) == first
    assert sight(config_of(project, "validation.max_kl=0.4")).version != first.version
    retrain(project.folder / "checkpoint")
    assert sight(config_of(project)).version != first.version
    assert sight(config_of(project, "model.source=./not-yet")).is_empty


def test_a_hub_model_is_looked_at_without_a_download(project, tmp_path):
    shutil.copytree(project.folder / "checkpoint", tmp_path / "hub" / "team" / "model")
    script = "import pteline.config as c, pteline.pipeline.watching as w, pathlib\n"
    script += "print(w.sight(c.load_config(pathlib.Path('pteline.yaml'), ['model.source=team/model'])))"
    with stand_in_hub.serving(tmp_path / "hub") as (environment, sent):
        seen = project.call("-c", script, program="python", **environment).stdout
    assert f"'model.safetensors': '{stand_in_hub.COMMIT}'" in seen and not sent


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_a_copy_on_its_way_in_is_waited_out(where, project, request, monkeypatch):
    folder, overrides = project.folder / "checkpoint", []
    writes = [lambda n=n: (folder / ".model.safetensors.Xy12").write_bytes(bytes(n)) for n in (1, 2)]
    if where == "s3":
        (bucket := request.getfixturevalue("bucket")).put_folder(folder)
        overrides, place = (
            [f"model.source={bucket.address}"],
            {"Bucket": bucket.bucket, "Key": f"{bucket.prefix}model.safetensors"},
        )
        place["UploadId"] = bucket.client.create_multipart_upload(**place)["UploadId"]
        writes = [lambda n=n: bucket.client.upload_part(**place, PartNumber=n, Body=b"x") for n in (1, 2)]
    pauses = [*writes, lambda: None]
    monkeypatch.setattr(watching, "time", type("Clock", (), {"sleep": lambda seconds: pauses.pop(0)()}))
    config = config_of(project, *overrides)
    settled(config, sight(config), 30)
    assert not pauses


def test_a_rejection_is_final_and_a_failure_is_retried_ever_later():
    assert not Watched().after("a", "rejected").is_due("a") and Watched().after("a", "rejected").is_due("b")
    watched, waits = Watched(), []
    for _ in range(9):
        watched = watched.after("a", "failed")
        waits.append(round((watched.retry_at - datetime.now(UTC)) / timedelta(minutes=1)))
    assert (waits[:3], waits[-1], watched.is_due("a")) == ([2, 6, 18], 24 * 60, False)
    assert watched.model_copy(update={"retry_at": datetime.now(UTC)}).is_due("a")
