"""No command takes an earlier run, drawing or crop as input, unless the user names it."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from support.common import write_file, write_image
from support.detectors import (
    draw_squares,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
    write_video,
)
from yolo9000 import Dataset
from yolo9000.earlier_results import MARKER
from yolo9000.errors import InputWarning
from yolo9000.files import list_files

RUN = Path(__file__).parents[1] / "format1" / "run"


def list_input_files(directory):
    return [Path(path).as_posix() for path in list_files(Path(directory))]


def write_run(directory):
    shutil.copytree(RUN, directory, dirs_exist_ok=True)
    write_image(f"{directory}/samples.jpg")


@pytest.mark.parametrize("run_directory", ["pets/runs/first", "pets/experiment", "pets"])
def test_run_directory_is_never_read_as_a_class(run_directory):
    for name in ("cat", "dog"):
        write_image(f"pets/{name}/0.png")
    write_run(run_directory)
    with pytest.warns(InputWarning, match="Ignored earlier results"):
        assert list_input_files("pets") == ["pets/cat/0.png", "pets/dog/0.png"]
        assert list(Dataset.load_image_labels("pets").classes) == ["cat", "dog"]


def test_default_directories_need_no_marker_and_are_read_if_named():
    results = ["runs/detect/0.jpg", "runs/detect-12/0.jpg", "runs/cells/samples.jpg"]
    for path in ("0.jpg", *results):
        write_image(path)
    with pytest.warns(InputWarning, match="runs.cells, runs.detect, runs.detect-12"):
        assert list_input_files(".") == ["0.jpg"]
    for path in results:
        assert list_input_files(Path(path).parent) == [path]
    write_run("named")
    assert "named/samples.jpg" in list_input_files("named")


@pytest.mark.filterwarnings("error")
def test_user_directories_with_similar_names_are_read():
    paths = ["detect/0.jpg", "lab/run.json", "lab/samples.jpg", "runs/0.jpg", "runs/monday/0.jpg"]
    for path in paths:
        write_file(path, '{"settings": {}}')
    assert list_input_files(".") == paths


def list_inputs(monkeypatch, *sources):
    assert (
        run_detect_command(monkeypatch, make_stub_detector(), *sources, "--csv=../inputs.csv") == 0
    )
    return list(
        dict.fromkeys(Path(row[0]).as_posix() for row in read_csv_rows("../inputs.csv")[1:])
    )


@pytest.fixture
def photos(monkeypatch):
    Path("photos/clips").mkdir(parents=True)
    monkeypatch.chdir("photos")
    for number in range(2):
        Image.fromarray(draw_squares([(30 + 40 * number, 40)])).save(f"{number}.png")
    write_video("clips/clip.avi", "MJPG")
    return ["0.png", "1.png", "clips/clip.avi"]


@pytest.mark.parametrize(
    "options", ["", "--out=drawn", "--out=.", "--out=clips", "--crops=a/crops", "--labels=set"]
)
def test_detect_does_not_read_its_own_output(options, photos, monkeypatch):
    source = "*.png" if "labels" in options else "."
    assert run_detect_command(monkeypatch, make_stub_detector(), source, *options.split()) == 0
    for sources in (["."], ["**"], ["*"], ["**/*.*"]):
        assert list_inputs(monkeypatch, *sources) == photos


def test_results_are_read_if_named(photos, monkeypatch, capsys):
    assert (
        run_detect_command(
            monkeypatch, make_stub_detector(), "0.png", "--out=all/drawn", "--crops=all/crops"
        )
        == 0
    )
    for source in ("all/drawn", "all/drawn/*.jpg", "all/drawn/0.jpg"):
        assert list_inputs(monkeypatch, source) == ["all/drawn/0.jpg"]
    assert list_inputs(monkeypatch, "all/crops") == ["all/crops/=red/0_1.jpg"]
    assert list_inputs(monkeypatch, "0.png", "all") == ["0.png"]  # as a shell expands *
    assert run_detect_command(monkeypatch, make_stub_detector(), "all") == 2
    assert "only earlier results in all" in capsys.readouterr().err


def test_user_image_with_name_of_deleted_drawing_is_read(photos, monkeypatch):
    assert run_detect_command(monkeypatch, make_stub_detector(), "0.png", "--out=.") == 0
    write_image("0.jpg")
    assert list_inputs(monkeypatch, ".") == ["0.jpg", *photos]


@pytest.mark.parametrize("source", ["*.png", "clips"])
def test_unmarked_results_are_distinguished_from_user_copies(source, photos, monkeypatch):
    assert (
        run_detect_command(
            monkeypatch, make_stub_detector(), source, "--out=drawn", "--crops=crops"
        )
        == 0
    )
    for directory in ("drawn", "crops"):
        Path(directory, MARKER).unlink()
    copies = ["copies/0.jpg", "other/1.jpg", "parts/0_1.jpg"]
    Image.open("0.png").resize((512, 384)).save(write_file(copies[0], ""), quality=90)
    write_image(copies[1], (512, 384), "pink", quality=90)
    write_image(copies[2], (20, 20), "blue", quality=95, subsampling=0)
    assert list_inputs(monkeypatch, ".") == [*photos, *copies]
