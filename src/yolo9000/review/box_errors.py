"""Scoring missing and misplaced boxes.

Datasets differ in which objects they box. So a logistic regression learns from the dataset itself
which proposals have a box, and the suspects are those that should have one but do not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from yolo9000.arrays import Table, repeat_indices
from yolo9000.boxes import compute_box_areas, compute_ioa, iou
from yolo9000.data.sample import Sample
from yolo9000.review.features import MATCH_IOU, FeatureExtractor, normalise_boxes
from yolo9000.review.label_errors import predict_out_of_fold
from yolo9000.review.suspects import MIN_SCORE
from yolo9000.wordtree.hierarchy import sigmoid, softmax

MAX_UNMATCHED = 8  # proposals of an image, or as many as it has boxes
MIN_MISPLACED_IOU = 0.2
NO_BOX = -1
DETECTOR_WEIGHT = 0.5  # of the detector's class probabilities, beside a unit feature vector
LOGIT_SCALE, MAX_LOGIT = 0.3, 1e9  # a discriminant is overconfident
PEER_PRIOR = 0.3  # added to the counts of similar proposals with and without a box
RIDGE, ITERATIONS = 1.0, 30
MIN_MISSING_RATE = 0.01


@dataclass(frozen=True, eq=False)
class MatchedProposals(Table):
    """An image's proposals, paired with its ground-truth boxes.

    Attributes:
        boxes: (n, 4) corners from 0 to 1.
        probabilities: Of the proposal network's own classes.
        box_rows: The ground-truth box of the same object, or `NO_BOX`.
        labels: That box's class if it fits the proposal, or else -1.
    """

    boxes: np.ndarray
    objectness: np.ndarray
    probabilities: np.ndarray
    vectors: np.ndarray
    box_rows: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class BoxError:
    """A proposal that should have a box. If `box_row` is not `NO_BOX`, that one is misplaced."""

    image_index: int
    box: np.ndarray
    box_row: int
    label: int
    score: float


def match_proposals(
    extractor: FeatureExtractor, pixels: np.ndarray, sample: Sample, box_vectors: np.ndarray
) -> MatchedProposals:
    """A proposal that fits a box takes that box's vector. Those in ignored regions are dropped."""
    proposals, boxes = extractor.propose_boxes(pixels), normalise_boxes(sample.boxes, sample.size)
    is_ignored = sample.difficult | (sample.labels < 0)
    overlaps = iou(proposals.boxes[:, None], boxes)
    is_free = ~(overlaps >= MATCH_IOU).any(axis=1)
    is_free &= ~(compute_ioa(proposals.boxes[:, None], boxes[is_ignored]) >= MATCH_IOU).any(axis=1)
    is_free &= is_free.cumsum() <= max(MAX_UNMATCHED, len(boxes))
    box_rows, labels = np.full((2, len(proposals)), NO_BOX)
    for row in np.flatnonzero(~is_ignored):
        fitting = np.flatnonzero((overlaps[:, row] >= MATCH_IOU) & (box_rows == NO_BOX))[:1]
        box_rows[fitting], labels[fitting] = row, sample.labels[row]
    for row in np.flatnonzero(~is_ignored & ~(overlaps >= MATCH_IOU).any(axis=0)):
        is_near = is_free & (overlaps[:, row] >= MIN_MISPLACED_IOU) & (box_rows == NO_BOX)
        box_rows[np.flatnonzero(is_near)[:1]] = row
    vectors = np.empty((len(proposals), box_vectors.shape[1]), np.float32)
    vectors[labels >= 0] = box_vectors[box_rows[labels >= 0]]
    vectors[is_free] = extractor.embed_boxes(pixels, proposals.boxes[is_free])
    matched = MatchedProposals(
        proposals.boxes, proposals.objectness, proposals.probabilities, vectors, box_rows, labels
    )
    return matched[is_free | (labels >= 0)]


def find_box_errors(
    samples: Sequence[Sample], proposals: Sequence[MatchedProposals], class_count: int
) -> Iterator[BoxError]:
    table, counts = MatchedProposals.concatenate(proposals), list(map(len, proposals))
    if not 0 < (has_box := table.labels >= 0).sum() < len(table):
        return
    image_indices = repeat_indices(counts)
    labels = np.where(has_box, table.labels, class_count)  # the last class is the background
    vectors = np.hstack([table.vectors, DETECTOR_WEIGHT * table.probabilities])
    logits = predict_out_of_fold(vectors, labels, image_indices, class_count + 1).clip(-MAX_LOGIT)
    classes = softmax(logits[:, :-1] * LOGIT_SCALE)
    properties, starts = _describe_proposals(table), np.cumsum(counts)[:-1]
    per_image = np.split(classes, starts), np.split(properties.sum(axis=1), starts)
    features = np.column_stack(
        [
            properties,
            np.arcsinh(logits[:, :-1].max(axis=1) - logits[:, -1]),
            np.vstack(list(map(_describe_context, samples, proposals, *per_image))),
        ]
    )
    weights, rate = _fit_with_missing_labels(features, has_box)
    scores = sigmoid(features @ weights + np.log(rate))
    for row in np.flatnonzero(~has_box & (scores >= MIN_SCORE)).tolist():
        sample, label = samples[image_indices[row]], classes[row].argmax()
        if sample.covers is None or label in sample.covers:
            box = table.boxes[row] * np.array(sample.size * 2)
            yield BoxError(image_indices[row], box, table.box_rows[row], label, scores[row])


def _describe_proposals(proposals: MatchedProposals) -> np.ndarray:
    """(n, 4) a constant, the size, the objectness, and how often its detected class has a box."""
    has_box, weights = (
        proposals.labels >= 0,
        proposals.probabilities * proposals.objectness[:, None],
    )
    class_rates = (weights[has_box].sum(axis=0) + has_box.mean()) / (weights.sum(axis=0) + 1)
    rates = proposals.probabilities @ class_rates / proposals.probabilities.sum(axis=1)
    fractions = np.column_stack([proposals.objectness, rates]).clip(1e-3, 1 - 1e-3)
    sizes = np.log(compute_box_areas(proposals.boxes) + 1e-6)
    return np.column_stack([np.ones(len(sizes)), sizes, np.log(fractions / (1 - fractions))])


def _describe_context(
    sample: Sample, proposals: MatchedProposals, classes: np.ndarray, prominence: np.ndarray
) -> np.ndarray:
    """(n, 6) what an image's other boxes say of each proposal, given its class probabilities.

    In an image with no other box, the proposal with the highest `prominence` is a case apart.
    """
    boxes, has_box = normalise_boxes(sample.boxes, sample.size), proposals.labels >= 0
    is_other = proposals.box_rows[:, None] != np.arange(len(boxes))
    has_class = is_other @ (sample.labels[:, None] == np.arange(classes.shape[1]))
    is_class_boxed = (has_class * classes).sum(axis=1)
    smallest = np.where(is_other, compute_box_areas(boxes), 1).min(axis=1, initial=1)
    areas = compute_box_areas(proposals.boxes)
    peers = proposals.probabilities @ proposals.probabilities.T * proposals.objectness
    np.fill_diagonal(peers, 0)
    return np.column_stack(
        [
            ~is_other.any(axis=1),
            ~is_other.any(axis=1) & (prominence == prominence.max(initial=-np.inf)),
            is_class_boxed,
            is_class_boxed * (areas - smallest) / (areas + smallest + 1e-9),
            (compute_ioa(proposals.boxes[:, None], boxes) * is_other).max(axis=1, initial=0),
            np.log((peers @ has_box + PEER_PRIOR) / (peers @ ~has_box + PEER_PRIOR)),
        ]
    )


def _fit_with_missing_labels(features: np.ndarray, has_box: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights of P(a box is due), and the fraction of those boxes that is missing.

    It is expectation-maximisation, with one Newton step in each iteration.
    """
    weights, rate = np.zeros(features.shape[1]), 0.05
    for _ in range(ITERATIONS):
        logits = features @ weights
        targets, predictions = np.where(has_box, 1, sigmoid(logits + np.log(rate))), sigmoid(logits)
        rate = max(targets[~has_box].sum() / targets.sum(), MIN_MISSING_RATE)
        hessian = (features.T * predictions * (1 - predictions)) @ features
        gradient = features.T @ (targets - predictions) - RIDGE * weights
        weights += np.linalg.solve(hessian + RIDGE * np.eye(len(weights)), gradient)
    return weights, rate
