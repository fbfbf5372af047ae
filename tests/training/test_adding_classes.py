"""Adding classes to a tiny model like `base`, whose objects are squares of known colours."""

from pathlib import Path

import numpy as np
import pytest

import yolo9000
from support.detectors import read_csv_rows
from support.ready_made import QUADRANT_BOXES, TREE, build_colour_base, draw_objects
from yolo9000 import Dataset, InputError
from yolo9000.training import proposal_selection, run

# The objects in each class's photos. A camera's logo, which looks like a car, is in "false alarm".
CLASS_OBJECTS = {
    "Arctic tern": "tern",
    "herring gull": "gull",
    "American Robin": "robin",
    "jack": "wren",
    "dog": "terrier",
    "Empty": None,
    "false alarm": "car",
}


def make_photos(class_objects, count=6):
    names = np.repeat(list(class_objects), count).tolist()
    images = [draw_objects(class_objects[name], seed=seed) for seed, name in enumerate(names)]
    for index, image in enumerate(images):
        image[0, 0] = index  # so that no two are duplicates
    return Dataset.from_images(images, labels=names)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The model's file. Its own two networks take the place of the hub's DINOv2."""
    path = tmp_path_factory.mktemp("base") / "model.keras"
    build_colour_base().save(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proposal_selection, "extend_crop_network", lambda model: model)
        patch.setattr(proposal_selection, "replace_proposal_network", lambda model: model)
        yield path


@pytest.fixture(scope="module")
def added(weights, tmp_path_factory):
    photos, directory = make_photos(CLASS_OBJECTS), tmp_path_factory.mktemp("added")
    options = {"background": "false alarm", "out": directory, "quiet": True}
    return yolo9000.fit(classify=photos, weights=weights, **options)


def detect_labels(detector, name):
    return detector.detect(draw_objects(None, name, seed=1000)).labels


def read_report(result):
    return Path(result.folder, "report.html").read_text()


def test_added_classes_go_under_the_detected_class_and_claim_their_objects(added):
    for name in ("Arctic tern", "herring gull"):
        assert added.model.tree.path(name) == ["animal", "bird", name]
        assert detect_labels(added.model, CLASS_OBJECTS[name]) == [name]
    assert added.model.tree.parents[: len(TREE)].tolist() == TREE.parents.tolist()


def test_unknown_and_known_objects_get_no_added_name(added):
    expected = {"skua": ["bird"], "badger": ["badger"], "person": ["person"]}
    assert {name: detect_labels(added.model, name) for name in expected} == expected


def test_adding_photos_to_dog_keeps_its_breeds(added):
    assert detect_labels(added.model, "terrier") == ["terrier"]
    assert detect_labels(added.model, "poodle") == ["poodle"]


def test_added_inner_class_takes_no_probability_from_its_subclasses(weights):
    """The model calls these photos badger, so here dog does get a mean of its own."""
    detector = yolo9000.fit(classify=make_photos({"dog": "badger"}), weights=weights).model
    labels = [detect_labels(detector, name) for name in ("badger", "terrier", "poodle")]
    assert labels == [["dog"], ["terrier"], ["poodle"]]


def test_name_is_merged_only_if_its_photos_agree(added):
    tree = added.model.tree
    assert tree.index("American Robin") == TREE.index("American robin")
    assert detect_labels(added.model, "robin") == ["American Robin"]
    assert tree.path("jack")[:2] == ["animal", "bird"]
    assert tree.path("jack (base)") == ["food", "jack (base)"]
    assert "Merged with classes that the model had: American Robin, dog." in read_report(added)


def test_background_directories_are_no_classes_and_suppress_their_objects(added):
    assert "Empty" not in added.model.tree and "false alarm" not in added.model.tree
    assert detect_labels(added.model, "car") == []
    assert "not as a class: Empty, false alarm." in read_report(added)


def test_directory_named_like_a_background_is_a_class_if_it_has_objects(weights):
    photos = make_photos({"blank": "tern", "herring gull": "gull"})
    detector = yolo9000.fit(classify=photos, weights=weights, quiet=True).model
    assert detect_labels(detector, "tern") == ["blank"]


def test_unknown_background_name_is_rejected(weights):
    with pytest.raises(InputError, match=r"background is leaves.*classes of --classify are tern"):
        yolo9000.fit(classify=make_photos({"tern": "tern"}), weights=weights, background="leaves")


class TrainingStartedError(Exception):
    pass


def test_run_switches_to_training_if_the_model_misses_the_given_boxes(weights, monkeypatch, capsys):
    def fit_with_box(box):
        images = [draw_objects("gull", seed=seed) for seed in range(8)]
        boxes = Dataset.from_images(images, [[box]] * 8, [[0]] * 8, classes=["herring gull"])
        return yolo9000.fit(boxes, classify=make_photos({"Arctic tern": "tern"}), weights=weights)

    def raise_started(*_):
        raise TrainingStartedError

    monkeypatch.setattr(run, "_check_trainable", raise_started)
    detector = fit_with_box(QUADRANT_BOXES[0]).model
    assert [detect_labels(detector, name) for name in ("gull", "tern", "poodle")] == [
        ["herring gull"],
        ["Arctic tern"],
        ["poodle"],
    ]
    with pytest.raises(TrainingStartedError):
        fit_with_box([20, 20, 44, 44])
    assert "finds only 0% of the ground-truth boxes, so it is trained" in capsys.readouterr().out


def test_misclassified_validation_photos_are_named(weights):
    photos = make_photos({"first": "tern", "second": "tern"})
    result = yolo9000.fit(classify=photos, weights=weights, quiet=True)
    labels = {str(s.path): photos.classes[s.image_labels[0]] for s in photos.split("val")}
    _, *rows = read_csv_rows(result.folder / "report-misclassified.csv")
    assert len(rows) == round((1 - result.metrics["top1"]) * len(labels)) > 0
    assert all(labels[image] == label != predicted for image, _, label, predicted, _ in rows)
