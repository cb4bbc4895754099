"""A real S3 server on loopback: moto's, or SeaweedFS if TEST_SEAWEEDFS names its `weed` program."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from project import wait_until

KEY_ID, SECRET = "AKIATESTONLYKEYID000", "test-only-secret/never+logged"
# moto checks a condition and then writes, so only one request at a time makes that atomic.
_MOTO = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import run_simple
run_simple("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=False)
"""


def free_ports(count=1):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def client(endpoint):
    import boto3

    return boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=KEY_ID, aws_secret_access_key=SECRET)


@contextlib.contextmanager
def serving(folder):
    port, *others = free_ports(8)
    command = [sys.executable, "-c", _MOTO, str(port)]
    if weed := os.environ.get("TEST_SEAWEEDFS"):
        user = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
        ]
        command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}", f"-s3.port={port}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=2000", "-master.volumeSizeLimitMB=100"]
        command += [
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            *(f"-{name}={number}" for name, number in zip(names, others, strict=True)),
        ]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            wait_until(lambda: server.poll() is not None or _is_listening(port))
            assert server.poll() is None, (folder / "log").read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path, self.headers)
        self.close_connection = True
        if fault == "lose request":
            return
        if fault == "flip a bit":
            body = bytes([body[0] ^ 1]) + body[1:]
        with contextlib.closing(http.client.HTTPConnection(self.server.behind)) as connection:
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = connection.getresponse()
            content = response.read()
        if fault == "lose answer":
            return
        self.send_response_only(response.status)
        headers = {key.title(): value for key, value in response.getheaders() if key.lower() != "transfer-encoding"}
        for key, value in ({"Content-Length": str(len(content))} | headers | {"Connection": "close"}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut answer" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextlib.contextmanager
def relaying(endpoint, fault):
    """A network between us and the server. `fault` sees each request, and names what befalls it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as relay:
        relay.behind, relay.fault, relay.handle_error = endpoint.removeprefix("http://"), fault, lambda *_: None
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()
