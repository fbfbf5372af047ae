"""Directories, videos, tiles and ensembles, with an engine that finds red and green squares."""

import csv
import json
import os
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from support.common import load_labelled_boxes, write_file, write_image
from support.detectors import SIDE, draw_squares, make_stub_detector, write_video
from yolo9000 import Classifier, Dataset, Ensemble, InputError, WordTree, score_detections
from yolo9000.boxes import from_centres, iou
from yolo9000.cli import main
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.inference import ensemble


@pytest.fixture
def detect(monkeypatch):
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: make_stub_detector())
    return lambda *arguments: main(["detect", "model", *arguments])


@pytest.mark.parametrize("size", [(700, 500), (700, 60), (100, 60)])
def test_tiles_find_each_object_once(size):
    corners = [(x, y) for y in range(1, size[1] - SIDE, 27) for x in range(3, size[0] - SIDE, 29)]
    detections = make_stub_detector().detect(draw_squares(corners, size), tile=True)
    assert sorted(map(tuple, detections.xyxy[:, :2].round().tolist())) == sorted(corners)
    np.testing.assert_allclose(detections.xyxy[:, 2:] - detections.xyxy[:, :2], SIDE, atol=0.01)


def test_ensemble_keeps_the_specific_label_and_unrelated_ones():
    fine = make_stub_detector(
        WordTree(["warm", "scarlet", "green"], [-1, 0, -1]), [(1, 0), (1, 0), (0, 1)]
    )
    image = draw_squares([(10, 10)]) | draw_squares([(60, 50)], colour=1)
    coarse, other = (
        make_stub_detector(WordTree.flat(names)) for names in (["Warm", "Green"], ["ripe", "green"])
    )
    counts = Ensemble([coarse, fine]).detect(image).counts()
    assert (counts, counts.total()) == ({"Warm": 1, "scarlet": 1, "Green": 1}, 2)
    assert Ensemble([coarse, other]).detect(image).counts() == {"Warm": 1, "ripe": 1, "Green": 1}
    assert Ensemble([coarse, other]).detect(image, classes=["ripe"]).labels == ["ripe"]


def test_ensemble_finds_all_overlapping_pairs_with_few_comparisons(monkeypatch):
    rng, rows, tried = np.random.default_rng(0), np.arange(2000), []
    boxes = from_centres(rng.uniform(0, 500, (2000, 2)), rng.lognormal(3.3, 0.5, (2000, 2)))
    expected = np.argwhere(iou(boxes[:, None], boxes) > 0.5).tolist()
    monkeypatch.setattr(ensemble, "iou", lambda a, b: tried.append(len(a) * len(b)) or iou(a, b))
    assert sorted(ensemble._find_overlapping_pairs(boxes, rows, rows)) == expected
    assert len(expected) > 2500
    assert sum(tried) < 2000**2 / 10


def test_detections_of_copies_match_by_name_unless_directories_conflict():
    for directory in ("in", "in/train", "set/images/train", "set/images/val", "set/images/spare"):
        write_image(f"{directory}/a.png")
    for split in ("train", "val"):
        write_file(f"set/labels/{split}/a.txt", "0 .5 .5 .2 .4")

    def score_image(image):
        record = {"image": image, "label": "0", "score": 0.9, "box": [40, 15, 60, 35]}
        return score_detections(write_file("f.json", json.dumps([record])), "set", "val").map50

    assert score_image("in/a.png") == score_image("set/images/val/a.png") == 1
    for image in ("in/train/a.png", "set/images/spare/a.png"):
        with pytest.raises(InputError, match="None of the images"):
            score_image(image)


def test_stream_keeps_order_despite_bad_files_and_reused_arrays():
    Image.fromarray(draw_squares([(5, 5)])).save("a.png")
    write_file("b.png", "no image")
    write_file("c.mp4", "no video")

    def generate_sources():
        yield from ("[a-c].*", Image.open("a.png"))
        reused = draw_squares([])
        for count in (2, 3):
            reused[:] = draw_squares([(30 * n, 9) for n in range(count)])
            yield reused

    results = list(make_stub_detector().stream(generate_sources()))
    assert [r.error[:21] if r.error else len(r.detections) for r in results] == [
        1, "Cannot read the image", "Cannot read the video", 1, 2, 3,
    ]  # fmt: skip


def test_bad_image_raises_only_after_the_earlier_ones_of_its_batch():
    results = make_stub_detector().detect_each(
        [
            draw_squares([(5, 5)]),
            draw_squares([]),
            write_file("b.png", "no image"),
            draw_squares([]),
        ]
    )
    assert [len(next(results)), len(next(results))] == [1, 0]
    with pytest.raises(InputError, match=r"b\.png"):
        next(results)


def test_only_the_command_silences_ffmpeg(detect, monkeypatch):
    monkeypatch.delenv("OPENCV_FFMPEG_LOGLEVEL", raising=False)
    write_video("clip.avi", "MJPG")
    before = dict(os.environ)
    assert len(list(make_stub_detector().stream("clip.avi"))) == 6
    assert os.environ == before
    assert detect("clip.avi", "--json=f.json") == 0
    assert os.environ["OPENCV_FFMPEG_LOGLEVEL"] == "0"


def test_bad_file_is_skipped_and_the_other_results_are_written(detect, capsys):
    write_file("in/b.jpg", "")
    for name, corners in {"=a": [(5, 5), (50, 40)], "c": []}.items():
        Image.fromarray(draw_squares(corners)).save(f"in/{name}.png")
    assert detect("in", "--json=f.json", "--csv=f.csv", "--labels=set", "--to=yolo") == 2
    assert "in/b.jpg" in capsys.readouterr().err
    assert len(json.loads(Path("f.json").read_text())) == 2
    assert list(csv.reader(Path("f.csv").read_text("utf-8-sig").splitlines())) == [
        ["image", "frame", "'=red", "green", "total"],
        ["in/=a.png", "", "2", "0", "2"],
        ["in/c.png", "", "0", "0", "0"],
    ]
    assert [label for label, _ in load_labelled_boxes("set")] == ["=red"] * 2
    assert len(Dataset.load("set").split("train")) == 2
    assert main(["evaluate", "f.json", "--data=set", "--json=s.json"]) == 0
    assert json.loads(Path("s.json").read_text())["map50"] == 1
    assert not Path("runs").exists()


def test_directory_yields_supported_types_and_reports_others(detect, capsys):
    others = [
        write_file(f"in/{name}", "?") for name in ("a.dng", *(f"{n}.txt" for n in range(9)), "z")
    ]
    Image.fromarray(draw_squares([(5, 5)])).save("in/b.avif")
    codecs = {"ts": "mpg2", "MTS": "mpg2", "flv": "FLV1", "asf": "WMV2", "3gp": "mp4v"}
    for suffix, codec in codecs.items():
        write_video(f"in/clip.{suffix}", codec, 25)
    capsys.readouterr()
    assert detect("in", "--csv=f.csv") == 0
    rows = list(csv.reader(Path("f.csv").read_text("utf-8-sig").splitlines()))
    assert [row[-1] for row in rows[1:]] == ["1"] * (1 + 6 * len(codecs))
    notes = capsys.readouterr().err
    assert all(f"Note: Ignored {path}" in notes for path in (others[0], others[1], others[-1]))
    assert "a.dng: a camera's raw image is not read" in notes


def make_classifier():
    class Engine:
        batch_pixels = 0

        def __call__(self, images):
            return [np.float32([[0, 2]])]

    return Classifier(ModelSpec(WordTree.flat(["a", "b"]), Grid(()), (32, 32)), Engine, None)


@pytest.mark.parametrize("form", [np.asarray, Image.fromarray, lambda a: a[..., 0], "a.png", "4d"])
def test_single_image_is_not_treated_as_a_series(form):
    Image.fromarray(pixels := draw_squares([(5, 5)])).save("a.png")
    image = form(pixels) if callable(form) else {"4d": pixels[None]}.get(form, form)
    (detections,) = make_stub_detector().detect_each(image)
    np.testing.assert_allclose(detections.xyxy[0], [5, 5, 25, 25], atol=0.01)
    assert [predictions[0].label for predictions in make_classifier().classify_each(image)] == ["b"]
    assert [result[0].label for result in make_classifier().classify_with_errors(image)] == ["b"]
    if not isinstance(image, str):
        assert [result.frame for result in make_stub_detector().stream(image, live=True)] == [0]


def test_classify_ignores_videos(monkeypatch, capsys):
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: make_classifier())
    write_image("in/a.png")
    write_video("in/clip.avi", "MJPG")
    for sources in (["in"], ["in/a.png", "in/clip.avi"]):  # the second replaces the first's result
        assert main(["classify", "model", *sources, "--top=1", "--json=f.json"]) == 0
        assert [record["label"] for record in json.loads(Path("f.json").read_text())] == ["b"]
        assert "Ignored in/clip.avi" in capsys.readouterr().err
    assert main(["classify", "model", "in/clip.avi"]) == 2


def test_rotated_video_is_decoded_upright_under_any_opencv_default(monkeypatch):
    content = write_video("clip.mp4", "mp4v").read_bytes()
    level, turned = (
        struct.pack(">9i", a, b, 0, -b, a, 0, 0, 0, 2**30) for a, b in ((2**16, 0), (0, 2**16))
    )
    before, _, after = content.rpartition(level)  # the track's matrix follows the film's
    write_file("clip.mp4", before + turned + after)

    def as_stored(*arguments, opening=cv2.VideoCapture):
        (video := opening(*arguments)).set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        return video

    monkeypatch.setattr(cv2, "VideoCapture", as_stored)
    first = next(make_stub_detector().stream("clip.mp4"))
    assert first.image.shape == (128, 96, 3)
    np.testing.assert_allclose(first.detections.xyxy, [[44, 8, 64, 28]], atol=2.5)


@pytest.mark.parametrize("rate", [29.97, 65.537, 120.043, 239.761, 960.127])
def test_annotated_video_keeps_an_odd_frame_rate(detect, rate):
    write_video("clip.avi", "MJPG", rate)
    assert detect("clip.avi", "--out=o") == 0
    assert cv2.VideoCapture("o/clip.mp4").get(cv2.CAP_PROP_FPS) == pytest.approx(rate, rel=1e-4)


def test_empty_result_reports_the_top_score(detect, capsys):
    Image.fromarray(draw_squares([(300, 200)], (400, 300))).save("a.png")
    assert detect("a.png", "--tile", "--score=0.99", "--json=f.json") == 0
    assert "The top score in the first image is 0.953" in capsys.readouterr().out


def test_video_gives_an_annotated_video(detect):
    write_video("clip.avi", "MJPG")
    assert detect("clip.avi", "--json=f.json", "--out=o") == 0
    records = json.loads(Path("f.json").read_text())
    assert [(r["frame"], r["label"]) for r in records] == [(n, "=red") for n in range(6)]
    np.testing.assert_allclose([r["box"][0] for r in records], range(8, 100, 16), atol=1.5)
    drawn = cv2.VideoCapture("o/clip.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (6, 10)


def test_detections_convert_to_supervision():
    detections = make_stub_detector().detect(draw_squares([(10, 10)], colour=1))
    converted = detections.to_supervision()
    assert (converted.class_id.tolist(), converted["class_name"].tolist()) == ([1], ["green"])
    assert converted.box_area == pytest.approx([SIDE**2], abs=0.1)
    assert len(detections[detections.scores > 1].to_supervision()) == 0
