"""Choosing the confidence thresholds that a model stores, on its validation split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolo9000.data.assignment import ImageLabelAssigner
from yolo9000.data.sample import Samples
from yolo9000.data.spec import DEFAULT_SCORE
from yolo9000.scoring.evaluator import match_image_labels
from yolo9000.scoring.operating_point import THRESHOLDS, ThresholdSweep, find_best_threshold
from yolo9000.scoring.protocols import ReportedDetections
from yolo9000.scoring.results import NO_DETECTION, Evaluation
from yolo9000.wordtree import WordTree

MIN_THRESHOLD, MAX_THRESHOLD = 0.1, 0.8
MIN_IMAGES = 20  # counted in images, because the boxes of one image are not independent
MAX_LOST_FRACTION = 0.05  # of the image-level labels whose object the default threshold detects
# The objective combines F1 and the count error: F1 alone biases the total counts, and the count
# error alone follows the noise of a small split.
COUNT_ERROR_WEIGHT = 0.25  # in the objective, beside F1's weight of 1
PRIOR_IMAGES = 20  # the default threshold weighs as much as this many validation images


def choose_thresholds(evaluation: Evaluation, boxed: Sequence[int]) -> np.ndarray:
    """(nodes,) confidence thresholds: a class's own if it has enough images, or else a shared one.

    Args:
        boxed: The nodes that were trained with boxes. Classes in other branches are detected with
            a low confidence that validation cannot measure, so their threshold is never raised.
    """
    tree, detections = evaluation.matcher.tree, evaluation.reported
    assert isinstance(detections, ReportedDetections)
    # Use the most likely leaves, or the threshold would drop to compensate for coarser labels.
    matches = evaluation.matcher.match(replace(detections, labels=detections.leaves))
    nodes = tree.remove_descendants(map(tree.index, evaluation.labels))
    classes = [evaluation.labels[tree.labels[node]] for node in nodes]
    sweep = ThresholdSweep.from_matches(matches, classes)
    images = [
        set(matches.positives.image_indices[matches.positive_rows[n]].tolist()) for n in classes
    ]

    count = len(set().union(*images))
    weight = count / (count + PRIOR_IMAGES) if count >= MIN_IMAGES else 0
    shared = round(
        DEFAULT_SCORE + weight * (_find_best_threshold(sweep, slice(None)) - DEFAULT_SCORE), 2
    )
    rule = ImageLabelAssigner.from_box_labels(boxed, tree)
    novel = [rule.is_novel(tree, node) for node in range(len(tree))]
    thresholds = np.where(novel, min(shared, DEFAULT_SCORE), shared)
    for row, node in enumerate(nodes):
        if len(images[row]) >= MIN_IMAGES:
            thresholds[list(tree.add_descendants([node]))] = _find_best_threshold(
                sweep, slice(row, row + 1)
            )
    return thresholds


def _find_best_threshold(sweep: ThresholdSweep, rows: slice) -> float:
    """The threshold that gives these classes a high F1, and about as many detections as boxes."""
    detections, true_positives, boxes = (counts[rows].sum(axis=0) for counts in sweep)
    penalty = COUNT_ERROR_WEIGHT * abs(detections - boxes)
    objective = (2 * true_positives - penalty) / (detections + boxes)
    allowed = THRESHOLDS.clip(MIN_THRESHOLD, MAX_THRESHOLD) == THRESHOLDS
    return find_best_threshold(np.where(allowed, objective, -np.inf))


def adjust_for_image_labels(
    thresholds: np.ndarray,
    detections: ReportedDetections,
    samples: Samples,
    tree: WordTree,
    boxed: Sequence[int],
) -> np.ndarray:
    """The (nodes,) thresholds, lowered where they would lose the objects of image-level labels.

    Those images often come from another camera than the boxes, and under that domain shift the
    detector is less confident. No threshold is lowered below the default.
    """
    detections = detections[detections.scores > DEFAULT_SCORE]
    matched = match_image_labels(detections, samples, tree, boxed)
    rows = [row for _, row in matched if row != NO_DETECTION]
    weakest = np.quantile(detections.scores[rows], MAX_LOST_FRACTION, method="lower") if rows else 0
    cap = THRESHOLDS[weakest > THRESHOLDS].max(initial=DEFAULT_SCORE)
    labelled = np.isin(range(len(tree)), list(tree.add_descendants(samples.find_used_labels())))
    return np.where(labelled, np.minimum(thresholds, cap), thresholds)
