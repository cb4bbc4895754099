"""Small bundles that hold no model, and the objects of a store as an outsider sees them."""

import tempfile
from pathlib import Path

from pteline.evaluation.measurements import Score
from pteline.files import folder_digests
from pteline.store.bundle import Inputs, Manifest, Runner, identity_of
from pteline.store.publishing import publish_bundle


def publish(store, model, report="report", kl=0.1, text="text", **settings):
    with tempfile.TemporaryDirectory() as folder:
        staged = Path(folder)
        for name, content in (("model.pte", model), ("tokenizer.json", "{}"), ("report.html", report)):
            (staged / name).write_text(content)
        files = folder_digests(staged)
        texts = dict.fromkeys(["calibration_text", "validation_text"], text)
        data = {key: {"data": []} for key in ("calibration", "validation")}
        Manifest(
            name="tiny",
            target="cpu",
            identity=identity_of(files),
            created=0,
            files=files,
            inputs=Inputs(source="source", revision=None, checkpoint=model[:9], checkpoint_files={}, **texts),
            config={"targets": {"cpu": {}}, "publish": settings, **data},
            tokens={},
            versions={},
            precision=[],
            measurements={"rungs": [{"score": dict.fromkeys(Score.model_fields, 1) | {"kl": kl}}]},
            runner=Runner(name="", release="", command=""),
        ).write(staged / "manifest.json")
        return publish_bundle(store, staged)


class FolderRemote:
    def __init__(self, root):
        self.root, self.address = root, str(root)

    def contents(self):
        files = (path for path in self.root.rglob("*") if path.is_file() and path.name != ".lock")
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in files}

    def put(self, key, content):
        self.delete(key)
        (self.root / key).write_bytes(content)

    def delete(self, key):
        (self.root / key).unlink(missing_ok=True)


class S3Remote:
    def __init__(self, client, bucket, prefix="our models"):
        self.client, self.bucket, self.prefix, self.address = client, bucket, f"{prefix}/", f"s3://{bucket}/{prefix}"

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix).get("Contents", [])
        bodies = {o["Key"]: self.client.get_object(Bucket=self.bucket, Key=o["Key"])["Body"].read() for o in listed}
        return {key.removeprefix(self.prefix): body for key, body in bodies.items()}

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=content)

    def put_folder(self, folder):
        for path in folder.iterdir():
            self.put(path.name, path.read_bytes())

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def beside(self, prefix):
        return S3Remote(self.client, self.bucket, prefix)
