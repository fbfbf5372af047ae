"""`check`, and writing labels in each layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from support.common import load_labelled_boxes, make_random_boxes, write_file, write_image
from support.plans import build_plan
from yolo9000 import Dataset, InputError
from yolo9000.cli import main
from yolo9000.data import checking
from yolo9000.data.formats import LAYOUTS
from yolo9000.data.images import read_image

LABELS = ["=1+1", "no", 'é, "<b>"', "$x$"]


def write_noise_image(path, seed, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((200, 160)).save(path, **options)


@pytest.mark.parametrize("pairs", [0, 10])
def test_check_lists_every_defect_and_changes_nothing(capsys, monkeypatch, pairs):
    monkeypatch.setattr(checking, "_MAX_PAIRS", pairs * 10)
    rows = {"train/a": "0 .5 .5 .2 .2\n0 .5 .5 .2 .2", "train/cut": "", "train/bad": "0 9 9 9 9"}
    rows |= {"train/worse": "x", "val/copy": "1 .5 .5 .2 .2", "val/b": "0 2e-3 .5 0 0"}
    for seed, (name, text) in enumerate(rows.items()):
        write_noise_image(f"set/{name}.jpg", seed % 4, quality=95 - seed)
        write_file(f"set/{name}.txt", text)
    write_file("set/classes.txt", "WBC\n<b>")
    write_file("set/train/cut.jpg", Path("set/train/cut.jpg").read_bytes()[:-900])
    before = {path: path.read_bytes() for path in Path("set").rglob("*.*")}

    assert main(["check", "set", "--tree", "blood", "--json", "c.json", "--out", "page"]) == 2
    report = json.loads(Path("c.json").read_text())
    assert (report["images"], report["boxes"], report["per_class"]) == (3, 2, {"WBC": 1, "<b>": 1})
    locations = {defect["defect"]: " ".join(defect["where"]) for defect in report["defects"]}
    expected = ["worse.txt, line 1", "a.jpg", "b.jpg", "cut.jpg", "copy.jpg", "<b>", "<b>"]
    assert len(locations) == len(expected)
    assert all(
        name in location for name, location in zip(expected, locations.values(), strict=True)
    )
    assert "bad.txt, line 1" in capsys.readouterr().out
    assert "<b>" not in Path("page/check.html").read_text()
    assert before == {path: path.read_bytes() for path in Path("set").rglob("*.*")}


def test_check_reports_bccd_counts_and_defects(real_data):
    findings = Dataset.load(real_data / "bccd").check()
    assert (findings.ok, findings.images, findings.boxes) == (True, 364, 4886)
    points, *_, duplicates = findings.defects
    assert [Path(location).stem[-3:] for location in sorted(points.locations)] == ["338", "343"]
    assert "BloodImage_00038.jpg = BloodImage_00037.jpg" in str(duplicates)
    assert duplicates.count == 1


@pytest.mark.parametrize(("name", "model"), [("bccd", "nano"), ("photos/vehicles", "dinov2")])
def test_check_describes_the_model_that_training_chooses(real_data, capsys, name, model):
    assert main(["check", str(real_data / name)]) == 0
    width, height = build_plan(real_data / name, model=model).spec.input_size
    assert f"Model: {model} at {width}x{height}" in capsys.readouterr().out
    assert ("anchors fit" in Path("runs/check/check.html").read_text()) == (model == "nano")


def test_check_takes_image_level_labels(demo):
    assert main(["check", str(demo / "pictures"), "--json", "c.json"]) == 0
    assert json.loads(Path("c.json").read_text())["per_class"] == dict.fromkeys(
        ["disc", "ring", "target"], 60
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_every_layout_reads_back_what_was_written(layout, seed):
    rng = np.random.default_rng(seed)
    images = [write_image(f"{n}/same name.png", (120, 90)) for n in range(4)]
    images.append(np.zeros((90, 120), np.uint8))
    counts = [0, *rng.integers(1, 5, 4)]
    dataset = Dataset.from_images(
        images,
        [make_random_boxes(rng, count, (120, 90)) for count in counts],
        [rng.choice(LABELS, count) for count in counts],
        splits=["train", "train", "val", "test", "test"],
    )
    assert dataset.save("out", layout) == []
    again = Dataset.load("out")
    assert again.notes == ()
    assert len(again.split("train")) == 2
    for split in ("train", "val", "test"):
        actual, expected = (
            sorted(load_labelled_boxes(d, split), key=lambda row: np.rint(row[1]).tolist())
            for d in (dataset, again)
        )
        assert [label for label, _ in actual] == [label for label, _ in expected]
        tolerance = 0.5 if layout in ("voc", "keras-yolo3") else 0.002
        np.testing.assert_allclose([b for _, b in actual], [b for _, b in expected], atol=tolerance)
    if layout == "csv":
        assert ",=" not in Path("out/boxes.csv").read_text()
    with pytest.raises(InputError, match="exists"):
        dataset.save("out", layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unusual_file_and_class_names_survive_conversion(layout):
    stems = ["#1", " a", "a", "a.jpg", "b\\c", "=1", "50%25 ?", "classes", "val", "\u00e9", "x,y"]
    labels = ["Rook", "rook", "a_b", "a b", *"01234", "K", "k"]
    images = [write_image(f"{stem}.png", colour=(n, 0, 0)) for n, stem in enumerate(stems)]
    boxes, image_labels = [[[1, 2, 30, 40]]] * len(stems), [[label] for label in labels]
    Dataset.from_images(images, boxes, image_labels, classes=labels).save("out", layout)
    again = Dataset.load("out")
    assert again.notes == ()
    assert dict(enumerate(labels)) == {
        read_image(s.path)[0, 0, 0]: again.classes[s.labels[0]] for s in again.split("train")
    }


def test_coco_keeps_its_ids_and_crowds(real_data, capsys):
    assert main(["convert", str(real_data / "coco50"), "out", "--to", "coco"]) == 0
    paths = (
        real_data / "coco50/annotations/instances_val2017.json",
        "out/annotations/instances_val.json",
    )
    before, after = (
        sorted(
            (a["image_id"], a["category_id"], a["iscrowd"], a["area"])
            for a in COCO(p).anns.values()
        )
        for p in paths
    )
    assert before == after
    assert main(["convert", "out", "yolo", "--to", "yolo"]) == 0
    assert f"crowds left out: {sum(row[2] for row in before)}" in capsys.readouterr().out
