"""What `evaluate` reports is what `detect` does, at the thresholds that validation chose."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.common import write_image
from yolo9000 import Dataset, Detector, Ensemble, InputError, WordTree
from yolo9000.boxes import iou
from yolo9000.cli import main
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.sample import Samples
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.decoding import Candidates
from yolo9000.report.drawing import get_class_colour
from yolo9000.report.plots import Outcome, draw_worst_images
from yolo9000.training.summary import detect_undertraining
from yolo9000.training.validation import Validation

FLAT = WordTree.flat(["crow", "robin", "cat"])
TREE = WordTree(["bird", "crow", "robin", "cat"], [-1, 0, 0, -1])
CROW, ROBIN, CAT = np.eye(3).tolist()
UNSURE = [0.45, 0.4, 0.15]
SIZE = 128


def make_box(index):
    x, y = index % 8 * 16, index // 8 * 16
    return [x, y, x + 14, y + 14]


def make_image(number):
    return np.full((SIZE, SIZE, 3), number, np.uint8)


class ScriptedDetector(Detector):
    """`script[n]` lists image n's candidates as box index, objectness and P(crow, robin, cat)."""

    def __init__(self, script, tree=FLAT, **changes):
        grid = Grid((Scale(8, ((14, 14),)),))
        super().__init__(ModelSpec(tree, grid, (SIZE, SIZE), **changes), None, None)
        self.script = script

    def predict_candidates(self, inputs, min_score, crop_cache=None):
        return (self.get_scripted_candidates(frame, min_score) for frame in inputs)

    def get_scripted_candidates(self, frame, min_score):
        rows = [row for row in self.script[frame.pixels[64, 64, 0]] if row[1] > min_score]
        probabilities = np.zeros((len(rows), len(self.tree)), np.float32)
        probabilities[:, [self.tree.index(name) for name in FLAT.labels]] = np.reshape(
            [row[2] for row in rows], (-1, 3)
        )
        boxes = np.float32([make_box(row[0]) for row in rows]).reshape(-1, 4)
        return Candidates(
            boxes, np.float32([row[1] for row in rows]), self.tree.sum_subtrees(probabilities)
        )


def make_boxed_set(*labels):
    """Each image's labels have the box indices 0, 1, 2 and so on."""
    boxes = [list(map(make_box, range(len(image_labels)))) for image_labels in labels]
    return Dataset.from_images(list(map(make_image, range(len(labels)))), boxes, labels)


def validate(detector, dataset, labelled=None):
    sets = [
        source.in_tree("train", detector.tree) if source else Samples.from_samples()
        for source in (dataset, labelled)
    ]
    return Validation(detector.spec, *sets, ())(detector)


def get_thresholds(detector):
    return dict(zip(detector.tree.labels, detector.spec.score_thresholds, strict=True))


@pytest.mark.parametrize("score", [None, 0.005, 0.2])
@pytest.mark.parametrize(
    ("tree", "labels", "changes"),
    [
        (FLAT, FLAT.labels, {"thresholds": (0.2, 0.4, 0.3)}),
        (FLAT, FLAT.labels, {"darknet": {"cfg": ""}}),
        (TREE, FLAT.labels, {"thresholds": (0.3, 0.2, 0.5, 0.25)}),
        (TREE, ["bird", "cat"], {"thresholds": (0.3, 0.2, 0.5, 0.25)}),
    ],
)
def test_evaluate_counts_what_detect_reports(tree, labels, changes, score):
    rng = np.random.default_rng(0)
    script = [
        [(rng.integers(9), rng.random() ** 2, rng.dirichlet([0.7] * 3)) for _ in range(14)]
        for _ in range(10)
    ]
    ground_truth = rng.choice(labels, (10, 6))
    detector = ScriptedDetector(script, tree, **changes)
    point = detector.evaluate(make_boxed_set(*ground_truth.tolist()), score=score).at_threshold

    detected, correct, errors = Counter(), Counter(), Counter()
    for number, present in enumerate(ground_truth):
        detections = detector.detect(make_image(number), score=score)
        on_box = iou(detections.xyxy[:, None], np.array(list(map(make_box, range(6))))) > 0.5
        for name in labels:
            named = np.array([name in dict(path) for path in detections.paths], bool)
            detected[name] += named.sum()
            correct[name] += (on_box[named].any(axis=0) & (present == name)).sum()
            errors[name] += abs(named.sum() - (present == name).sum())
    assert min(correct.values()) > 0
    for column, (name, counts) in enumerate(point.per_class.items()):
        assert counts.detections == detected[name] == point.confusion[:, column].sum()
        assert counts.precision == correct[name] / detected[name]
        assert counts.recall == correct[name] / (ground_truth == name).sum()
        assert counts.count_error == errors[name] / 10


def test_coarse_detection_misses_its_species_but_counts_for_ap():
    detector = ScriptedDetector([[(0, 0.9, UNSURE), (1, 0.9, ROBIN), (5, 0.2, ROBIN)]], TREE)
    scores = detector.evaluate(make_boxed_set(["crow", "robin"]))
    assert scores.map50 == 1
    assert scores.at_threshold.score == 0.3
    assert scores.at_threshold.confusion.tolist() == [[0, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert scores.at_threshold.coarser.tolist() == [1, 0]
    assert scores.best_score == pytest.approx(0.55, abs=0.011)  # between 0.2 and 0.9


def test_stored_thresholds_hold_in_every_mode_until_a_score_is_given():
    script = [[(0, 0.5, CROW), (1, 0.5, ROBIN), (2, 0.25, CAT), (3, 0.6, UNSURE)]]
    detector = ScriptedDetector(script, TREE, thresholds=(0.7, 0.4, 0.6, 0.2))
    for finder in (detector, Ensemble([detector])):
        assert finder.detect(make_image(0)).labels == ["bird", "crow", "cat"]
        assert finder.detect(make_image(0), tile=True).labels == ["bird", "crow", "cat"]
        assert finder.detect(make_image(0), depth=1).labels == ["bird", "bird", "cat"]
        assert finder.detect(make_image(0), classes=["robin", "cat"]).labels == ["cat"]
        assert finder.detect(make_image(0), score=0.3).labels == ["bird", "crow", "robin"]


def test_chosen_classes_keep_the_species_that_plain_detect_names():
    script = [[(0, 0.7, [0.4, 0.55, 0.05]), (1, 0.5, ROBIN), (2, 0.45, CROW)]]
    detector = ScriptedDetector(script, TREE, thresholds=(0.6, 0.4, 0.6, 0.6))
    assert detector.detect(make_image(0)).labels == ["robin", "crow"]
    assert detector.detect(make_image(0), classes=["robin"]).scores == pytest.approx([0.7 * 0.55])
    assert detector.detect(make_image(0), classes=["bird"]).scores == pytest.approx([0.665, 0.45])


def test_classes_added_later_take_their_parents_threshold_or_the_default():
    spec = ScriptedDetector([], FLAT, thresholds=(0.5, 0.6, 0.7)).spec
    grown = replace(spec, tree=WordTree([*FLAT.labels, "tabby", "fish"], [-1, -1, -1, 2, -1]))
    stored = json.loads(json.dumps(grown.to_config()))
    assert ModelSpec.from_config(stored).score_thresholds.tolist() == [0.5, 0.6, 0.7, 0.7, 0.3]
    del stored["thresholds"]
    assert set(ModelSpec.from_config(stored).score_thresholds) == {0.3}


# Each class has a true positive and, at a lower confidence, a false positive.
BIRD_AND_CAT = [(0, 0.705, CROW), (7, 0.505, CROW), (1, 0.255, CAT), (8, 0.155, CAT)]


def test_common_classes_get_separate_thresholds_and_rare_ones_the_shared():
    detector = ScriptedDetector([BIRD_AND_CAT] * 30, boxed=(0, 1, 2))
    scores = validate(detector, make_boxed_set(*[["crow", "cat"]] * 29, ["crow", "cat", "robin"]))
    # Together they are best at 0.21, which 30 images move three fifths of the way to.
    assert get_thresholds(detector) == {"crow": 0.61, "robin": 0.25, "cat": 0.21}
    counts = scores.evaluation.at_threshold.per_class
    for name in ("crow", "cat"):
        assert counts[name].precision == counts[name].recall == 1


def test_tiny_validation_set_keeps_the_default_threshold():
    detector = ScriptedDetector([BIRD_AND_CAT] * 5, boxed=(0, 1, 2), thresholds=(0.9, 0.9, 0.9))
    validate(detector, make_boxed_set(*[["crow", "cat"]] * 5))
    assert set(detector.spec.thresholds) == {0.3}


def test_images_that_do_not_label_a_class_do_not_raise_its_threshold():
    script = [[(0, 0.455, CROW)]] * 30 + [[(0, 0.9, CAT), (1, 0.605, CROW)]] * 30
    detector = ScriptedDetector(script, boxed=(0, 2))
    samples = make_boxed_set(*[["crow"]] * 30, *[["cat"]] * 30).in_tree("train", FLAT)
    samples = Samples.from_samples(
        [replace(sample, covers=frozenset(sample.labels.tolist())) for sample in samples]
    )
    scores = Validation(detector.spec, samples, Samples.from_samples(), ())(detector)
    assert scores.evaluation.at_threshold.per_class["crow"].detections == 30
    assert get_thresholds(detector)["crow"] == 0.28


def test_coarse_boxes_never_hide_the_objects_of_image_level_labels():
    script = [BIRD_AND_CAT[:2]] * 30 + [[(0, 0.405, ROBIN)]]
    detector = ScriptedDetector(script, TREE, boxed=(0,))
    labelled = Dataset.from_images([make_image(30)], labels=[["robin"]])
    scores = validate(detector, make_boxed_set(*[["bird"]] * 30), labelled)
    assert get_thresholds(detector) == {"bird": 0.61, "crow": 0.61, "robin": 0.4, "cat": 0.3}
    assert scores.evaluation.image_labels.confusion == {"robin": {"robin": 1}}


def test_detector_is_evaluated_on_class_directories(monkeypatch, capsys):
    script = [
        [(0, 0.9, CAT), (1, 0.5, CROW)],  # a cat is not compared with a bird's label
        [(0, 0.9, UNSURE)],
        [(0, 0.9, ROBIN), (1, 0.8, CROW)],
        [(0, 0.2, CROW)],
        [(0, 0.9, ROBIN)],
    ]
    for number, name in enumerate(["crow"] * 4 + ["robin"]):
        Path("birds", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_image(number)).save(f"birds/{name}/{number}.png")
    detector = ScriptedDetector(script, TREE, boxed=(0, 3))
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: detector)
    assert main(["evaluate", "model", "--data=birds", "--json=s.json", "--out=out"]) == 0
    scores = json.loads(Path("s.json").read_text())
    assert scores["confusion"] == {
        "crow": {"crow": 1, "(coarser)": 1, "robin": 1, "(not found)": 1},
        "robin": {"robin": 1},
    }
    assert (scores["top1"], scores["per_class"]) == (3 / 5, {"crow": 0.5, "robin": 1})
    assert "correct for 40%, coarser for 20% and wrong for 20%" in capsys.readouterr().out
    assert "Confusion of image-level labels" in Path("out/report.html").read_text()
    assert detector.evaluate("birds", score=0.1, classes=["crow"]).per_class == {"crow": (4, 0.75)}
    write_image("unlabelled/images/a.png")
    with pytest.raises(InputError, match="no box labels"):
        detector.evaluate("unlabelled")


def test_false_positives_and_missed_boxes_are_drawn_in_their_colours():
    scores = ScriptedDetector([[(0, 0.9, CROW), (20, 0.9, CROW)]]).evaluate(
        make_boxed_set(["crow", "cat"])
    )
    ((image_grid, caption),) = draw_worst_images(scores)
    assert caption.endswith("1 false positive, and 1 ground-truth box missed.")
    # The bottom edges, at four times the size; the detections start 518 pixels to the right.
    edges = [(50, 55), (110, 55), (518 + 50, 55), (518 + 280, 183)]
    false, true, missed = Outcome.FALSE_POSITIVE, Outcome.TRUE_POSITIVE, Outcome.MISSED
    assert list(map(image_grid.getpixel, edges)) == list(
        map(get_class_colour, [true, missed, true, false])
    )
    assert [np.argmax(get_class_colour(outcome)) for outcome in (false, true, missed)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("scores", "steps", "from_scratch", "reason"),
    [
        ([0.1, 0.3, 0.45, 0.6], 2000, False, "still rising, from 0.30 to 0.60"),
        ([0.5, 0.6, 0.6, 0.6], 80, False, "after only 80 steps"),
        ([0.3, 0.4, 0.43, 0.43], 2000, True, "only 0.43"),
        ([0.3, 0.4, 0.43, 0.43], 2000, False, None),
        ([0.2, 0.6, 0.9, 0.95], 80, True, None),
        ([0.5, 0.84, 0.88, 0.89], 600, True, "still rising, from 0.84 to 0.89"),
        ([0.5, 0.88, 0.88, 0.89], 600, True, None),
    ],
)
def test_undertraining_is_detected_despite_high_coarse_map(scores, steps, from_scratch, reason):
    history = [
        {"step": steps * n // 4, "map50": 0.91, "label_accuracy": score}
        for n, score in enumerate(scores, start=1)
    ]
    sign = detect_undertraining(history, from_scratch)
    assert reason in sign if reason else sign is None


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("conf", "Write score="),
        ("iou", "Write nms="),
        ("imgsz", r"yolo9000.load\(path, size="),
        ("max_det", "Write limit="),
        ("clases", "Write classes="),
        ("verbose", "Known: .*score, "),
    ],
)
def test_unknown_keyword_suggests_the_correct_one(keyword, hint):
    detector = ScriptedDetector([[]])
    calls = [
        lambda **options: detector.detect(make_image(0), **options),
        lambda **options: detector.detect_each([], **options),
        lambda **options: list(detector.stream([], **options)),
        lambda **options: Ensemble([detector]).detect_each([], **options),
        *[lambda **options: detector.evaluate("nowhere", **options)] * (keyword != "max_det"),
    ]
    for call in calls:
        with pytest.raises(InputError, match=f"no option {keyword}=.*{hint}"):
            call(**{keyword: 1})
