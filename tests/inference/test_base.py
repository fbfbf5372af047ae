"""The ready-made model and the presets' shipped weights, on real photos."""

import json
from pathlib import Path

import numpy as np
import pytest

import yolo9000
from yolo9000 import Dataset, WordTree
from yolo9000.boxes import iou
from yolo9000.cli import main
from yolo9000.data.grid import Grid
from yolo9000.data.images import read_image
from yolo9000.data.spec import ModelSpec
from yolo9000.presets import SHIPPED_WEIGHTS
from yolo9000.training.tree_insertion import insert_classes

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(scope="module")
def base(hub):
    return yolo9000.load("base", precision="float32")


@pytest.fixture(autouse=True)
def _draw_few_photos(monkeypatch):
    monkeypatch.setattr("yolo9000.training.summary.DETECTIONS_DRAWN", 2)


@pytest.fixture(scope="module")
def dog(real_data):
    return real_data / "darknet" / "dog.jpg"


def test_detect_needs_no_model(dog, capsys):
    assert main(["detect", "--json", "found.json", str(dog), "--out", "drawn"]) == 0
    found = json.loads(Path("found.json").read_text())
    coco = {"dog", "bicycle", "truck", "car"}
    boxes = {
        next((step["label"] for step in x["path"] if step["label"] in coco), x["label"]): x["box"]
        for x in reversed(found)
    }
    if "car" in boxes:  # COCO labels a pickup as either
        boxes["truck"] = boxes.pop("car")
    assert boxes.keys() == {"dog", "bicycle", "truck"}
    expected = [125, 215, 320, 540], [120, 130, 570, 430], [470, 75, 690, 170]
    for label, box in zip(("dog", "bicycle", "truck"), expected, strict=True):
        assert iou(np.array(boxes[label]), np.array(box)) > 0.5
    assert Path("drawn/dog.jpg").exists()
    assert main(["detect", "base"]) == main(["detect", "typo.weights", str(dog)]) == 2
    errors = capsys.readouterr().err
    assert ("nothing to detect in" in errors, "no model at typo.weights" in errors) == (True, True)


def test_base_detects_imagenet_classes_and_person(base, real_data, dog):
    (koala,) = (real_data / "photos/imagenet/one/n01882714").iterdir()
    assert base.detect(koala, limit=1, leaf=True).labels == ["koala"]
    (starfish,) = (real_data / "photos/imagenet/one/n02317335").iterdir()
    assert base.detect(starfish).labels == ["starfish"]  # at the default thresholds
    assert "person" in base.detect(real_data / "darknet/person.jpg").labels
    found = base.predict_candidates(map(base.preprocess, (koala, dog)), 0.01)
    tree, probabilities = base.tree, np.vstack([each.probabilities for each in found])
    assert probabilities[:, tree.depths == 1].sum(axis=1) == pytest.approx(1, abs=1e-3)
    for node in np.flatnonzero(tree.heights[:-1]):
        below = probabilities[:, tree.get_child_indices(node)].sum(axis=1)
        assert (below <= probabilities[:, node] + 1e-5).all()


def test_overlapping_animals_keep_the_detectors_classes(base, real_data):
    """The giraffe's crop shows the zebra too."""
    photo = real_data / "darknet/giraffe.jpg"
    assert base.detect(photo, classes=["animal"]).labels == ["animal"] * 2
    found = base.detect(photo)
    assert set(found.labels) == {"giraffe", "zebra"}
    animals = found.under("animal")
    assert (len(animals.under("giraffe")), len(animals.under("zebra")), len(animals)) == (1, 1, 2)


def test_score_is_independent_of_threshold(base, real_data):
    photo = real_data / "darknet/horses.jpg"
    every, best = (base.detect(photo, score=score) for score in (0.05, 0.85))
    assert 0 < len(best) < len(every)
    np.testing.assert_allclose(best.scores, every.scores[: len(best)], atol=1e-5)


@pytest.mark.keras
def test_keras_output_matches_default_engine(base, dog):
    fast, plain = base.detect(dog), yolo9000.Detector.of(base.model).detect(dog)
    assert fast.labels == plain.labels
    np.testing.assert_allclose(fast.xyxy, plain.xyxy, atol=0.1)
    np.testing.assert_allclose(fast.scores, plain.scores, atol=1e-3)


def test_added_classes_become_subclasses_of_detected_classes(base, real_data, dog, capsys):
    directories = sorted((real_data / "photos/birds/species").iterdir())[::12]
    photos = {directory.name: sorted(directory.iterdir()) for directory in directories}
    images = [read_image(path) for paths in photos.values() for path in paths[:3]]
    species = Dataset.from_images(images, labels=np.repeat(list(photos), 3).tolist())
    detector = yolo9000.fit(classify=species, weights="base").model
    output = capsys.readouterr().out
    assert "Boxes come from DETR" in output
    assert f"Added under {detector.tree.path('Acadian Flycatcher')[-2]}: " in output
    for name, paths in photos.items():
        assert detector.tree.path(name)[:2] == ["animal", "bird"]
        assert detector.detect(paths[-1], limit=1, leaf=True).labels == [name]
    assert detector.detect(dog).labels == base.detect(dog).labels


def test_added_out_of_domain_class_reaches_min_iou(real_data):
    directories = sorted((real_data / "smears/subtypes").iterdir())[:2]
    paths = [path for directory in directories for path in sorted(directory.iterdir())[:4]]
    cells = Dataset.from_images(list(map(read_image, paths)), labels=["white cell"] * len(paths))
    detector = yolo9000.fit(classify=cells, weights="base", quiet=True).model
    samples = list(Dataset.load(real_data / "smears/val").split("val"))[::3]
    found = detector.detect_each((s.path for s in samples), classes=["white cell"], score=0.1)
    overlaps = [iou(each.xyxy[0], s.boxes[0]) for each, s in zip(found, samples, strict=True)]
    assert np.mean(overlaps) > 0.65  # the heads' own boxes reach 0.4


def test_class_name_match_requires_detection_support(base):
    old, given = base.tree, WordTree.flat(["jack", "Toaster", "Kite", "crane", "hen", "n02128925"])
    birds = np.isin(range(len(old)), old.get_root_path(old.index("bird"))) * 1.0
    placed = insert_classes(base.spec, given, dict.fromkeys(range(6), birds), own_tree=False)
    tree, nodes = placed.tree, placed.nodes
    assert nodes[:2] == [tree.index("jack"), tree.index("toaster")] == [len(old), len(old) + 1]
    assert tree.path("toaster") == ["animal", "bird", "Toaster"]
    renamed = [tree.names[old.index(name)] for name in ("jack", "toaster", "kite")]
    assert renamed == ["jackfruit", "toaster (base)", "kite (base)"]
    bird_of_prey, wading_bird = "n01608432", "n02012849"
    assert nodes[2:] == list(map(old.index, (bird_of_prey, wading_bird, "hen", "jaguar")))


def test_custom_tree_inserts_new_classes_and_moves_no_old_one():
    old = WordTree(["animal", "bird", "car"], [-1, 0, -1])
    given = WordTree(["life", "bird", "ducks", "Gadwall", "tools", "awl"], [-1, 0, 1, 2, -1, 4])
    spec, detected = ModelSpec(old, Grid(()), (64, 64)), dict.fromkeys([3, 5], np.array([1, 1, 0]))
    placed = insert_classes(spec, given, detected, own_tree=True)
    paths = [placed.tree.path(placed.tree.labels[node]) for node in placed.nodes]
    assert paths == [["animal", "bird", "ducks", "Gadwall"], ["tools", "awl"]]
    assert placed.tree.nodes[:3] == old.nodes


@pytest.mark.keras
def test_preset_starts_from_coco_classes(real_data):
    vehicles = Dataset.load(real_data / "photos/vehicles").select(["Bus", "Motorcycle"], cap=4)
    run = yolo9000.fit(vehicles, model="mobilenet", epochs=1, learning_rate=1e-9, quiet=True)
    assert run.metrics["map50"] > 0.15  # with random heads it is 0
    assert sum(path.stat().st_size for path in SHIPPED_WEIGHTS.iterdir()) < 10e6
