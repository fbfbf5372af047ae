"""`detect --labels` writes predictions as predictions, with their scores."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from support.common import load_labelled_boxes
from support.detectors import draw_squares, make_stub_detector, run_detect_command
from yolo9000 import Dataset, WordTree
from yolo9000.data.formats import LAYOUTS
from yolo9000.errors import InputWarning

LABEL, BOX, SCORE = 'a <"b"> & c', [40, 24, 60, 44], pytest.approx(0.95257, abs=1e-4)


@pytest.fixture
def write_labels(monkeypatch):
    Image.fromarray(draw_squares([BOX[:2]], colour=1)).save("one square.png")
    Image.fromarray(draw_squares([])).save("empty.png")
    detector = make_stub_detector(WordTree.flat(["unused", LABEL]))

    def write(layout, images=("one square.png", "empty.png")):
        arguments = *images, "--labels=set", f"--to={layout}"
        assert run_detect_command(monkeypatch, detector, *arguments) == 0

    return write


@pytest.mark.filterwarnings("ignore:.*nobody has reviewed")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_classes_that_occur_are_declared(write_labels, layout):
    write_labels(layout)
    dataset = Dataset.load("set")
    assert (dataset.classes, dataset.notes, len(dataset.split("train"))) == ((LABEL,), (), 2)
    assert load_labelled_boxes(dataset) == [(LABEL, pytest.approx(BOX, abs=0.01))]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_without_any_detection_are_written(write_labels, layout):
    write_labels(layout, ["empty.png"])
    assert [path.name for path in Path("set").rglob("*.png")] == ["empty.png"]


def test_coco_has_scores(write_labels):
    write_labels("coco")
    content = json.loads(Path("set/annotations/instances_train.json").read_text())
    assert content["categories"] == [{"id": 1, "name": LABEL}]
    assert [(a["category_id"], a["score"]) for a in content["annotations"]] == [(1, SCORE)]


def test_cvat_has_a_declared_score_attribute(write_labels):
    write_labels("cvat")
    root = ElementTree.parse("set/annotations.xml")
    (box,) = root.iterfind("image/box")
    assert (box.get("source"), float(box.findtext("attribute[@name='score']"))) == ("auto", SCORE)
    assert root.findtext("meta/project/labels/label/attributes/attribute/name") == "score"


def test_label_studio_has_predictions_that_match_its_config(write_labels):
    write_labels("labelstudio")
    task, empty_task = json.loads(Path("set/train.json").read_text())
    assert task.keys() == empty_task.keys() == {"data", "predictions"}
    assert task["data"] == {"image": "/data/local-files/?d=images/train/one%20square.png"}
    (prediction,) = task["predictions"]
    (result,) = prediction["result"]
    assert (prediction["score"], result["score"]) == (SCORE, SCORE)
    control = ElementTree.parse("set/labelling-config.xml").find("RectangleLabels")
    assert (control.get("name"), control.get("toName")) == (result["from_name"], result["to_name"])
    assert [label.get("value") for label in control] == result["value"]["rectanglelabels"]


def test_label_studio_export_takes_the_place_of_the_predictions(write_labels):
    write_labels("labelstudio")
    with pytest.warns(InputWarning, match="nobody has reviewed"):
        Dataset.load("set")
    task, empty_task = json.loads(Path("set/train.json").read_text())
    corrected = json.loads(json.dumps(task["predictions"]))
    corrected[0]["result"][0]["value"]["rectanglelabels"] = ["corrected"]
    unreviewed = empty_task | {"annotations": [], "predictions": task["predictions"]}
    Path("set/project-1.json").write_text(
        json.dumps([task | {"annotations": corrected}, unreviewed])
    )
    assert load_labelled_boxes("set") == [("corrected", pytest.approx(BOX, abs=0.01))]


def test_converted_ground_truth_stays_annotations_without_scores():
    dataset = Dataset.from_images([draw_squares([])], [[BOX]], [["a"]])
    for layout, name in [("labelstudio", "train.json"), ("cvat", "annotations.xml")]:
        dataset.save(layout, layout)
        text = Path(layout, name).read_text()
        assert "annotations" in text
        assert "score" not in text
