"""Objects under an `s3://` address. Endpoint, region and credentials are whatever boto3 finds."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pteline.errors import PtelineError, UnreachableError
from pteline.store.objects import Found, Sink

_ATTEMPTS = 6
_SILENT_ATTEMPTS, _SILENT_SECONDS = 2, 20
_MISSING = ("NoSuchKey", "NotFound", "404")
_LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "412", "409", *_MISSING)
_DENIED = ("AccessDenied", "Forbidden", "403", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")


class S3Objects:
    def __init__(self, address: str) -> None:
        self.address = address
        self._bucket, _, self._prefix = address.removeprefix("s3://").partition("/")

    def names(self, folder: str) -> list[str]:
        files, folders = self._list(folder)
        return sorted({*files, *folders})

    def tags(self, folder: str) -> dict[str, str]:
        return self._list(folder)[0]

    def read(self, key: str) -> Found | None:
        from botocore.exceptions import IncompleteReadError, ResponseStreamingError

        def get() -> Found:
            response = _client().get_object(Bucket=self._bucket, Key=self._key(key))
            return Found(response["Body"].read(), response["ETag"])

        with self._explained(ignoring=_MISSING):
            for _ in range(_ATTEMPTS - 1):  # botocore retries a request, but not a body that breaks off
                with contextlib.suppress(IncompleteReadError, ResponseStreamingError):
                    return get()
            return get()
        return None

    def write(self, key: str, content: bytes, replacing: Found | None) -> bool:
        condition = {"IfMatch": replacing.tag} if replacing else {"IfNoneMatch": "*"}
        with self._explained(ignoring=_LOST_RACE):
            _client().put_object(Bucket=self._bucket, Key=self._key(key), Body=content, **condition)
            return True
        # If the answer to a write is lost, its retry loses the race against the write itself.
        return (now := self.read(key)) is not None and now.content == content

    def upload(self, key: str, path: Path) -> None:
        kind = {".html": "text/html; charset=utf-8", ".json": "application/json"}.get(path.suffix)
        # A multipart upload whose last answer was lost is gone when that request is retried.
        with self._explained(ignoring=("NoSuchUpload",)), path.open("rb") as file:
            _client().upload_fileobj(file, self._bucket, self._key(key), {"ContentType": kind} if kind else None)

    def download(self, key: str, sink: Sink) -> bool:
        with self._explained(ignoring=_MISSING):
            _client().download_fileobj(self._bucket, self._key(key), SimpleNamespace(write=sink))
            return True
        return False

    def delete(self, key: str) -> None:
        with self._explained():
            _client().delete_object(Bucket=self._bucket, Key=self._key(key))

    def check_writable(self) -> None:
        """By writes that must be refused. Some servers ignore conditions, and publishers there would lose releases."""
        self.names("channels")
        key = ".probe"  # one object stays where none can be deleted
        with self._explained(ignoring=_DENIED):
            _client().delete_object(Bucket=self._bucket, Key=self._key(unique := f"{key}-{uuid.uuid4().hex}"))
            key = unique

        def is_taken(**condition: str) -> bool:
            with self._explained(ignoring=_LOST_RACE):
                _client().put_object(Bucket=self._bucket, Key=self._key(key), Body=b"probe", **condition)
                return True
            return False

        try:
            is_taken()  # some servers test a condition only on an object that exists
            if is_taken(IfNoneMatch="*"):
                raise _unconditional(self.address, "If-None-Match")
            if is_taken(IfMatch=f'"{"0" * 32}"'):
                raise _unconditional(self.address, "If-Match")
        finally:
            if key != ".probe":
                self.delete(key)

    def parts_in_flight(self, folder: str) -> dict[str, int]:
        """How far each unfinished upload has come. Listings do not show these."""
        parts = {}
        with self._explained(ignoring=(*_DENIED, "NotImplemented", "NoSuchUpload")):
            for page in self._pages("list_multipart_uploads", Prefix=self._folder(folder)):
                for upload in page.get("Uploads", []):
                    pages = self._pages("list_parts", Key=upload["Key"], UploadId=upload["UploadId"])
                    name = upload["Key"].removeprefix(self._folder(folder))
                    parts[f"{name} {upload['UploadId']}"] = sum(len(page.get("Parts", [])) for page in pages)
        return parts

    def _key(self, key: str) -> str:
        return "/".join(filter(None, [self._prefix, key]))

    def _folder(self, folder: str) -> str:
        return self._key(folder) and f"{self._key(folder)}/"

    def _pages(self, operation: str, **arguments: str) -> Iterator[dict[str, Any]]:
        return iter(_client().get_paginator(operation).paginate(Bucket=self._bucket, **arguments))

    def _list(self, folder: str) -> tuple[dict[str, str], list[str]]:
        prefix, files, folders = self._folder(folder), dict[str, str](), []
        with self._explained():
            for page in self._pages("list_objects_v2", Prefix=prefix, Delimiter="/"):
                files |= {o["Key"].removeprefix(prefix): f"{o['ETag']} {o['Size']}" for o in page.get("Contents", [])}
                folders += [p["Prefix"].removeprefix(prefix).rstrip("/") for p in page.get("CommonPrefixes", [])]
        files.pop("", None)  # consoles mark a folder with an empty object
        return files, folders

    @contextlib.contextmanager
    def _explained(self, ignoring: tuple[str, ...] = ()) -> Iterator[None]:
        """Only an error's code or class is passed on, since its words can quote a key or a signed address."""
        from boto3.exceptions import Boto3Error
        from botocore import exceptions
        from s3transfer.exceptions import RetriesExceededError

        setup = "Check the AWS_* variables, or the profile that AWS_PROFILE names."
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            if code in ignoring:
                return
            if code == "NoSuchBucket":
                advice = "Create it, or check the name and AWS_ENDPOINT_URL."
                raise UnreachableError(f"{self.address}: there is no such bucket. {advice}") from None
            if code in _DENIED:
                raise UnreachableError(f"{self.address} refused these credentials ({code}). {setup}") from None
            if code == "NotImplemented" and error.operation_name == "PutObject":
                raise _unconditional(self.address, "If-Match and If-None-Match") from None
            message = f"{self.address} answered {error.operation_name} with {code}. Run again."
            raise PtelineError(message, is_passing=True) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, Boto3Error, RetriesExceededError) as error:
            raise PtelineError(
                f"{self.address} does not answer ({type(error).__name__}). Check the network and AWS_ENDPOINT_URL, "
                "and run again; nothing is lost.",
                is_passing=type(error) is not exceptions.HTTPClientError,  # silence has been waited out already
            ) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise UnreachableError(f"{self.address} cannot be used ({type(error).__name__}). {setup}") from None


def _unconditional(address: str, header: str) -> UnreachableError:
    return UnreachableError(
        f"{address} does not honour conditional writes ({header}), so publishers could overwrite each other. "
        "Upgrade that server, or use another."
    )


@cache
def _client() -> Any:
    import boto3
    from botocore.config import Config

    attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS}
    # Many servers lack AWS's newer checksums. Every file is read back and hashed in any case.
    config = Config(
        connect_timeout=_SILENT_SECONDS,
        read_timeout=_SILENT_SECONDS,
        retries={"mode": "standard", **attempts},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = boto3.Session().client("s3", config=config)
    client.meta.events.register_first("needs-retry.s3", _give_up_on_silence)
    return client


def _give_up_on_silence(attempts: int, caught_exception: Exception | None, **_: object) -> None:
    """A quick failure is worth every attempt. With silence they would take minutes, at each level that retries."""
    from botocore.exceptions import ConnectTimeoutError, HTTPClientError, ReadTimeoutError

    if isinstance(caught_exception, ConnectTimeoutError | ReadTimeoutError) and attempts >= _SILENT_ATTEMPTS:
        raise HTTPClientError(error="timed out")
