"""The CSV file beside a report names every image that has a mistake."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import yolo9000
from support.detectors import draw_squares, make_stub_detector, read_csv_rows
from yolo9000 import Classifier, Dataset, WordTree
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputWarning
from yolo9000.scoring.results import NO_DETECTION, list_misclassified

RED, GREEN, BLACK = draw_squares([(8, 8)]), draw_squares([(8, 8)], colour=1), draw_squares([])
BOX = [8, 8, 28, 28]


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])


def write_images(images):
    for name, pixels in images.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(name)


def list_rows(evaluation, path="report.html"):
    yolo9000.write_report(path, "title", evaluation)
    heading, *rows = read_csv_rows(path.replace(".html", "-misclassified.csv"))
    assert heading == ["image", "outcome", "label", "predicted", "count"]
    return [[Path(image).name, *rest] for image, *rest in rows]


@pytest.mark.parametrize("has_empty_class", [False, True])
def test_detector_on_class_directories(has_empty_class):
    write_images({"set/=red/a.png": RED, "set/=red/b.png": GREEN, "set/green/c.png": BLACK})
    write_images(
        {"set/green/d.png": GREEN} | ({"set/empty/e.png": BLACK} if has_empty_class else {})
    )
    evaluation = make_stub_detector().evaluate("set")
    lost = ["wrong", "green", "empty"] if has_empty_class else ["not found", "green", ""]
    assert list_rows(evaluation) == [
        ["b.png", "wrong", "'=red", "green", "1"],
        ["c.png", *lost, "1"],
    ]
    assert "misclassified" not in evaluation.to_json()


def test_classifier():
    class Engine:
        batch_pixels = 0

        def __call__(self, images):
            return [images[..., :2].max(axis=(1, 2)).astype(np.float32)]

    write_images({"set/red/a.png": RED, "set/red/b.png": GREEN, "set/green/c.png": GREEN})
    spec = ModelSpec(WordTree.flat(["red", "green"]), Grid(()), (128, 96), task="classification")
    evaluation = Classifier(spec, Engine, None).evaluate("set")
    assert list_rows(evaluation) == [["b.png", "wrong", "red", "green", "1"]]


def test_boxes_are_counted_by_class():
    write_images({"a.png": RED, "b.png": GREEN, "c.png": RED})
    boxes = [[BOX], [BOX], [BOX, [40, 40, 60, 60], [70, 40, 90, 60], [99, 9, 119, 29]]]
    labels = [["=red"], ["=red"], ["=red"] * 3 + ["green"]]
    dataset = Dataset.from_images(["a.png", "b.png", "c.png"], boxes, labels)
    assert list_rows(make_stub_detector().evaluate(dataset)) == [
        ["b.png", "false positive", "", "green", "1"],
        ["b.png", "missed", "'=red", "", "1"],
        ["c.png", "missed", "'=red", "", "2"],
        ["c.png", "missed", "green", "", "1"],
    ]


def test_a_subclass_is_correct_and_an_ancestor_is_coarser():
    tree = WordTree(["bird", "owl", "cat"], [-1, 0, -1])
    assert list_misclassified(tree, "abcd", [0, 1, 1, 2], [1, 0, 2, NO_DETECTION]) == [
        ("b", "coarser", "owl", "bird"),
        ("c", "wrong", "owl", "cat"),
        ("d", "not found", "cat", ""),
    ]


def test_the_file_is_not_read_as_labels_of_the_dataset():
    write_images({"set/=red/a.png": GREEN, "set/green/b.png": RED, "set/green/c.png": GREEN})
    assert len(list_rows(make_stub_detector().evaluate("set"), "set/report.html")) == 2
    with pytest.warns(InputWarning, match="earlier results.*report-misclassified.csv"):
        dataset = Dataset.load_image_labels("set")
    assert (dataset.notes, len(dataset.split("train"))) == ((), 3)
