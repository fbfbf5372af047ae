"""Downloading pretrained weights, from a hub on loopback."""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support import models
from support.common import write_file
from yolo9000 import InputError
from yolo9000.downloads import MOBILENET, HubModel

FETCH = "from yolo9000.downloads import MOBILENET; MOBILENET.fetch()"


class TruncatingHub(BaseHTTPRequestHandler):
    """Announces a file of 1,000 bytes, and sends ten."""

    def do_HEAD(self):
        self.send_response(200)
        for header in (("X-Repo-Commit", MOBILENET.revision), ("ETag", "a" * 64)):
            self.send_header(*header)
        self.send_header("Content-Length", "1000")
        self.end_headers()

    def do_GET(self):
        if self.headers.get("Range"):
            return self.send_error(404)
        self.do_HEAD()
        self.wfile.write(bytes(10))

    def log_message(self, *_):
        pass


@contextmanager
def serve_fake_hub(hub):
    """Runs this handler on loopback, and gives an environment in which it is the hub."""
    with HTTPServer(("127.0.0.1", 0), hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        inherited = {k: v for k, v in os.environ.items() if not re.match(r"(?i)hf_|.*_proxy$", k)}
        yield inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": "hub"}
        server.shutdown()


def test_truncated_download_reports_error_and_cleans_up():
    models.make_squares_dataset().save("set", "yolo")
    with serve_fake_hub(TruncatingHub) as environment:
        done = subprocess.run(
            [sys.executable, "-m", "yolo9000", "train", "--data=set", "--model=mobilenet"],
            env=environment | {"YOLO9000_OFFLINE": "0"},
            capture_output=True,
            text=True,
            check=False,
        )
    (message,) = done.stderr.strip().splitlines()
    assert (done.returncode, f"from {environment['HF_ENDPOINT']} failed" in message) == (2, True)
    assert not [
        *Path("hub").rglob("*.safetensors"),
        *Path("hub").rglob("a" * 64),
        *Path().glob("runs"),
    ]


def test_download_accepts_very_large_timeout():
    class CompleteHub(TruncatingHub):
        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(bytes(1000))

    with serve_fake_hub(CompleteHub) as environment:
        environment |= {"HF_HUB_ETAG_TIMEOUT": str(10**9), "YOLO9000_OFFLINE": "0"}
        subprocess.run([sys.executable, "-c", FETCH], env=environment, check=True)
    assert [path.read_bytes() for path in Path("hub").rglob("*.safetensors")] == [bytes(1000)]


def test_offline_mode_sends_no_request():
    class CountingHub(TruncatingHub):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return super().parse_request()

    requests = []
    with serve_fake_hub(CountingHub) as environment:
        done = subprocess.run([sys.executable, "-c", FETCH], env=environment, capture_output=True)
    assert (requests, b"YOLO9000_OFFLINE forbids" in done.stderr) == ([], True)


def test_corrupt_download_is_reported(monkeypatch):
    (path := Path("model.safetensors")).write_text(json.dumps("not weights"))
    monkeypatch.setattr(HubModel, "fetch", lambda self: path)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged\. Remove it"):
        MOBILENET.load_weights()


class PrivateMirror(TruncatingHub):
    """Needs a token. As a proxy, it rejects every request."""

    def do_HEAD(self):
        if self.path.startswith("http"):
            self.send_error(407)
        elif self.headers.get("Authorization") != "Bearer mirror-token":
            self.send_error(401)
        else:
            super().do_HEAD()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(1000))


def fetch_in_subprocess(environment):
    """Returns the standard error. The client's retries do not wait."""
    command = [sys.executable, "-c", f"import time; time.sleep = lambda _: None; {FETCH}"]
    environment = environment | {"YOLO9000_OFFLINE": "0"}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stderr


def test_mirror_gets_its_token():
    with serve_fake_hub(PrivateMirror) as environment:
        errors = fetch_in_subprocess(environment)
        assert f"from {environment['HF_ENDPOINT']} failed (HTTP 401). Set HF_TOKEN" in errors
        fetch_in_subprocess(environment | {"HF_TOKEN": "mirror-token"})
    assert [path.read_bytes() for path in Path("hub").rglob("*.safetensors")] == [bytes(1000)]


def test_public_hub_gets_no_token(monkeypatch):
    monkeypatch.setenv("YOLO9000_OFFLINE", "0")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "https://huggingface.co")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, token, **__: str(token))
    assert MOBILENET.fetch() == Path("False")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HF_HUB_OFFLINE", "1", "HF_HUB_OFFLINE forbids"),
        ("TRANSFORMERS_OFFLINE", "1", "TRANSFORMERS_OFFLINE forbids"),
        ("http_proxy", "http://ann:secret@{host}", "through the proxy {host} failed (HTTP 407)"),
        ("HF_HUB_CACHE", "file/hub", "cannot be stored in file/hub (Not a directory)"),
    ],
)
def test_download_error_names_its_cause(variable, value, message):
    write_file("file", "")
    with serve_fake_hub(PrivateMirror) as environment:
        host = environment["HF_ENDPOINT"].removeprefix("http://")
        changes = {"HF_TOKEN": "mirror-token", variable: value.format(host=host)}
        errors = fetch_in_subprocess(environment | changes)
    assert message.format(host=host) in errors
    assert "secret" not in errors and "mirror-token" not in errors


def test_closed_connection_names_the_endpoint():
    class ClosingHub(TruncatingHub):
        def do_HEAD(self):
            self.close_connection = True

    with serve_fake_hub(ClosingHub) as environment:
        errors = fetch_in_subprocess(environment)
    pattern = (
        rf"from {environment['HF_ENDPOINT']} failed \(.*without.*response.*Check .*HF_ENDPOINT"
    )
    assert re.search(pattern, errors)
