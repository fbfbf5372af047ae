"""Hierarchical metrics, and the tree threshold that an accuracy needs."""

from pathlib import Path

import numpy as np
import pytest

from yolo9000 import InputError, WordTree
from yolo9000.data.sample import Sample, Samples
from yolo9000.inference.decoding import Candidates
from yolo9000.inference.selection import select_hierarchical_detections
from yolo9000.scoring.evaluator import Evaluator
from yolo9000.scoring.hierarchical import LabelEvaluator, find_threshold_for_accuracy
from yolo9000.scoring.protocols import DetectionTable

BLOOD = WordTree.load("blood")


def make_path_probabilities(label, probability):
    """P(node) of a path that is certain down to the label's parent."""
    row = np.zeros(len(BLOOD))
    row[list(BLOOD.get_root_path(BLOOD.index(label)))] = 1
    row[BLOOD.index(label)] = probability
    return row


def evaluate_cases(*cases):
    evaluator = LabelEvaluator(BLOOD)
    for label, prediction, probability in cases:
        evaluator.add(make_path_probabilities(prediction, probability)[None], [BLOOD.index(label)])
    return evaluator


def test_hierarchical_precision_recall_and_severity_match_known_values():
    scores = evaluate_cases(
        ("monocyte", "monocyte", 0.9),  # 3 of the 3 predicted nodes are correct
        ("monocyte", "basophil", 0.9),  # 2 of 3, a sibling
        ("monocyte", "basophil", 0.4),  # stops at WBC: 2 of 2
        ("monocyte", "RBC", 0.9),  # 1 of 2, two levels up
        ("WBC", "basophil", 0.9),  # 2 of 2; the subtype cannot be evaluated
    ).compute_metrics(0.5)
    assert (scores.precision, scores.recall) == (10 / 12, 10 / 14)
    assert scores.mistake_severity == pytest.approx(4 / 3)


def test_tree_threshold_reaches_requested_accuracy():
    mistakes = [("monocyte", "basophil", p) for p in (0.605, 0.805)]
    curve = evaluate_cases(*mistakes, *[("monocyte", "monocyte", 0.7)] * 8).compute_accuracy_curve()
    assert [
        find_threshold_for_accuracy(accuracy, curve) for accuracy in (0.8, 0.9, 0.95)
    ] == pytest.approx([0, 0.61, 0.81])
    with pytest.raises(InputError, match=r"only 50\.0%"):
        find_threshold_for_accuracy(0.9, (0.2, 0.5))


def test_easy_classes_do_not_hide_a_hard_one():
    curve = evaluate_cases(
        ("monocyte", "basophil", 0.7), *[("RBC", "RBC", 1)] * 99
    ).compute_accuracy_curve()
    assert curve[0] == 0.5


@pytest.mark.parametrize(
    ("threshold", "depth", "label"),
    [(0.5, None, "WBC"), (0, None, "monocyte"), (0, 1, "blood cell")],
)
def test_one_object_gives_one_detection(threshold, depth, label):
    boxes = np.array([[0.0, 0, 10, 10], [0, 0, 10, 11]])
    rows = np.array(
        [make_path_probabilities("monocyte", 0.4), make_path_probabilities("basophil", 0.9)]
    )
    answers = select_hierarchical_detections(
        Candidates(boxes, np.array([0.9, 0.8]), rows), BLOOD, 0.3, threshold, depth, 0.5, 0.7
    )
    assert [BLOOD.names[node] for node in answers.nodes] == [label]


def test_evaluation_reports_levels_and_classes_without_boxes():
    boxes, labels = (
        np.array([[0.0, 0, 9, 9], [20, 0, 29, 9]]),
        np.array([BLOOD.index("monocyte"), BLOOD.index("RBC")]),
    )
    sample = Sample(Path(), (50, 50), boxes, labels, np.zeros(2, bool))
    boxed = list(map(BLOOD.index, ["WBC", "RBC", "Platelets"]))
    evaluator = Evaluator.from_samples(Samples.from_samples([sample]), "test", BLOOD, boxed)
    nodes = np.array([BLOOD.index("WBC"), labels[1]])
    result = evaluator.evaluate(DetectionTable(np.zeros(2, int), boxes, nodes, np.ones(2)), 0.5)
    # The dataset has no boxes of platelets, so "blood cell" cannot be evaluated.
    assert result.per_level == {2: {"RBC": 1, "WBC": 1}, 3: {"monocyte": 0}}
    assert (result.map50_of(boxed=True), result.map50_of(boxed=False)) == (1, 0)
