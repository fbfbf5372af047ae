"""Cameras and streams: servers on the loopback address, and a mock camera."""

import base64
import io
import json
import os
import signal
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import cv2
import pytest
from PIL import Image

from support.common import run_python
from support.detectors import (
    draw_squares,
    find_frames,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
    write_video,
)
from yolo9000.passwords import redact_credentials

SECRET = "hunter2"
LOGIN = base64.b64encode(f"me:{SECRET}".encode())


def encode_jpeg(number):
    Image.fromarray(draw_squares([(8 + number % 90, 32)])).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


class Camera(socketserver.StreamRequestHandler):
    """Motion JPEG over HTTP or RTSP, behind a password; and `/clip.*`, a file.

    Each connection to `/scripted` gets the next list of frames in the server's `connections`.
    """

    def handle(self):
        with suppress(OSError):
            while lines := list(iter(lambda: self.rfile.readline().strip(), b"")):
                (method, path, protocol), *_ = map(bytes.split, lines)
                echo = b"".join(line + b"\r\n" for line in lines if line.startswith(b"CSeq"))
                self.start = b"%b %%b\r\n%b" % (protocol, echo)
                if not any(line.endswith(LOGIN) for line in lines):
                    self.send_reply(b'WWW-Authenticate: Basic realm="a"\r\n', status=b"401 No")
                elif method == b"GET":
                    return self.serve_http(path)
                else:
                    self.serve_rtsp(method)

    def send_reply(self, heading=b"", body=b"", status=b"200 OK"):
        length = b"Content-Length: %d\r\n\r\n" % len(body)
        self.wfile.write(self.start % status + heading + length + body)

    def generate_frames(self):
        for number in count():
            if self.server.closing.wait(0.005):
                return
            yield number, encode_jpeg(number)

    def serve_http(self, path):
        if path.startswith(b"/clip."):
            return self.send_reply(body=Path(path[1:].decode()).read_bytes())
        if path == b"/scripted" and not self.server.connections:
            return self.send_reply(status=b"503 Down")
        kind = b"Content-Type: multipart/x-mixed-replace;boundary=b\r\n\r\n"
        self.wfile.write(self.start % b"200 OK" + kind)
        endless = (image for _, image in self.generate_frames())
        for image in self.server.connections.pop(0) if path == b"/scripted" else endless:
            part = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
            self.wfile.write(part % (len(image), image))

    def serve_rtsp(self, method):
        description = b"v=0\r\nm=video 0 RTP/AVP 26\r\n" * (method == b"DESCRIBE")
        self.send_reply(b"Session: 1\r\nTransport: RTP/AVP/TCP;interleaved=0-1\r\n", description)
        for number, image in self.generate_frames() if method == b"PLAY" else ():
            # RFC 2435: one packet for each frame, at quality 75, of 16 by 12 blocks.
            packet = struct.pack(">BBHIII4B", 128, 154, number, 3600 * number, 1, 0, 1, 75, 16, 12)
            packet += image.partition(b"\xff\xda")[2][12:]
            self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


@pytest.fixture
def connections():
    return []


@pytest.fixture
def short_reconnect(monkeypatch):
    monkeypatch.setattr("yolo9000.inference.video.RECONNECT_DELAYS", (0.01, 0.01))
    monkeypatch.setattr("yolo9000.inference.video.RECONNECT_SECONDS", 0)


@pytest.fixture
def host(monkeypatch, connections):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENCV_FFMPEG_LOGLEVEL", "56")  # everything, as a user may have asked
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Camera) as server:
        server.connections = connections
        server.closing, server.daemon_threads = threading.Event(), True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:se@cret@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://me:se/cret@cam/live", "rtsp://..."),
        ("http://cam/video?user=me&pwd=secret", "http://cam/video"),
        ("http://cam/video?pwd=se@cret", "http://..."),
        ("rtsp://cam/user=me_password=secret_channel=1.sdp", "rtsp://cam/"),
        ("rtps:/me:secret@cam", "rtps:/cam"),
        ("me:secret@cam/live", "cam/live"),
        (r"C:\photos\a@b=c.jpg", r"C:\photos\a@b=c.jpg"),
    ],
)
def test_address_is_shown_without_its_password(address, shown):
    assert redact_credentials(address) == shown


@pytest.mark.parametrize(
    ("scheme", "stop"), [("http", signal.SIGINT), ("rtsp", signal.SIGTERM), ("http", signal.SIGHUP)]
)
def test_stopped_stream_leaves_complete_files_and_no_password(host, scheme, stop):
    # The signal comes while the tenth result is half written.
    script = f"""if True:
        import signal, sys, yolo9000.inference.loading as loading
        from support.detectors import make_stub_detector
        from yolo9000 import Detections, cli
        loading.load, plot, calls = lambda *_: make_stub_detector(), Detections.plot, []
        def plot_and_signal(result):
            calls.append(result)
            if len(calls) == 10:
                signal.raise_signal({int(stop)})
            return plot(result)
        Detections.plot = plot_and_signal
        sys.exit(cli.main())"""
    outputs = "--json=f.json --csv=c.csv --table=t.csv --crops=crops --out=drawn".split()  # noqa: SIM905
    address = f"{scheme}://me:{SECRET}@{host}/live?key={SECRET}"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENCV_LOG_LEVEL": "DEBUG"}
    done = subprocess.run(
        [sys.executable, "-c", script, "detect", address, *outputs],
        env=os.environ | environment | {"OPENCV_VIDEOIO_DEBUG": "1"},
        capture_output=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    records = json.loads(Path("f.json").read_text())
    assert [record["image"] for record in records] == [f"{scheme}://{host}/live"] * 10
    assert [record["box"][1] for record in records] == pytest.approx([32] * 10, abs=2)
    assert (
        len(read_csv_rows("c.csv"))
        == len(read_csv_rows("t.csv"))
        == 1 + len(list(Path("crops").glob("*/*")))
    )
    (video,) = Path("drawn").glob("[!.]*")
    assert cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT) >= 10
    written = [bytes(path) + path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    for content in (done.stdout, done.stderr, *written):
        assert SECRET.encode() not in content
        assert LOGIN not in content


def test_errors_show_no_password(host, monkeypatch, capfd):
    address = f"rtsp://you:{SECRET}@{host}/live"
    assert run_detect_command(monkeypatch, make_stub_detector(), address) == 2
    assert f"Cannot open rtsp://{host}/live" in (shown := "".join(capfd.readouterr()))
    for arguments in ([address, "--labels=set"], [address, f"--limit={address}"], [address[1:]]):
        assert run_detect_command(monkeypatch, make_stub_detector(), *arguments) == 2
    assert SECRET not in shown + "".join(capfd.readouterr())


def test_file_url_loses_no_frame(host):
    write_video("clip.avi", "MJPG")
    results = make_stub_detector().stream(f"http://me:{SECRET}@{host}/clip.avi")
    assert [(r.frame, round(r.seconds, 3)) for r in results] == [(n, n / 10) for n in range(6)]


def test_stream_survives_corrupt_frame_and_dropped_connection(
    host, connections, short_reconnect, monkeypatch, capsys
):
    monkeypatch.setattr(
        "yolo9000.inference.video.iterate_latest", lambda s: ((0, 0, frame) for frame in s)
    )
    images = [encode_jpeg(8 * number) for number in range(7)]  # FFmpeg opens no stream under 2 kB
    connections += [[*images[:2], images[2][:200], images[3]], images[4:]]
    address = f"http://me:{SECRET}@{host}/scripted"
    assert run_detect_command(monkeypatch, make_stub_detector(), address, "--json=f.json") == 2
    records = json.loads(Path("f.json").read_text())
    assert [record["frame"] for record in records] == [0, 1, 3, 4, 5, 6]
    assert [r["box"][0] for r in records] == pytest.approx([8, 16, 32, 40, 48, 56], abs=1.5)
    printed, name = capsys.readouterr().err, f"http://{host}/scripted"
    assert f"Skipped the damaged frame 2 of {name}" in printed
    assert f"Reconnected to {name} after 4 frames" in printed
    assert f"error: Lost {name} after 7 frames, and could not reconnect" in printed


@pytest.mark.filterwarnings("ignore:No more frames")
def test_file_without_a_frame_count_is_not_replayed(host, short_reconnect):
    write_video("clip.ts", "mpg2", 25)
    results = list(islice(make_stub_detector().stream(f"http://me:{SECRET}@{host}/clip.ts"), 20))
    assert (results[-1].frame, results[-1].error) == (5, None)


def test_truncated_download_is_an_error(host):
    content = write_video("clip.avi", "MJPG").read_bytes()
    Path("clip.avi").write_bytes(content[: find_frames(content)[3] - 8])
    *frames, last = make_stub_detector().stream(f"http://me:{SECRET}@{host}/clip.avi")
    assert [result.frame for result in frames] == [0, 1, 2]
    assert "ended after 3 of the 6 frames" in last.error


def test_ffmpeg_is_silenced_before_opencv_is_imported():
    script = """if True:
        import os, sys, yolo9000.cli
        class Finder:
            def find_spec(self, name, *_):
                if name == "cv2":
                    sys.exit(print(os.environ["OPENCV_FFMPEG_LOGLEVEL"]))
        sys.meta_path.insert(0, Finder())
        yolo9000.cli.main()"""
    address = f"rtsp://me:{SECRET}@127.0.0.1:9/live"
    assert run_python("-c", script, "detect", address, OPENCV_FFMPEG_LOGLEVEL="56") == "-8\n"


class MockCamera:
    """Whenever `go` is released, it gives ten frames in one array, and then releases `sent`."""

    def __init__(self):
        self.go, self.sent, self.released = threading.Semaphore(0), threading.Semaphore(0), False
        self._frames = self.generate_frames()

    def generate_frames(self):
        yield (pixels := draw_squares([(0, 9)]))
        for burst in range(3):
            assert self.go.acquire(timeout=30)
            for n in range(1, 11):
                pixels[:] = draw_squares([(10 * burst + n, 9)])
                yield pixels
            self.sent.release()

    def read(self):
        pixels = next(self._frames, None)
        return pixels is not None, None if pixels is None else pixels[..., ::-1].copy()

    def release(self):
        self.released = True

    def get(self, *_):
        return 0

    set = get

    def isOpened(self):
        return True


@pytest.mark.filterwarnings("ignore:No more frames")
@pytest.mark.parametrize("kind", ["number", "iterable"])
def test_live_source_gives_its_newest_frame(monkeypatch, kind, short_reconnect):
    camera, seen = MockCamera(), []
    monkeypatch.setattr(cv2, "VideoCapture", {2: camera}.get)
    by_number = kind == "number"
    results = make_stub_detector().stream(
        2 if by_number else camera.generate_frames(), live=not by_number
    )
    for result in islice(results, 4):
        seen.append((result.frame, round(result.detections.xyxy[0, 0])))
        if result.frame < 30:
            camera.go.release()
            assert camera.sent.acquire(timeout=30)
    assert seen == [(0, 0), (10, 10), (20, 20), (30, 30)]
    assert [result.error[:22] for result in results] == ["Lost camera 2 after 31"] * by_number
    assert (result.source, camera.released) == (("camera 2", True) if by_number else ("", False))


def test_ctrl_c_ends_the_wait_for_a_stalled_camera(monkeypatch):
    camera, main_thread = MockCamera(), threading.get_ident()
    open_file = cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda *a: camera if a == (0,) else open_file(*a))
    monkeypatch.setattr("yolo9000.parallel.STOP_SECONDS", 0)

    def send_interrupt_soon(*_):
        threading.Timer(0.1, signal.pthread_kill, [main_thread, signal.SIGINT]).start()
        return ["camera"]

    monkeypatch.setattr(
        "yolo9000.inference.result_names.ResultNames.get_parts", send_interrupt_soon
    )
    assert (
        run_detect_command(monkeypatch, make_stub_detector(), "0", "--json=f.json", "--out=o") == 0
    )
    assert [r["image"] for r in json.loads(Path("f.json").read_text())] == ["camera 0"]
    assert b"moov" in Path("o/camera.mp4").read_bytes()  # the index, which is written last
    camera.go.release()
