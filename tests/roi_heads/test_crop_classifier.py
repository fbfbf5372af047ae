"""The crop classifier: its rule, which boxes it crops, and the options that use its tree."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from support.common import write_file
from support.detectors import run_detect_command
from support.ready_made import (
    BLOTCHED_IMAGES,
    CROP_SIDE,
    OBJECTS,
    QUADRANT_BOXES,
    TREE,
    build_base_spec,
    build_colour_base,
    build_random_base,
    draw_objects,
)
from yolo9000 import Detector, InputError, WordTree
from yolo9000.cli import main
from yolo9000.data.grid import Grid
from yolo9000.data.head_configs import CropRule
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.class_restriction import ClassRestriction
from yolo9000.roi_heads.base import Proposals
from yolo9000.roi_heads.crop_classifier import CropHead, crop_windows

SPEC = build_base_spec(4, (32,))
HEAD = CropHead(SPEC.roi_heads[0], SPEC)


@pytest.fixture(scope="module")
def model():
    return build_colour_base()


@pytest.fixture
def detector(model):
    return Detector.of(model)


@pytest.fixture
def crop_batches(detector):
    """For each call of the crop network, the sorted names of the objects in its crops."""
    batches, run = [], detector.engine.run_crop_network
    colours = np.array([colour for colour, _, _ in OBJECTS.values()])

    def record_and_run(crops):
        distances = abs(crops[:, None, CROP_SIDE // 2, CROP_SIDE // 2] - colours).sum(axis=2)
        batches.append(sorted(list(OBJECTS)[index] for index in distances.argmin(axis=1)))
        return run(crops)

    detector.engine.run_crop_network = record_and_run
    return batches


def test_rule_gives_known_probabilities():
    rule = CropRule(
        detector_exponent=0.5,
        other_weight=0.1,
        open_weights=(2,),
        size_exponent=2,
        doubt_exponent=0.5,
        unlisted_weight=0.05,
        unlisted_exponent=1,
        subject_gain=0,
    )
    # No object, person, badger, terrier, poodle twice, robin, wren, car and jack.
    rows = np.array([[0.1, 0, 0.2, 0.1, 0.1, 0.2, 0, 0, 0.25, 0.05]])
    coarse, side = np.array([[0, 0, 0.9, 0.1]], np.float32), 0.49  # dog 3/4 and car 1/4 after roots
    evidence = HEAD.sum_rows(np.log(rows + 1e-12))
    actual = HEAD.join_probabilities(rule, evidence, coarse, np.array([[side]]))[0]

    factor = side**2 * (0.1 + 0.002) ** 0.5
    any_node, any_animal = 0.1 * factor, (0.1 + 2 * 0.75) * factor
    weights = {
        "badger": 0.2 * any_animal,
        "terrier": 0.1 * (0.75 + any_animal),
        "poodle": 0.3 * (0.75 + any_animal),
        "dog": 0.75 * 0.1,
        "car": 0.25 * (0.25 + any_node) + 0.25 * 0.1,
        "jack": 0.05 * any_node,
    }
    expected = [
        sum(weight for name, weight in weights.items() if label in TREE.path(name))
        for label in TREE.labels
    ]
    np.testing.assert_allclose(actual, np.divide(expected, sum(weights.values())), atol=1e-4)


def test_classifier_refines_and_overrules_the_detector_or_backs_off(detector):
    labels = {name: detector.detect(draw_objects(name)).labels for name in OBJECTS}
    expected = {name: [row or coarse] for name, (_, coarse, row) in OBJECTS.items()}
    assert labels == expected
    assert (labels["badger"], labels["tern"], labels["jack"]) == (["badger"], ["bird"], ["jack"])


def test_crop_window_is_a_square_with_context_inside_the_image():
    boxes = np.float32([[0.4, 0.4, 0.6, 0.6], [0, 0, 0.1, 0.4], [-1, 0.1, 2, 0.2]])
    expected = [[77, 27, 46, 46], [0, 0, 46, 46], [0, 0, 200, 100]]
    np.testing.assert_allclose(HEAD.find_windows(boxes, (200, 100)), expected, atol=1e-3)


def test_crop_equals_a_resize_of_its_window():
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    (crop,) = crop_windows(pixels, np.float32([[10, 4, 40, 24]]), 16)
    np.testing.assert_allclose(crop, cv2.resize(pixels[4:28, 10:50], (16, 16)), atol=1)


def test_only_boxes_with_possible_subclasses_are_cropped_in_one_batch(detector, crop_batches):
    images = [
        draw_objects("terrier", "car", None, "wren"),
        draw_objects(),
        draw_objects("car", "poodle"),
        draw_objects("person"),  # a trusted class is cropped only as its image's subject
    ]
    labels = [sorted(detections.labels) for detections in detector.detect_each(images)]
    assert labels == [["car", "terrier", "wren"], [], ["car", "poodle"], ["person"]]
    assert crop_batches == [["person", "poodle", "terrier", "wren"]]


@pytest.mark.parametrize(("secondary", "expected"), [((), 0), (("person",), 1)])
def test_subject_is_a_smaller_box_only_beside_a_secondary_class(secondary, expected):
    spec = build_base_spec(2, (32,), secondary_nodes=tuple(map(TREE.index, secondary)))
    boxes = np.float32([[0, 0, 0.7, 0.7], [0.2, 0.2, 0.6, 0.6]])
    proposals = Proposals(boxes, np.float32([0.9, 0.5]), np.eye(4, dtype=np.float32)[[0, 3]])
    assert CropHead(spec.roi_heads[0], spec).rank_subjects(proposals).argmax() == expected


def test_number_of_crops_is_limited():
    detections = Detector.of(build_colour_base(max_crops=2)).detect(
        draw_objects("terrier", "terrier", "terrier", "terrier")
    )
    assert sorted(detections.labels) == ["dog", "dog", "terrier", "terrier"]


@pytest.mark.parametrize("proposals", ["queries", "grid"])
def test_detections_are_independent_of_the_threshold(proposals):
    detector = Detector.of(build_random_base(proposals))
    for image in BLOTCHED_IMAGES:
        every = detector.detect(image, score=0.01)
        count = (len(every) + 1) // 2
        best = detector.detect(image, score=float(every.scores[count - 1]) - 1e-6)
        assert best.labels[:count] == every.labels[:count]
        np.testing.assert_allclose(best.scores[:count], every.scores[:count], atol=1e-6)


def test_track_is_classified_a_few_times_and_again_when_its_object_changes(detector, crop_batches):
    names = ["terrier"] * 12 + ["wren"] * 48
    frames = [draw_objects(name, seed=index) for index, name in enumerate(names)]
    results = list(detector.stream(frames, track=True))
    assert (results[11].detections.labels, results[59].detections.labels) == (["terrier"], ["wren"])
    assert crop_batches == [["terrier"]] * 3 + [["wren"]] * 3


def test_classes_and_under_take_an_inner_node(detector):
    image = draw_objects("terrier", "car", "wren", "badger")
    animals = detector.detect(image, classes=["animal"])
    assert animals.labels == ["animal"] * 3
    np.testing.assert_allclose(sorted(animals.xyxy.tolist()), QUADRANT_BOXES[[0, 2, 3]], atol=0.01)
    assert sorted(detector.detect(image).under("mammal").labels) == ["badger", "terrier"]


def test_within_renormalises_under_each_top_level_class():
    before = {"terrier": 0.1, "poodle": 0.05, "badger": 0.45, "wren": 0.1, "car": 0.2, "jack": 0.1}
    after = {"terrier": 0.28, "poodle": 0.14, "wren": 0.28, "car": 0.2}
    given, expected = (
        TREE.sum_subtrees(np.array([[values.get(label, 0) for label in TREE.labels]]))
        for values in (before, after)
    )
    restrict = ClassRestriction(SPEC, ["dog", "wren", "car", "poodle"])
    np.testing.assert_allclose(restrict(given), expected, atol=1e-6)


def test_within_renormalises_over_flat_classes():
    restrict = ClassRestriction(ModelSpec(WordTree.flat(list("abc")), Grid(()), (64, 64)), "ac")
    np.testing.assert_allclose(restrict(np.array([[0.1, 0.6, 0.3]])), [[0.25, 0, 0.75]])


@pytest.mark.parametrize("within", ["dog,wren", "species.txt"])
def test_within_option_relabels_animals_and_drops_other_objects(detector, monkeypatch, within):
    write_file("species.txt", "dog\nwren\n")
    cv2.imwrite("image.png", draw_objects("badger", "car", "wren")[..., ::-1])
    arguments = "image.png", "--within", within, "--json", "found.json"
    assert run_detect_command(monkeypatch, detector, *arguments) == 0
    labels = [row["label"] for row in json.loads(Path("found.json").read_text())]
    assert sorted(labels) == ["dog", "wren"]


@pytest.mark.parametrize(("within", "message"), [([], "is empty"), (["elk", "emu"], "elk.*emu")])
def test_within_rejects_empty_and_unknown_classes(detector, within, message):
    with pytest.raises(InputError, match=message):
        detector.detect(draw_objects(), within=within)


def test_tree_show_finds_a_word_or_an_id_with_its_ancestors(capsys):
    def find_lines(word):
        assert main(["tree", "show", "base", "--find", word]) == 0
        return [line.strip(" │├└─") for line in capsys.readouterr().out.splitlines()]

    lines = find_lines("N01882714")
    assert [line.split()[0] for line in lines[:4]] == ["animal", "mammal", "marsupial", "koala"]
    assert lines == find_lines("phascolarctos")
    text = "\n".join(find_lines("ant"))
    assert "fire ant" in text and "elephant" not in text
    assert main(["tree", "show", "base", "--find", "koalla"]) == 2
    assert "koala" in capsys.readouterr().err
