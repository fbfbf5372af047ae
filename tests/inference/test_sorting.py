"""One label for each photo: bursts, static boxes, motion, the three outputs, and evaluation."""

import json
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from support.detectors import (
    draw_squares,
    make_stub_detector,
    read_csv_rows,
    run_detect_command,
    write_video,
)
from support.ready_made import TREE as BASE
from support.ready_made import build_base_spec
from support.traps import GREEN, GREY, HOUR, RED, START, write_photo
from yolo9000 import Dataset, Detections, Detector, Ensemble, InputError, WordTree, sort_photos
from yolo9000.cli import main
from yolo9000.data.bursts import Capture, read_capture
from yolo9000.data.head_configs import SortingRule
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputWarning
from yolo9000.inference.detections import sparsify_probabilities
from yolo9000.inference.sorting.labelling import PhotoLabeller, is_uncertain, label_burst
from yolo9000.inference.sorting.photos import Box, Photo
from yolo9000.inference.sorting.static_boxes import find_static_boxes
from yolo9000.inference.sorting.thumbnails import encode_thumbnail, measure_motion
from yolo9000.inference.streaming import Result

RULE = SortingRule()
FOX, TREE = (40, 30, RED), (90, 60, GREEN)


@pytest.fixture
def detector():
    """A red square is a fox, and a green one a tree."""
    tree = WordTree(["animal", "fox", "hare", "tree"], [-1, 0, 0, -1])
    return make_stub_detector(tree, ((1, 0), (1, 0), (0, 0), (0, 1)))


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Two cameras with the same file names. The first has a tree in view."""
    monkeypatch.chdir(tmp_path)
    for number, (seconds, squares) in enumerate(
        [(0, []), (2 * HOUR, [FOX, (4, 4, RED)]), (2 * HOUR + 1, []), (5 * HOUR, [])], start=1
    ):
        write_photo(f"card/north/{number}.jpg", seconds, [TREE, *squares])
    write_photo("card/south/1.jpg", 2 * HOUR, [(10, 40, GREY)])
    write_photo("card/south/2.jpg", 2 * HOUR + 1, [(60, 40, GREY)])
    return Path("card")


def get_labels(detector, source, **options):
    return [photo.label for photo in sort_photos(detector, source, **options)]


def make_box(path, score=0.8, x=0.1):
    scored_path = tuple((label, score) for label in path.split("/"))
    return Box(np.array([x, 0.1, x + 0.2, 0.3]), score, scored_path, True)


def test_the_summary_has_a_row_for_every_image(card, detector, monkeypatch, capsys):
    (card / "south/3.jpg").write_bytes(b"damaged")
    write_photo(card / "south/4.jpg")
    assert (
        run_detect_command(monkeypatch, detector, "card", "--summary", "s.csv", "--csv", "c") == 2
    )
    heading, *rows = read_csv_rows("s.csv")
    assert heading == ["image", "time", "label", "confidence", "count", "path", "error"]
    assert rows[6][-1].startswith(f"Cannot read the image {card / 'south/3.jpg'}")
    assert [[Path(row[0]).as_posix(), *row[1:-1]] for row in rows] == [
        ["card/north/1.jpg", "2024-05-01 06:00:00", "empty", "1.0", "0", ""],
        ["card/north/2.jpg", "2024-05-01 08:00:00", "fox", "0.953", "2", "animal > fox"],
        ["card/north/3.jpg", "2024-05-01 08:00:01", "fox", "0.953", "0", "animal > fox"],
        ["card/north/4.jpg", "2024-05-01 11:00:00", "empty", "1.0", "0", ""],
        ["card/south/1.jpg", "2024-05-01 08:00:00", "uncertain", "0.0", "0", ""],
        ["card/south/2.jpg", "2024-05-01 08:00:01", "uncertain", "0.0", "0", ""],
        ["card/south/3.jpg", "", "", "", "", ""],
        ["card/south/4.jpg", "", "empty", "1.0", "0", ""],
    ]
    assert "3 empty, 2 fox, 2 uncertain, 1 unreadable" in capsys.readouterr().out
    assert [row[-1] for row in read_csv_rows("c")[1:5]] == ["1", "3", "1", "1"]  # with the tree


def test_sorted_copies_are_class_directories_without_the_uncertain_ones(card, detector):
    originals = {path: path.read_bytes() for path in card.glob("*/*")}
    sort_photos(detector, card, sort="card/sorted")
    assert all(path.read_bytes() == content for path, content in originals.items())
    copies = {p.relative_to("card/sorted").as_posix(): p for p in card.glob("sorted/*/*.jpg")}
    assert set(copies) == {
        *("empty/north_1.jpg", "empty/north_4.jpg", "fox/north_2.jpg", "fox/north_3.jpg"),
        *("uncertain/south_1.jpg", "uncertain/south_2.jpg"),
    }
    assert copies["fox/north_2.jpg"].read_bytes() == originals[card / "north/2.jpg"]
    with pytest.warns(InputWarning, match="uncertain"):
        assert Dataset.load_image_labels("card/sorted").classes == ("empty", "fox")
    with (
        pytest.warns(InputWarning, match="earlier results"),
        pytest.raises(InputError, match="exists"),
    ):
        sort_photos(detector, card, sort="card/sorted")


def test_a_class_named_empty_is_not_sorted_with_the_empty_photos(card):
    sort_photos(make_stub_detector(WordTree.flat(["empty", "tree"])), "card/north", sort="sorted")
    assert sorted(path.name for path in Path("sorted/empty_").iterdir()) == [
        "north_2.jpg",
        "north_3.jpg",
    ]


def test_the_megadetector_file_follows_the_specification(card, detector):
    (card / "south/3.jpg").write_bytes(b"damaged")
    sort_photos(detector, card, megadetector="md.json")
    content = json.loads(Path("md.json").read_text())
    assert content["info"]["format_version"] == "1.6"
    assert content["detection_categories"] == {"1": "animal", "2": "person", "3": "vehicle"}
    assert content["classification_categories"] == {"0": "fox"}
    assert content["classification_category_descriptions"] == {"0": "animal;fox"}
    empty, foxes, *_, failed = content["images"]
    assert empty == {"file": "north/1.jpg", "detections": []}
    assert max(foxes["detections"], key=lambda detection: detection["bbox"]) == {
        "category": "1",
        "conf": 0.953,
        "bbox": pytest.approx([40 / 128, 30 / 96, 20 / 128, 20 / 96], abs=2e-4),
        "classifications": [["0", 1.0]],
    }
    assert failed["detections"] is None and "Cannot read" in failed["failure"]

    flat = make_stub_detector(WordTree.flat(["jackal", "RBC"]))
    sort_photos(flat, card / "north/2.jpg", megadetector="md.json")  # it replaces its own kind
    content = json.loads(Path("md.json").read_text())
    categories = [box["category"] for box in content["images"][0]["detections"]]
    assert sorted(map(content["detection_categories"].get, categories)) == ["RBC", *["animal"] * 2]


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_a_box_below_the_confidence_threshold_prevents_empty(card, detector, is_ensemble):
    detector = Ensemble([detector]) if is_ensemble else detector
    assert get_labels(detector, "card/north") == ["empty", "fox", "fox", "empty"]
    Path("card/north/3.jpg").unlink()  # so that there is no motion
    assert get_labels(detector, "card/north", score=0.99) == ["empty", "uncertain", "empty"]
    assert get_labels(detector, "card/north", score=0.99, empty_score=0.98) == ["empty"] * 3


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"path": "a/2.jpg", "seconds": 5}, "fox"),
        ({"path": "a/2.jpg", "seconds": -5}, "fox"),
        ({"path": "a/2.jpg", "seconds": 6}, "empty"),
        ({"path": "a/2.jpg"}, "empty"),
        ({"path": "b/2.jpg", "seconds": 0}, "empty"),
        ({"path": "a/2.jpg", "seconds": 0, "camera": "B"}, "empty"),
    ],
)
def test_a_burst_is_one_cameras_photos_within_seconds(tmp_path, detector, second, expected):
    write_photo(tmp_path / "a/1.jpg", 0, [FOX])
    write_photo(**second | {"path": tmp_path / second["path"]})
    assert get_labels(detector, tmp_path) == ["fox", expected]


def test_a_change_in_the_cameras_text_strip_is_no_motion(tmp_path, detector):
    for number in range(2):
        write_photo(tmp_path / f"{number}.jpg", number, [(40 * number, 90, GREY)])
    assert get_labels(detector, tmp_path) == ["empty"] * 2


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2024:05:01 06:00:00\0", START),
        ("2024-05-01T06:00:00+02:00", START),
        ("2024/5/1 6:00:00", START),
        ("0000:00:00 00:00:00", None),
        ("    :  :     :  :  ", None),
        ("=1+1", None),
    ],
)
def test_exif_times_as_cameras_write_them(tmp_path, value, expected):
    assert read_capture(write_photo(tmp_path / "a.jpg", value)).time == expected


@pytest.mark.parametrize(
    ("hours", "shift", "has_same_pixels", "expected"),
    [
        ([0, 1, 2], 0.01, True, True),
        ([0, 1, 1], 0, True, False),
        ([0, 9], 0, True, False),
        ([0, 1, 2], 0.1, True, False),
        ([0, 1, 2], 0, False, False),
    ],
)
def test_a_static_box_recurs_for_hours_with_the_same_pixels(
    hours, shift, has_same_pixels, expected
):
    scenes = np.random.default_rng(0).integers(0, 255, (3, 96, 128, 3), np.uint8)
    bursts = []
    for index, hour in enumerate(hours):
        thumbnail = encode_thumbnail(scenes[0] // (1 + index) if has_same_pixels else scenes[index])
        boxes, capture = (make_box("tree", x=index * shift),), Capture(datetime(2024, 5, 1, hour))
        bursts.append([Photo("", boxes=boxes, capture=capture, thumbnail=thumbnail)])
    assert find_static_boxes(bursts, RULE).tolist() == [expected] * len(hours)


@pytest.mark.parametrize(
    ("path", "score", "expected"),
    [
        ("animal/hare", 0.95, "uncertain"),
        ("animal/hare", 0.6, "empty"),
        ("frisbee", 0.95, "empty"),
        ("hare", 0.95, "uncertain"),
        ("qx7", 0.95, "uncertain"),
    ],
)
def test_a_very_confident_static_animal_may_be_at_rest(path, score, expected):
    box = make_box(path, score)
    assert label_burst([Photo("", boxes=(box,))], {box}, RULE)[0].label == expected


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["animal", "animal/fox", "animal"], ["fox"] * 3),
        (["animal/hare", "animal/fox", "animal/fox"], ["fox"] * 3),
        (["animal/hare", "animal/fox"], ["hare", "fox"]),
        (["plant", "plant", "animal/fox"], ["fox"] * 3),
    ],
)
def test_the_photos_of_a_burst_vote(paths, expected):
    photos = [Photo("", boxes=(make_box(path),)) for path in paths]
    assert [photo.label for photo in label_burst(photos, set(), RULE)] == expected


@pytest.mark.parametrize(
    ("label", "probabilities", "expected"),
    [
        ("poodle", {"poodle": 0.9}, "dog"),
        ("mammal", {"dog": 0.35, "badger": 0.4}, "badger"),
        ("mammal", {"dog": 0.2, "badger": 0.25, "wren": 0.3}, "mammal"),
        ("American robin", {"American robin": 0.6, "wren": 0.4}, "American robin"),
        ("car", {"car": 1}, "car"),
        ("jack", {"jack": 1}, "empty"),
    ],
)
def test_added_classes_are_preferred(label, probabilities, expected):
    spec, nodes = (
        build_base_spec(1, (3,)),
        np.array([*map(BASE.index, ["dog", "badger", "wren"])]),
    )
    spec = replace(spec, means=spec.means.add_examples(nodes, np.eye(3), np.ones(3), added=True))
    values = np.zeros((1, len(BASE)))
    values[0, list(map(BASE.index, probabilities))] = list(probabilities.values())
    values, node = BASE.sum_subtrees(values), BASE.index(label)
    detections = Detections(
        *(np.ones((1, 4)), np.ones(1), [label], [BASE.get_scored_path(node, values[0])]),
        *(np.array([node]), sparsify_probabilities(values)),
        image_size=(8, 8),
    )
    for options, expected_label in ((), expected), (["depth"], label):
        with PhotoLabeller(Detector(spec, None, None), options) as labeller:
            labeller.add(Result("", "", detections=detections))
            labeller.add(Result("", "", detections=replace(detections[:0], weak=detections)))
            photo, weak_photo = labeller.label_photos()
        assert photo.label == expected_label
        assert (weak_photo.label == "empty") == (label in ("car", "jack") and not options)


@pytest.mark.parametrize(("label", "expected"), [("mammal", "uncertain"), ("car", "empty")])
def test_only_weak_animals_prevent_empty_with_base(label, expected):
    path = [(name, 1.0) for name in BASE.path(label)]
    weak = Detections(np.ones((1, 4)), np.array([0.1]), [label], [path], image_size=(8, 8))
    with PhotoLabeller(Detector(build_base_spec(1, (3,)), None, None)) as labeller:
        labeller.add(Result("", "", detections=replace(weak[:0], weak=weak)))
        assert [photo.label for photo in labeller.label_photos()] == [expected]


@pytest.mark.parametrize(
    ("score", "motion", "photo_count", "expected"),
    [(0.05, 0, 1, True), (0.05, 1.5, 3, False), (0.11, 1.5, 3, True), (0, 2.6, 3, True)],
)
def test_weak_box_counts_less_in_a_burst_without_motion(score, motion, photo_count, expected):
    rule = SortingRule(empty_score=0.02, empty_motion=2.5, still_factor=5)
    assert is_uncertain(score, lambda: motion, photo_count, rule) == expected


def test_wind_does_not_count_as_motion_nor_hide_a_small_animal():
    scene = np.full((144, 192, 3), 120, np.uint8)
    frames = [scene.copy(), scene.copy()]
    for seed, frame in enumerate(frames):
        frame[:, :96] = np.random.default_rng(seed).integers(80, 160, (144, 96, 1))
    assert measure_motion(list(map(encode_thumbnail, frames))) < RULE.empty_motion
    frames[1][60:65, 150:155] = 70
    assert measure_motion(list(map(encode_thumbnail, frames))) > RULE.empty_motion


def test_the_rule_is_stored_in_the_model(detector):
    spec = replace(detector.spec, sorting=SortingRule(empty_score=0.2, static_bursts=7))
    assert ModelSpec.from_config(json.loads(json.dumps(spec.to_config()))).sorting == spec.sorting


def test_evaluate_scores_empty_as_a_class(card, detector, monkeypatch, capsys):
    for label, names in {
        "Blank": ["north/1", "north/3"],  # the second is in the burst of a fox
        "fox": ["north/2", "north/4"],
        "badger": ["south/1", "south/2"],
    }.items():
        Path("set", label).mkdir(parents=True)
        for name in names:
            shutil.copy(f"card/{name}.jpg", f"set/{label}/{name.replace('/', '_')}.jpg")
    for number in (1, 2):
        write_photo(f"set/badger/south_{number}.jpg", number, [(40 * number, 40, GREY)], "B")
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: detector)
    assert main(["evaluate", "model", "--data", "set", "--json", "m.json", "--out", "out"]) == 0
    metrics = json.loads(Path("m.json").read_text())
    assert metrics["confusion"] == {
        "fox": {"fox": 1, "Blank": 1},
        "Blank": {"Blank": 1, "fox": 1},
        "badger": {"(not found)": 2},
    }
    assert (metrics["top1"], metrics["kept"], metrics["set_aside"]) == (2 / 6, 0.75, 0.5)
    printed = capsys.readouterr()
    assert "75% of the images with objects are kept, and 50% of the empty" in printed.out
    assert "The model lacks badger" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("card --summary card/north/1.jpg", "is an input"),
        ("card --megadetector notes.txt", "is not an earlier result of `detect --megadetector`"),
        ("card --sort card/north", "Name a new or empty directory"),
        ("card --summary a --csv a", "Two outputs"),
        ("card --summary a --track", "--track excludes"),
        ("card --empty-score 0.1", "--empty-score is for"),
        ("card --summary a --empty-score 2", "empty_score is 2.0"),
        ("film.avi --summary a", "Only images are sorted"),
        ("card film.avi --json a --resume", "--resume is for images"),
        ("a.jpg b.jpg --summary a", "Cannot read the image"),
        ("card --resume", "continues a named output"),
    ],
)
def test_bad_arguments_write_nothing(card, detector, monkeypatch, capsys, arguments, message):
    write_video("film.avi", "MJPG")
    for name in ("notes.txt", "a.jpg", "b.jpg"):
        Path(name).write_text("mine")
    before = sorted(Path().rglob("*"))
    assert run_detect_command(monkeypatch, detector, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_weak_boxes_are_those_between_weak_score_and_the_reported_ones(is_ensemble):
    detector = Ensemble([make_stub_detector()]) if is_ensemble else make_stub_detector()
    pixels = draw_squares([(8, 8), (64, 40)])
    assert detector.detect(pixels).weak is None
    for options, counts in [
        ({"weak_score": 0.5}, (2, 0)),
        ({"weak_score": 0.5, "limit": 1}, (1, 1)),
        ({"weak_score": 0.5, "score": 0.99}, (0, 2)),
        ({"weak_score": 0.98, "score": 0.99}, (0, 0)),
    ]:
        for detections in (
            detector.detect(pixels, **options),
            *detector.detect_each([pixels], **options),
        ):
            assert (len(detections), len(detections.weak)) == counts
