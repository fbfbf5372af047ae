"""Downloading a known dataset, from a server on loopback."""

import io
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from support.common import write_file
from yolo9000 import InputError
from yolo9000.data import known
from yolo9000.data.known import compute_content_digest

FILES = {"Annotations/a.xml": b"<annotation/>", "ImageSets/Main/train.txt": b"a\n"}


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(f"repo-commit/BCCD/{name}", content)
    return buffer.getvalue()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves the given bytes on loopback, in place of BCCD's archive."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    server = HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("YOLO9000_OFFLINE", "0")
    monkeypatch.setenv("YOLO9000_CACHE", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(content, **changes):
        if content is not None:
            write_file("site/bccd.zip", content)
        url = f"http://127.0.0.1:{server.server_port}/bccd.zip"
        monkeypatch.setattr(known, "BCCD", replace(known.BCCD, url=url, **changes))

    yield serve
    server.shutdown()
    server.server_close()


def read_files(directory):
    return {
        p.relative_to(directory).as_posix(): p.read_bytes() for p in Path(directory).rglob("*.*")
    }


def test_only_the_expected_files_are_unpacked_and_then_cached(serve):
    serve(
        make_zip(FILES | {"../../../out.txt": b"", "Annotations/../../x.xml": b""}),
        digest=compute_content_digest(FILES),
    )
    assert read_files(known.fetch("bccd")) == FILES
    assert sorted(read_files(".")) == [*(f"cache/bccd/{name}" for name in FILES), "site/bccd.zip"]
    Path("site/bccd.zip").unlink()
    assert known.fetch("bccd") == Path("cache/bccd")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "404"),
        (make_zip(FILES)[:-30], "not a zip file"),
        (
            make_zip(FILES | {"Annotations/a.xml": b"changed"}),
            "does not contain the expected files",
        ),
        (make_zip({"Annotations/a.xml": bytes(10**6)}), "unpacks to more than"),
    ],
    ids=["missing", "cut short", "altered", "too large"],
)
def test_failed_download_leaves_no_file(serve, content, message):
    serve(content, digest=compute_content_digest(FILES), max_bytes=10**5)
    with pytest.raises(InputError, match=message):
        known.fetch("bccd")
    assert not list(Path("cache").iterdir())


def test_offline_mode_blocks_download_and_local_data_takes_precedence(serve, monkeypatch):
    serve(make_zip(FILES), digest=compute_content_digest(FILES))
    monkeypatch.setenv("YOLO9000_OFFLINE", "1")
    with pytest.raises(InputError, match="YOLO9000_OFFLINE forbids"):
        known.fetch("bccd")
    write_file("cache/bccd/file", "")
    write_file("own/bccd/file", "")
    monkeypatch.setenv("YOLO9000_DATA", "own")
    assert known.fetch("bccd") == Path("own/bccd")


def test_pinned_digest_matches_the_real_dataset(serve, real_data):
    serve(make_zip(read_files(real_data / "bccd") | {"README.md": b"left out"}))
    assert len(read_files(known.fetch("bccd"))) == 2 * 364 + 4


def test_run_directory_does_not_shadow_builtin_dataset(monkeypatch):
    write_file("own/bccd/file", "")
    monkeypatch.setenv("YOLO9000_DATA", "own")
    for name in (".lock", "run.json", "samples.jpg"):
        write_file(f"bccd/{name}", "{}")
        assert known.resolve_dataset_path("bccd") == Path("own/bccd")
    write_file("bccd/samples.txt", "0 .5 .5 .1 .1")
    assert known.resolve_dataset_path("bccd") == Path("bccd")
