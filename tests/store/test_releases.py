"""The release store, in a folder and on a real S3 server."""

import itertools
import json
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from bundles import FolderRemote, S3Remote, publish
from project import CONFIG
from pteline.cli.app import invoke
from pteline.errors import InputError, PtelineError
from pteline.store import s3
from pteline.store.bundle import open_bundle
from pteline.store.channels import roll_back
from pteline.store.publishing import still_stands
from pteline.store.pulling import pull
from pteline.store.releases import ReleaseStore
from pteline.store.verification import verify
from s3_server import KEY_ID, SECRET, relaying

LARGE = "weights" * 1_300_000  # two parts
forking = multiprocessing.get_context("fork")


@pytest.fixture(params=["folder", "s3"])
def remote(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else FolderRemote(tmp_path / "our models")


def store_in(remote, name="tiny", target="cpu"):
    return ReleaseStore(f"{remote.address}/{name}/{target}")


@pytest.fixture
def releases(remote, capfd):
    """Gives the command's JSON, after checking that it also ends alike for a person."""

    def call(command, *arguments, expect=0, name="tiny"):
        line = ["releases", command, name, *map(str, arguments), "--remote", remote.address]
        if command in ("list", "show", "verify", "diff"):
            assert invoke(line) == expect
            assert any(capfd.readouterr())
        code, printed = invoke([*line, "--json"]), capfd.readouterr()
        assert code == expect, printed
        return json.loads(printed.out)

    return call


def use_endpoint(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda seconds: None))
    s3._client.cache_clear()


def in_process(work, *arguments):
    def main():
        s3._client.cache_clear()  # or it would share its parent's connections
        work(*arguments)

    (process := forking.Process(target=main)).start()
    return process


def test_releases_are_numbered_and_the_same_content_changes_nothing(remote):
    store = store_in(remote)
    first, second = publish(store, "a"), publish(store, "b")
    before = remote.contents()
    assert publish(store, "b", report="newer") == second
    assert remote.contents() == before
    assert before[f"tiny/cpu/{second.folder_name}/model.pte"] == b"b"
    assert (first.version, second.version, still_stands(store, first)) == (1, 2, False)
    assert (publish(store, "a").version, store.find("latest").version) == (1, 1)


def test_publishers_at_once_lose_nothing(remote):
    start = forking.Barrier(4)

    def publisher(name):
        for round in range(3):
            start.wait(120)
            publish(store_in(remote), f"{name}{round}" if round else "shared", report=name)

    processes = [in_process(publisher, name) for name in "abcd"]
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    store = store_in(remote)
    models = sorted(content.decode() for key, content in remote.contents().items() if key.endswith("model.pte"))
    assert models == ["a1", "a2", "b1", "b2", "c1", "c2", "d1", "d2", "shared"]
    assert verify(store).model_dump() == {"checked": list(range(1, 10)), "unfinished": [], "problems": []}
    assert store.find("latest").version == 9


def test_a_slow_publisher_does_not_move_latest_back(remote, monkeypatch):
    slow, upload = store_in(remote), store_in(remote).objects.upload
    monkeypatch.setattr(slow.objects, "upload", lambda *given: (publish(store_in(remote), "b"), upload(*given)))
    receipt = publish(slow, "a")
    assert (receipt.version, receipt.is_latest, slow.find("latest").version) == (1, False, 2)


def test_a_kill_at_any_write_leaves_the_old_release_current_and_the_next_run_finishes(remote):
    def doomed(name, fatal_write):
        writes = itertools.count(1)

        def before_a_write():
            if next(writes) == fatal_write:
                os.kill(os.getpid(), signal.SIGKILL)

        if isinstance(remote, S3Remote):
            events = s3._client().meta.events
            events.register(
                "before-send", lambda request, **_: None if request.method in ("GET", "HEAD") else before_a_write()
            )
        else:
            replace = Path.replace
            Path.replace = lambda *paths: before_a_write() or replace(*paths)
        publish(store_in(remote, name), LARGE, report="killed")

    for write in itertools.count(1):
        store = store_in(remote, f"at-{write}")
        publish(store, "old")
        (process := in_process(doomed, f"at-{write}", write)).join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert (store.find("latest").version, verify(store).problems) == (1, [])
        assert (publish(store, LARGE).version, store.find("latest").version) == (2, 2)
        assert verify(store).model_dump() == {"checked": [1, 2], "unfinished": [], "problems": []}
        assert not [name for name in store.objects.names("") if name.startswith(".partial")]
    # The entry, four files, the entry again and the pointer. A multipart upload takes four writes.
    assert write == (11 if isinstance(remote, S3Remote) else 8)


@pytest.mark.parametrize("fault", ["lose request", "lose answer", "cut answer"])
def test_every_request_may_be_dropped_once(fault, bucket, monkeypatch):
    store, turns = store_in(bucket), {}
    publish(store, "a"), publish(store, "b")

    def every_other(method, path, headers):
        key = (method, path, headers.get("Range"))
        turns[key] = not turns.get(key)
        return fault if turns[key] else None

    with relaying(os.environ["AWS_ENDPOINT_URL"], every_other) as endpoint:
        use_endpoint(monkeypatch, endpoint)
        assert publish(store, LARGE).version == 3
        assert roll_back(store, "latest", store.channel("latest")).version == 2
        assert (store.find("latest").version, verify(store).problems) == (2, [])


@pytest.mark.parametrize(
    ("fault", "words"), [("lose request", "does not answer"), ("flip a bit", "does not read back|PutObject")]
)
def test_an_upload_that_fails_for_good_does_not_move_latest(fault, words, bucket, monkeypatch):
    store, direct = store_in(bucket), os.environ["AWS_ENDPOINT_URL"]
    publish(store, "a")
    with relaying(
        direct, lambda method, path, _: fault if method == "PUT" and "model.pte" in path else None
    ) as endpoint:
        use_endpoint(monkeypatch, endpoint)
        with pytest.raises(PtelineError, match=words):
            publish(store, "b")
    use_endpoint(monkeypatch, direct)
    assert (store.find("latest").version, verify(store).unfinished) == (1, [2])
    with pytest.raises(InputError, match="unfinished"):
        store.find(2)
    assert publish(store, "b").version == 2


@pytest.mark.parametrize("problem", ["missing", "altered"])
def test_damage_to_any_object_is_found_and_then_repaired(problem, remote):
    store = store_in(remote)
    receipt, whole = publish(store, "a"), remote.contents()
    assert len(whole) == 6
    for key, content in whole.items():
        altered = content.replace(b'"report"', b'"Report"') if "versions" in key else b"x" + content[1:]
        remote.delete(key) if problem == "missing" else remote.put(key, altered)
        assert [(f"tiny/cpu/{p.key}", p.problem) for p in verify(store).problems] == [(key, problem)]
        assert not still_stands(store, receipt)
        receipt = publish(store, "a", report="from another build")
        assert (receipt.version, verify(store).problems, still_stands(store, receipt)) == (1, [], True)
        assert "/0001-" not in key or remote.contents()[key] == content
    assert remote.contents()[f"tiny/cpu/{receipt.folder_name}/report.html"] == b"report"


def test_the_number_of_a_release_that_was_deleted_is_not_given_to_another(remote):
    store = store_in(remote)
    publish(store, "a")
    for key in remote.contents():
        if "channels" not in key:
            remote.delete(key)
    assert publish(store, "b").version == 2


def test_records_of_a_newer_pteline_are_not_taken_for_damage(remote):
    publish(store_in(remote), "a")
    remote.put("tiny/cpu/channels/latest.json", b'{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade pteline"):
        publish(store_in(remote), "b")


def test_listings_are_paged(bucket):
    store = store_in(bucket)
    s3._client().meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    assert [publish(store, model).version for model in "abcde"] == [1, 2, 3, 4, 5]
    assert verify(store).checked == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(header, bucket):
    def ignore(params, **_):
        params.pop(header.replace("-", ""), None)

    s3._client().meta.events.register("provide-client-params.s3.PutObject", ignore)
    with pytest.raises(InputError, match=rf"conditional writes \({header}\)"):
        store_in(bucket).objects.check_writable()
    assert not bucket.contents()


def test_a_server_that_tests_conditions_only_on_existing_objects_is_accepted(bucket):
    def as_minio(params, **_):
        if params["Key"].removeprefix(bucket.prefix) not in bucket.contents():
            params.pop("IfMatch", None)

    s3._client().meta.events.register("provide-client-params.s3.PutObject", as_minio)
    store_in(bucket).objects.check_writable()
    assert not bucket.contents()


def test_a_silent_server_is_given_up_on_within_a_minute_of_timeouts(bucket, monkeypatch):
    seconds, asked = s3._SILENT_SECONDS, []
    monkeypatch.setattr(s3, "_SILENT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_endpoint(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        s3._client().meta.events.register("before-send.s3", lambda **_: asked.append(1))
        store = store_in(bucket)
        for ask in (store.objects.check_writable, lambda: store.channel("latest"), lambda: store.measure("a")):
            asked.clear()
            with pytest.raises(PtelineError, match="does not answer"):
                ask()
            assert 0 < len(asked) * seconds < 50


@pytest.mark.parametrize("lost", ["model.pte", "entry"])
def test_repairing_an_old_release_leaves_latest_where_it_is(lost, remote):
    store = store_in(remote)
    first, _ = publish(store, "a"), publish(store, "b")
    remote.delete("tiny/cpu/" + ("versions/0001.json" if lost == "entry" else first.key_of(lost)))
    repaired = publish(store, "a")
    assert (verify(store).problems, store.channel("latest").version, still_stands(store, repaired)) == ([], 2, True)


def test_promote_holds_the_margins_of_the_config_that_it_is_given(remote, releases, tmp_path):
    publish(store_in(remote), "a", kl=0.1), releases("promote"), publish(store_in(remote), "b", kl=0.13)
    for margin, code in ((0.02, 3), (0.04, 0)):
        (tmp_path / "c.yaml").write_text(CONFIG + f"publish: {{max_kl_increase: {margin}}}")
        releases("promote", name=str(tmp_path / "c.yaml"), expect=code)
        assert store_in(remote).channel("stable").version == (1 if code else 2)


def test_pull_writes_into_no_store_and_pulls_into_one_folder_take_turns(tmp_path):
    store = store_in(remote := FolderRemote(tmp_path / "store"))
    entries, to = [store.find(publish(store, model * 100_000).version) for model in "ab"], tmp_path / "app"
    whole = remote.contents()
    for place in (store.folder / entries[0].folder_name, store.folder, store.folder / "new"):
        with pytest.raises(InputError, match="is in the release store"):
            pull(store, entries[1], place)
    assert remote.contents() == whole
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda entry: pull(store, entry, to), entries * 20))
    assert open_bundle(to).manifest.identity in {entry.identity for entry in entries}


def test_promote_and_roll_back(remote, releases):
    store = store_in(remote)
    for version, model in enumerate("abc", start=1):
        publish(store, model)
        assert releases("promote")["version"] == version
    assert releases("promote", "--channel", "Beta", "--version", 2)["channel"] == "beta"
    assert [releases("rollback")["version"] for _ in range(2)] == [2, 1]
    assert "nothing before version 1" in releases("rollback", expect=2)["error"]["message"]
    assert [row["channels"] for row in releases("list")["releases"]] == [["stable"], ["beta"], ["latest"]]
    assert releases("promote", "--from", "beta")["version"] == 2

    assert releases("rollback", "--channel", "latest")["version"] == 2
    again = publish(store, "c")
    assert (again.is_latest, still_stands(store, again), releases("show")["version"]) == (False, True, 2)
    assert publish(store, "d").is_latest


def test_a_damaged_or_worse_release_is_not_promoted(remote, releases):
    store = store_in(remote)
    publish(store, "a", kl=0.1)
    releases("promote")
    publish(store, "b", kl=0.13, max_kl_increase=0.02)
    assert "may be 0.12" in releases("promote", expect=3)["error"]["message"]
    remote.delete(f"tiny/cpu/{publish(store, 'c').folder_name}/model.pte")
    assert "model.pte is missing" in releases("promote", expect=1)["error"]["message"]
    assert releases("verify", expect=1)["targets"]["cpu"]["problems"][0]["problem"] == "missing"
    assert releases("verify", "--channel", "stable")["ok"]
    assert releases("promote", "--version", 2, "--force")["previous_version"] == 1


def test_pull_verifies_and_replaces_only_a_bundle(remote, releases, tmp_path):
    store, to = store_in(remote), tmp_path / "my app" / "assets"
    publish(store, "a")
    second = publish(store, "b")
    releases("pull", "--version", 1, "--to", to)
    (to / "notes.txt").write_text("mine")
    remote.put(f"tiny/cpu/{second.folder_name}/model.pte", b"B")
    assert "model.pte is altered" in releases("pull", "--to", to, expect=1)["error"]["message"]
    assert (open_bundle(to).folder / "model.pte").read_text() == "a"
    publish(store, "b")
    releases("pull", "--to", to)
    assert [(to / name).read_text() for name in ("model.pte", "notes.txt")] == ["b", "mine"]
    assert open_bundle(to).manifest.identity == second.identity
    assert releases("show", "--file", to / "model.pte")["version"] == 2
    (to / "manifest.json").unlink()
    assert "not from a release" in releases("pull", "--version", 1, "--to", to, expect=2)["error"]["message"]


def test_diff_and_mistakes(remote, releases, tmp_path):
    publish(store_in(remote), "a"), publish(store_in(remote), "bb", kl=0.2)
    found = {row["key"]: (row["old"], row["new"]) for row in releases("diff")["differences"]}
    assert found.keys() == {"metrics.kl", "metrics.size_bytes", "files.model.pte", "inputs.checkpoint"}
    assert (found["metrics.kl"], releases("diff", "v2", "latest")["differences"]) == ((0.1, 0.2), [])
    publish(store_in(remote, target="npu"), "c")
    for arguments, words in [
        ([], "several targets: cpu, npu"),
        (["--target", "cpuu"], "Did you mean 'cpu'"),
        (["--target", "cpu", "--version", 7], "no version 7"),
        (["--target", "cpu", "--channel", "lates"], "Did you mean 'latest'"),
        (["--target", "cpu", "--channel", "../x"], "cannot name a channel"),
        (["--target", "cpu", "--channel", "latest", "--version", 1], "in one way"),
    ]:
        assert words in releases("show", *arguments, expect=2)["error"]["message"]
    assert "Did you mean 'tiny'" in releases("list", name="tini", expect=2)["error"]["message"]


def test_a_run_publishes_to_s3_repairs_it_and_leaks_no_credential(published, bucket):
    source = bucket.beside("runs/7")
    source.put_folder(published.folder / "checkpoint")
    source.put("optimizer.pt", b"not needed")
    settings = ("--set", f"publish.remote={bucket.address}/", "--set", f"model.source={source.address}")
    target = published.run(*settings)
    assert [name for name, stage in target["stages"].items() if not stage["cached"]] == ["publish"]
    assert not list(published.workspace.rglob("optimizer.pt"))
    prefix, whole = target["remote"].removeprefix(f"{bucket.address}/"), bucket.contents()
    assert all(whole[f"{prefix}/{path.name}"] == path.read_bytes() for path in Path(target["bundle"]).iterdir())
    assert json.loads(whole[f"{prefix}/manifest.json"])["inputs"]["source"] == source.address
    bucket.put(f"{prefix}/model.pte", whole[f"{prefix}/model.pte"][::-1])
    assert published.stage("publish", *settings)["version"] == 1
    assert bucket.contents() == whole
    everything = [*whole.values(), *(path.read_bytes() for path in published.workspace.rglob("*") if path.is_file())]
    assert not any(secret.encode() in content for content in everything for secret in (KEY_ID, SECRET))


def test_a_missing_bucket_is_refused_before_any_work(project, bucket):
    with pytest.raises(InputError, match=r"publish.remote: s3://not-there/tiny/cpu: there is no such bucket"):
        project.request("publish.remote=s3://not-there")
