"""No frame of a video file is lost without a warning, and no broken drawing gets its final name."""

import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.common import write_file
from support.detectors import (
    find_frames,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
    write_video,
)
from yolo9000 import Detections
from yolo9000.errors import InputWarning
from yolo9000.inference.containers import inspect_container
from yolo9000.inference.timeline import Timeline


def write_damaged_video(path, damaged_frames):
    content = bytearray(write_video(path, "MJPG").read_bytes())
    for start in np.take(find_frames(content), damaged_frames):
        end = content.index(b"\xff\xd9", start)
        content[start:end] = bytes(end - start)
    write_file(path, bytes(content))


def count_frames(path):
    video, count = cv2.VideoCapture(str(path)), 0
    while video.read()[0]:
        count += 1
    return count


def replace_mp4_box(path, kind, payload):
    """Replace the content of a box in `moov`, which is last, and correct the enclosing sizes."""
    content = bytearray(Path(path).read_bytes())
    start = content.rindex(kind) - 4
    growth = 8 + len(payload) - (size := int.from_bytes(content[start : start + 4]))
    content[start + 8 : start + size] = payload
    for enclosing in (kind, b"stbl", b"minf", b"mdia", b"trak", b"moov"):
        offset = content.rindex(enclosing) - 4
        struct.pack_into(">I", content, offset, int.from_bytes(content[offset:][:4]) + growth)
    write_file(path, bytes(content))


@pytest.mark.parametrize("path", ["clip.avi", "clip.mkv", "clip.mov"])
@pytest.mark.parametrize("damaged", [[4], [0], [2, 3]])
def test_corrupt_frames_are_skipped_with_a_warning(path, damaged, monkeypatch, capsys):
    write_damaged_video(path, damaged)
    assert (
        run_detect_command(monkeypatch, make_stub_detector(), path, "--table=t.csv", "--out=o") == 0
    )
    expected = [number for number in range(6) if number not in damaged]
    table = np.float64([[row[1], row[2], row[7]] for row in read_csv_rows("t.csv")[1:]])
    np.testing.assert_allclose(table[:, :2], [(number, number / 10) for number in expected])
    np.testing.assert_allclose(table[:, 2], [8 + 16 * number for number in expected], atol=1.5)
    (note,) = capsys.readouterr().err.splitlines()
    assert note.endswith(f" {', '.join(map(str, damaged))} of {path}.")
    assert count_frames("o/clip.mp4") == 6


@pytest.mark.parametrize("path", ["clip.avi", "clip.mov"])
def test_corrupt_last_frame_gives_a_warning(path):
    write_damaged_video(path, [5])
    with pytest.warns(InputWarning, match="has only 5 of the 6 frames"):
        assert [result.frame for result in make_stub_detector().stream(path)] == list(range(5))


@pytest.mark.parametrize("path", ["clip.avi", "clip.mkv"])
def test_truncated_video_is_an_error_after_its_frames(path, monkeypatch, capsys):
    content = write_video(path, "MJPG").read_bytes()
    write_file(path, content[: find_frames(content)[5] - 1])
    assert run_detect_command(monkeypatch, make_stub_detector(), path, "--csv=c.csv") == 2
    assert [row[1] for row in read_csv_rows("c.csv")[1:]] == list("01234")
    assert "past frame 5: the file is truncated" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("suffix", "codec"),
    {
        "avi": "XVID",
        "mp4": "mp4v",
        "mkv": "XVID",
        "flv": "FLV1",
        "asf": "WMV2",
        "ts": "mpg2",
    }.items(),
)
def test_container_distinguishes_complete_and_truncated_files(suffix, codec):
    path = write_video(f"clip.{suffix}", codec, 25)
    assert [result.seconds for result in make_stub_detector().stream(path)] == pytest.approx(
        np.arange(6) / 25
    )
    assert not inspect_container(path).is_truncated
    assert inspect_container(write_file(path, path.read_bytes()[:-1])).is_truncated


@pytest.mark.filterwarnings("error")
def test_seconds_are_frame_timestamps(monkeypatch):
    content = write_video("clip.mp4", "mp4v").read_bytes()
    (tenth,) = struct.unpack_from(">12xI", content, content.rindex(b"stts") + 4)
    durations = 4, tenth // 4, 1, 4 * tenth, 1, tenth  # pairs of a frame count and a duration
    replace_mp4_box("clip.mp4", b"stts", struct.pack(">8I", 0, 3, *durations))
    assert (
        run_detect_command(
            monkeypatch, make_stub_detector(), "clip.mp4", "--table=t.csv", "--json=f.json"
        )
        == 0
    )
    expected = [0, 0.025, 0.05, 0.075, 0.1, 0.5]
    assert [float(row[2]) for row in read_csv_rows("t.csv")[1:]] == expected
    assert [record["seconds"] for record in json.loads(Path("f.json").read_text())] == expected


@pytest.mark.filterwarnings("error")
def test_frames_that_an_edit_list_trims_off_are_not_missing():
    content = bytearray(write_video("clip.mp4", "mp4v").read_bytes())
    struct.pack_into(">I", content, content.rindex(b"elst") + 12, 400)  # milliseconds
    struct.pack_into(">I", content, content.rindex(b"tkhd") + 24, 400)
    assert [
        r.frame for r in make_stub_detector().stream(write_file("clip.mp4", bytes(content)))
    ] == [0, 1, 2, 3]


def test_timeline_fills_in_missing_timestamps_and_finds_lost_frames():
    def run_timeline(timestamps):
        timeline, seconds = Timeline(10), []
        for timestamp in timestamps:
            timeline.add_frame(timestamp, 0)
            seconds.append(round(timeline.seconds, 3))
        return seconds, timeline.has_unexplained_gaps()

    assert run_timeline([0, 0, 0]) == ([0, 0.1, 0.2], False)
    assert run_timeline([0, 0.2, 0.4, 0, 0]) == ([0, 0.2, 0.4, 0.6, 0.8], False)
    assert run_timeline(np.delete(np.arange(30) / 10, 12))[1]


@pytest.mark.parametrize("has_earlier_result", [False, True])
@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
def test_signal_completes_the_files_and_replaces_none(stop, has_earlier_result, monkeypatch):
    def plot_and_signal(detections, plot=Detections.plot):
        if detections.xyxy[0, 0] > 32:
            signal.raise_signal(stop)
        return plot(detections)

    write_video("clip.avi", "MJPG")
    if has_earlier_result:
        assert run_detect_command(monkeypatch, make_stub_detector(), "clip.avi", "--csv=c.csv") == 0
    monkeypatch.setattr(Detections, "plot", plot_and_signal)
    earlier_handler = signal.signal(stop, signal.default_int_handler)  # nohup would ignore it
    try:
        assert (
            run_detect_command(
                monkeypatch, make_stub_detector(), "clip.avi", "--csv=c.csv", "--out=o"
            )
            == 1
        )
    finally:
        signal.signal(stop, earlier_handler)
    counts = {path.name: len(read_csv_rows(path)) - 1 for path in Path().glob("*.csv")}
    assert counts == ({"c.csv": 6, "c-2.csv": 3} if has_earlier_result else {"c.csv": 3})
    assert count_frames("o/clip.mp4") == 3


@pytest.mark.parametrize(
    "arguments", ["clip.avi --out=o", "a.png --out=o", "a.png --crops=o", "clip.avi --json=o/a"]
)
def test_full_disk_is_an_error_and_leaves_no_broken_file(arguments, monkeypatch, capsys):
    resource = pytest.importorskip("resource")
    write_video("clip.avi", "MJPG")
    Image.new("RGB", (64, 64), "red").save("a.png")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))  # Python ignores SIGXFSZ
    try:
        status = run_detect_command(monkeypatch, make_stub_detector(), *arguments.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "error: Cannot write" in capsys.readouterr().err
    assert {path.name for path in Path().glob("o/**/*") if path.is_file()} <= {".yolo9000-results"}


def test_killed_process_leaves_no_broken_file_or_lock(monkeypatch):
    script = """if True:
        import os, signal, yolo9000.inference.loading as loading
        from support.detectors import make_stub_detector
        from yolo9000 import Detections, cli
        loading.load, plot = lambda *_: make_stub_detector(), Detections.plot
        def plot_or_kill(result):
            if result.xyxy[0, 0] > 64:
                os.kill(os.getpid(), signal.SIGKILL)
            return plot(result)
        Detections.plot = plot_or_kill
        cli.main()"""
    write_video("clip.avi", "MJPG")
    arguments = "clip.avi", "--out=o", "--json=o/f.json"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, "detect", "model", *arguments]
    assert subprocess.run(command, env=environment, timeout=120).returncode == -signal.SIGKILL
    assert not list(Path("o").glob("[!.]*"))
    assert run_detect_command(monkeypatch, make_stub_detector(), *arguments) == 0
    assert count_frames("o/clip.mp4") == 6
