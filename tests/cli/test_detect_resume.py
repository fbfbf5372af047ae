"""`detect --resume` after a kill or a signal, and the time left."""

import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from support.detectors import make_stub_detector, read_csv_rows, run_detect_command
from support.traps import GREEN, HOUR, RED, write_photo
from yolo9000 import sort_photos
from yolo9000.cli import outputs, progress

PHOTO_COUNT = 12
OUTPUTS = "--summary s.csv --sort sorted --megadetector m.json --json d.json --csv c.csv "
OUTPUTS += "--table t.csv --crops crops --out drawn"
KILLED_COMMAND = """
import os, sys
from itertools import count
from unittest.mock import patch
from support.detectors import make_stub_detector
from yolo9000.cli import main

module, name = sys.argv[1].rsplit(".", 1)
function, calls = getattr(__import__(module, fromlist=[name]), name), count(1)

def call_or_die(*arguments):
    return os._exit(9) if next(calls) == 9 else function(*arguments)

with patch(sys.argv[1], call_or_die), patch("yolo9000.inference.loading.load") as load:
    load.return_value = make_stub_detector()
    main(["detect", "model", *sys.argv[2:]])
"""


@pytest.fixture
def detector(tmp_path, monkeypatch):
    """It counts the images that it detects in. The photos are in `../card`."""
    for index in range(PHOTO_COUNT):
        squares = [(90, 60, GREEN), *[(4 * index, 20, RED)] * (index % 3 == 0)]
        write_photo(tmp_path / f"card/{index}.jpg", index // 2 * HOUR, squares)
    for name in ("unbroken", "resumed"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "resumed")
    detector = make_stub_detector()
    detector.read_paths, preprocess = [], detector.preprocess
    detector.preprocess = lambda path: detector.read_paths.append(path) or preprocess(path)
    return detector


def read_files(directory):
    paths = Path(directory).rglob("*")
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in paths}


def resume_and_compare(monkeypatch, detector, arguments):
    """Returns the number of images that the resumed command detected in."""
    detector.read_paths.clear()
    assert run_detect_command(monkeypatch, detector, *arguments, "--resume") == 0
    read_count = len(detector.read_paths)
    monkeypatch.chdir("../unbroken")
    assert run_detect_command(monkeypatch, detector, *arguments) == 0
    assert read_files("../resumed") == read_files(".")
    return read_count


def interrupt_command(monkeypatch, detector, arguments, result_count=5):
    """Send a signal while the writers have this result."""
    calls, dumps = count(1), outputs.json.dumps

    def signal_once(content, **options):
        if isinstance(content, dict) and "file" in content and next(calls) == result_count:
            signal.raise_signal(signal.SIGINT)
        return dumps(content, **options)

    with monkeypatch.context() as patch:
        patch.setattr(outputs.json, "dumps", signal_once)
        assert run_detect_command(monkeypatch, detector, *arguments) == 1


@pytest.mark.parametrize(
    ("function", "read_count"),
    [("yolo9000.cli.image_outputs.create_file", 8), ("shutil.copyfile", 0)],
)
def test_a_killed_job_resumes_to_the_same_files(
    detector, monkeypatch, pytestconfig, function, read_count
):
    arguments = ["../card", *OUTPUTS.split()]
    paths = os.pathsep.join([str(pytestconfig.rootpath / "tests"), *sys.path])
    command = [sys.executable, "-c", KILLED_COMMAND, function, *arguments]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}).returncode == 9
    assert not Path("sorted").exists()
    assert resume_and_compare(monkeypatch, detector, arguments) == read_count


def test_an_interrupted_job_sorts_nothing_and_resumes(detector, monkeypatch, capsys):
    interrupt_command(monkeypatch, detector, arguments := ["../card", *OUTPUTS.split()])
    assert "Add --resume" in capsys.readouterr().err
    assert len(read_csv_rows("s.csv")) == 1 + 4 and not Path("sorted").exists()
    assert resume_and_compare(monkeypatch, detector, arguments) == PHOTO_COUNT - 4


@pytest.mark.parametrize(("damage", "done_count"), [("truncated", 3), ("changed photo", 2)])
def test_resuming_starts_at_the_first_stale_entry(detector, monkeypatch, damage, done_count):
    interrupt_command(monkeypatch, detector, arguments := ["../card", "--json", "d.json"])
    (journal,) = Path().glob(".*journal")
    if damage == "truncated":
        journal.write_bytes(journal.read_bytes()[:-1])
    else:
        write_photo("../card/2.jpg")
    assert resume_and_compare(monkeypatch, detector, arguments) == PHOTO_COUNT - done_count


def test_resuming_needs_the_same_options_and_model(detector, monkeypatch, capsys):
    interrupt_command(monkeypatch, detector, arguments := ["../card", "--json", "d.json"])
    other = make_stub_detector(detector.tree.flat(["fox", "rock"]))
    for model, options in (detector, ["--score", "0.99"]), (other, []):
        assert run_detect_command(monkeypatch, model, *arguments, "--resume", *options) == 2
        assert "another model or other options" in capsys.readouterr().err
    assert resume_and_compare(monkeypatch, detector, arguments) == PHOTO_COUNT - 4


def test_sort_photos_resumes(detector, monkeypatch):
    expected = [photo.label for photo in sort_photos(detector, "../card")]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("shutil.copyfile", lambda *_: 1 / 0)
        sort_photos(detector, "../card", sort="sorted")
    detector.read_paths.clear()
    photos = sort_photos(detector, "../card", sort="sorted", resume=True)
    assert [photo.label for photo in photos] == expected and not detector.read_paths
    assert [path.name for path in Path().iterdir()] == ["sorted"]


def test_the_time_left_is_printed_at_growing_intervals(monkeypatch, capsys):
    seconds = count(step=10)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(seconds))
    assert list(progress.show_progress(iter(range(9)), ["a.jpg"] * 9)) == list(range(9))
    assert capsys.readouterr().err.splitlines() == [
        "Detecting: 3 of 9 done, 0:01:00 left",
        "Detecting: 5 of 9 done, 0:00:40 left",
        "Detecting: 9 of 9 done, 0:00:00 left",
    ]
