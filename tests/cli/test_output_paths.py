"""No command overwrites a file by mistake, and unwritable outputs fail before any work."""

import errno
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from support.common import write_file, write_image
from support.detectors import draw_squares, make_stub_detector
from yolo9000 import Dataset, Detector
from yolo9000.cli import main
from yolo9000.errors import InputWarning
from yolo9000.files import open_for_writing

COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 100, "height": 50}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 20]}],
    "categories": [{"id": 1, "name": "green"}],
}
FOUND = [{"image": "set/a.png", "label": "green", "score": 0.9, "box": [5, 5, 25, 25]}]
COMMANDS = {
    "check": "check set --json",
    "detect": "detect model set/a.png --json",
    "counts": "detect model set/a.png --csv",
    "evaluate": "evaluate found.json --data set --json",
}


@pytest.fixture(autouse=True)
def loads(monkeypatch):
    """Makes the user's files, and lists the models that were loaded."""
    write_image("set/a.png", colour="red")
    write_file("set/ann.json", json.dumps(COCO))
    write_file("found.json", json.dumps(FOUND))
    loaded = []
    monkeypatch.setattr(
        "yolo9000.inference.loading.load",
        lambda path, **_: loaded.append(path) or make_stub_detector(),
    )
    return loaded


def snapshot_directory():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(command, message, capsys):
    before = snapshot_directory()
    capsys.readouterr()
    assert main(shlex.split(command)) == 2
    printed = capsys.readouterr()
    assert (printed.out, snapshot_directory()) == ("", before)
    assert message in printed.err


@pytest.mark.parametrize("command", COMMANDS.values())
def test_only_an_earlier_result_of_the_same_kind_is_replaced(command, capsys):
    for name, command_line in COMMANDS.items():
        assert main([*command_line.split(), name]) == 0
    write_file("boxes.csv", "\ufeffimage,label,x0,y0,x1,y1\n")
    write_file("none.json", "[]")
    write_file("background.txt", "")
    Path("link.json").symlink_to("set/ann.json")
    others = [name for name in COMMANDS if COMMANDS[name] != command]
    user_files = [
        "set/ann.json",
        "link.json",
        "found.json",
        "boxes.csv",
        "none.json",
        "background.txt",
    ]
    for path in (*user_files, "set/a.png", "set", *others):
        assert_refused(f"{command} {path}", path, capsys)
    (writer_name,) = COMMANDS.keys() - others
    result = Path(writer_name).read_bytes()
    write_file(writer_name, result + b"stale")
    if (
        writer_name == "counts"
    ):  # an edited CSV file is the user's, so another run makes the stale result
        assert_refused(f"{command} {writer_name}", "or was edited", capsys)
        write_file(writer_name, result)
        assert main([*command.split(), writer_name, "--classes=green"]) == 0
        assert Path(writer_name).read_bytes() != result
    for path in (writer_name, write_file("made-by-mktemp", "")):
        assert main([*command.split(), str(path)]) == 0
        assert Path(path).read_bytes() == result


def test_pages_replace_only_their_own_kind(capsys):
    for _ in range(2):
        assert main(["check", "set", "--out=o"]) == 0
    write_file("o/check.html", "<!doctype html><title>Mine</title>")
    assert_refused("check set --out o", "check.html exists", capsys)
    write_file("o/report.html", "a run's")
    assert_refused("evaluate found.json --data set --out o", "report.html exists", capsys)


def test_force_replaces_a_tree_but_no_input_and_no_other_file(capsys):
    write_file("a.tree", "cat\n")
    write_file("b.names", "WBC\n")
    for command, message in {
        "convert a.tree a.tree": "a.tree is an input",
        "merge blood a.tree --out a.tree": "a.tree is an input",
        "build --from b.names --out b.names": "b.names is an input",
        "convert blood b.tree --map b.names": "b.names is an input",
        "convert blood c.names --darknet": "Two outputs",
        "convert blood set/ann.json": "not an earlier tree",
        "convert blood set/a.png": "not an earlier tree",
    }.items():
        assert_refused(f"tree {command} --force", message, capsys)
    assert main(["tree", "convert", "blood", "a.tree", "--force"]) == 0
    assert "WBC" in Path("a.tree").read_text()


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "jpg", "eps"])
def test_tree_diagram_replaces_only_another_diagram(suffix, capsys):
    drawings = []
    for depth in (1, 2):
        assert main(["tree", "show", "blood", f"--depth={depth}", f"--picture=o/t.{suffix}"]) == 0
        drawings.append(Path(f"o/t.{suffix}").read_bytes())
    assert drawings[0] != drawings[1]
    assert_refused("tree show blood --picture set/a.png", "not an earlier diagram", capsys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels L --out L", "Two outputs"),
        ("--labels L --out L/drawn", "Two outputs"),
        ("--labels L --json L/a.json", "Two outputs"),
        ("--json x --csv set/../x", "Two outputs"),
        ("--json x --out x", "Two outputs"),
        ("--json x --csv x/y.csv", "Two outputs"),
        ("--labels set", "Name a new or empty directory"),
        ("--out found.json", "Cannot write found.json"),
        ("--json found.json/x.json", "Cannot write"),
        (f"--json {'x' * 250}.json", "Cannot write"),
    ],
)
def test_outputs_are_checked_before_the_model_is_loaded(options, message, capsys, loads):
    assert_refused(f"detect model set/a.png {options}", message, capsys)
    assert not loads


@pytest.mark.parametrize(
    "command",
    [
        *(f"{command} new/deeper/file" for command in COMMANDS.values()),
        *("check set", "check set --out o", "evaluate model --data set", "detect model set/a.png"),
        *("detect model set/a.png --labels L", "classify model set/a.png --json f.json"),
        *("convert set copy --to voc", "tree show blood --picture t.png"),
        "tree convert blood t.tree",
    ],
)
def test_read_only_directory_is_reported_before_work_starts(command, monkeypatch, capsys):
    def raise_error(*_):  # permission bits would not stop the root user
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "touch", raise_error)
    assert_refused(command, "Read-only file system. Choose another path", capsys)


def test_outputs_may_share_a_directory():
    options = "--out o --json o/f.json --csv o/f.csv --labels o/set"
    assert main(["detect", "model", "set/a.png", *options.split()]) == 0
    assert sorted(path.name for path in Path("o").iterdir()) == [
        ".f.csv.sha256", ".yolo9000-results", "a.jpg", "f.csv", "f.json", "set",
    ]  # fmt: skip


@pytest.mark.parametrize("option", ["--csv", "--table"])
def test_user_csv_with_same_header_is_not_replaced(option, capsys):
    assert main(["detect", "model", "set/a.png", option, "result.csv"]) == 0
    write_file(
        "mine.csv", Path("result.csv").read_bytes().splitlines(keepends=True)[0] + b"a.png,,3\n"
    )
    assert_refused(f"detect model set/a.png {option} mine.csv", "mine.csv exists", capsys)


def run_during_detection(monkeypatch, action):
    """Call `action` once, after the next `detect` has checked its outputs."""
    pending, stream = [action], Detector.stream

    def stream_after_action(*arguments, **options):
        if pending:
            pending.pop()()
        return stream(*arguments, **options)

    monkeypatch.setattr(Detector, "stream", stream_after_action)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(
            (option, f"detect model set/a.png {option}")
            for option in ("--json", "--csv", "--table")
        ),
        *(
            (option, f"detect model set/a.png {option}")
            for option in ("--crops", "--labels", "--out")
        ),
        ("--json", "check set --json"),
        ("--labels", "convert --to voc set"),
    ],
)
def test_two_commands_cannot_share_an_output(first, second, monkeypatch, capsys):
    message = "Another command is writing to"
    run_during_detection(monkeypatch, lambda: assert_refused(f"{second} o/../o/x", message, capsys))
    assert main(["detect", "model", "set/a.png", first, "o/x"]) == 0
    assert [path.name for path in Path("o").iterdir() if "sha256" not in path.name] == ["x"]
    assert not list(Path().rglob("*lock"))


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("option", ["--json", "--csv", "--table"])
def test_file_that_is_written_during_a_run_is_kept(option, is_rerun, monkeypatch, capsys):
    command = ["detect", "model", "set/a.png", option]
    for path in ("expected", *["late.x"] * is_rerun):
        assert main([*command, path]) == 0
    run_during_detection(monkeypatch, lambda: write_file("late.x", "mine"))
    assert main([*command, "late.x"]) == 2
    assert "late.x is kept. The new result is in late-2.x" in capsys.readouterr().err
    assert Path("late.x").read_text() == "mine"
    assert Path("late-2.x").read_bytes() == Path("expected").read_bytes()


def test_directory_that_is_filled_during_a_run_is_kept(monkeypatch):
    run_during_detection(monkeypatch, lambda: write_file("L/data.yaml", "mine"))
    assert main(["detect", "model", "set/a.png", "--labels=L", "--to=yolo"]) == 2
    assert [path.read_text() for path in Path("L").iterdir()] == ["mine"]
    assert "=red" in Path("L-2/data.yaml").read_text()


@pytest.mark.parametrize(
    "sources", ["site", "site/cam1 site/cam2", "site/*/*.JPG", "site/cam1/IMG.JPG ./site/cam2/"]
)
def test_results_keep_the_names_of_their_directories(sources):
    corners = {"cam1": (8, 8), "cam2": (56, 40)}
    for camera, corner in corners.items():
        Image.fromarray(draw_squares([corner])).save(
            write_file(f"site/{camera}/IMG.JPG", ""), "PNG"
        )
    options = "--out=o", "--crops=c", "--labels=L", "--to=yolo"
    assert main(["detect", "model", *sources.split(), *options]) == 0
    assert sorted(path.as_posix() for path in Path().glob("[oc]/*/*")) == [
        "c/=red/cam1_IMG_1.jpg", "c/=red/cam2_IMG_1.jpg", "o/cam1/IMG.jpg", "o/cam2/IMG.jpg",
    ]  # fmt: skip
    samples = Dataset.load("L").split("train")
    assert {sample.path.name: tuple(sample.boxes[0, :2].round()) for sample in samples} == {
        f"{camera}_IMG.JPG": corner for camera, corner in corners.items()
    }
    assert not any(sample.path.is_symlink() for sample in samples)


@pytest.mark.parametrize("buffering", [1, -1])
@pytest.mark.parametrize("command", COMMANDS.values())
def test_closed_pipe_does_not_lose_the_result(command, buffering, monkeypatch):
    assert main([*command.split(), "expected"]) == 0
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering) as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert main([*command.split(), "result"]) == 0
    assert Path("result").read_bytes() == Path("expected").read_bytes()


def test_file_that_another_program_has_open_does_not_stop_the_work(monkeypatch):
    """As on Windows, where a viewer forbids renaming over its file, and a spreadsheet any write."""

    def raise_error(*_):
        raise PermissionError

    def save(name, text):
        with open_for_writing(Path(name)) as file:
            file.write(text)

    def copy(source, target, copying=shutil.copyfile):
        (raise_error if target.name == "locked.csv" else copying)(source, target)

    monkeypatch.setattr("yolo9000.files._RETRY_DELAYS", (0,))
    monkeypatch.setattr(Path, "replace", raise_error)
    monkeypatch.setattr(shutil, "copyfile", copy)
    for name in ("viewed.csv", "locked.csv", "locked-2.csv"):
        write_file(f"o/{name}", "old")
    save("o/viewed.csv", "new")
    for text in ("new", "newer"):
        with pytest.warns(InputWarning, match=r"locked-3\.csv"):
            save("o/locked.csv", text)
    assert {path.stem: path.read_text() for path in Path("o").iterdir()} == {
        "viewed": "new", "locked": "old", "locked-2": "old", "locked-3": "newer",
    }  # fmt: skip
