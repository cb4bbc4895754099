"""The few calls of the Hugging Face hub that its client makes, served from a folder on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        name = (api or file or [None, "nobody/nothing"])[1]
        repository = self.server.root / name
        if not repository.is_dir():
            self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        elif api and (repository / "busy").exists():
            (repository / "busy").unlink()
            self.answer(b"{}", 503)
        elif file and (repository / "gated").exists():
            self.answer(b"{}", 403, {"X-Error-Code": "GatedRepo"})
        elif file:
            self.send_file(repository / file[2])
        elif api[2] == "tree":
            inside = (
                (repository / api[3]).rglob("*")
                if "recursive=true" in self.path.lower()
                else (repository / api[3]).glob("*")
            )
            self.answer(json.dumps([self.describe(entry, repository) for entry in sorted(inside)]).encode())
        else:
            files = [{"rfilename": str(p.relative_to(repository))} for p in repository.rglob("*") if p.is_file()]
            self.answer(json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())

    do_HEAD = do_GET

    def describe(self, path, repository):
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": str(path.relative_to(repository)), "size": path.stat().st_size, "oid": COMMIT}

    def send_file(self, path):
        if not path.is_file():
            return self.answer(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        with path.open("rb") as file:
            content = file.read(int(wanted[2]) + 1 - file.seek(int(wanted[1])) if wanted else -1)
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT}
        if self.command == "GET":
            self.server.sent[path.name] = self.server.sent.get(path.name, 0) + len(content)
        return self.answer(content, 206 if wanted else 200, headers)

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(root):
    """Gives the environment that points a client here, and the bytes sent of each file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.sent = root, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / ".cache"),
            "HF_HUB_CACHE": str(root / ".cache" / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield environment, server.sent
        finally:
            server.shutdown()
