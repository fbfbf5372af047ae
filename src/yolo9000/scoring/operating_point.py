"""A detector's precision, recall, counts and confusion at its confidence thresholds.

AP ranks each class's detections separately. These metrics describe what `detect` really reports.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from yolo9000.arrays import explode_rows
from yolo9000.scoring.average_precision import Matches
from yolo9000.scoring.ground_truth import GroundTruth, Relations, repeat_for_classes
from yolo9000.scoring.protocols import DetectionTable, Protocol, find_greedy_matches
from yolo9000.wordtree import WordTree

THRESHOLDS = np.arange(1, 100) / 100
"""The confidence thresholds that are tried."""


@dataclass(frozen=True)
class ClassCounts:
    """One class's metrics at its confidence threshold.

    Attributes:
        count_error: The mean absolute difference between an image's numbers of detections and of
            ground-truth boxes.
        count_bias: The same difference with its sign: above 0 if there are too many detections.
        detections: The number of detections of this class or its descendants. Those on a difficult
            box or a crowd are not counted.
        score: The confidence threshold; None if the class's descendants have different ones.
    """

    precision: float
    recall: float
    count_error: float
    count_bias: float
    detections: int
    score: float | None


@dataclass(frozen=True, eq=False)
class OperatingPoint:
    """A detector's metrics at one confidence threshold for each class.

    Attributes:
        confusion: (classes + 1, classes + 1) counts, with a row for each ground-truth class and a
            column for each predicted one. The last row is background, and the last column holds
            the missed boxes.
        coarser: (classes,) how many of the missed boxes were detected with an ancestor's label.
        mistakes: (images,) each image's false positives plus its missed boxes.
        matches: The detections above the thresholds, repeated for each class that they count for.
        undecided: The detections whose label is an ancestor of the evaluated classes, so that they
            count for none of them. Their labels are tree nodes.
    """

    per_class: dict[str, ClassCounts]
    confusion: np.ndarray
    coarser: np.ndarray
    mistakes: np.ndarray
    matches: Matches = field(repr=False)
    undecided: DetectionTable = field(repr=False)

    @property
    def score(self) -> float | None:
        """The confidence threshold, or None if the classes have different ones."""
        thresholds = {counts.score for counts in self.per_class.values()}
        return thresholds.pop() if len(thresholds) == 1 else None

    @property
    def precision(self) -> float:
        """The mean over the classes."""
        return float(np.mean([counts.precision for counts in self.per_class.values()]))

    @property
    def recall(self) -> float:
        """The mean over the classes."""
        return float(np.mean([counts.recall for counts in self.per_class.values()]))


class ThresholdSweep(NamedTuple):
    """Each class's counts at each of `THRESHOLDS`.

    `detections` and `true_positives` are (classes, thresholds), and `boxes` is (classes, 1).
    """

    detections: np.ndarray
    true_positives: np.ndarray
    boxes: np.ndarray

    @classmethod
    def from_matches(cls, matches: Matches, labels: list[int]) -> "ThresholdSweep":
        detections, true_positives = [], []
        for rows in (matches.detection_rows[label] for label in labels):
            above = np.searchsorted(-matches.detections.scores[rows], -THRESHOLDS)
            detections.append(above)
            true_positives.append(np.append(0, np.cumsum(matches.true_positive[rows]))[above])
        boxes = [[len(matches.positive_rows[label])] for label in labels]
        return cls(np.array(detections), np.array(true_positives), np.array(boxes))

    @property
    def f1(self) -> np.ndarray:
        return np.asarray(2 * self.true_positives / (self.detections + self.boxes))

    @property
    def relative_count_error(self) -> np.ndarray:
        """The detections minus the ground-truth boxes, as a fraction of those boxes."""
        return np.asarray(self.detections / self.boxes - 1)


def find_best_threshold(objective: np.ndarray) -> float:
    """The one of `THRESHOLDS` that maximises an objective. A tie goes to the middle one."""
    best = np.flatnonzero(objective == objective.max())
    return float(THRESHOLDS[best[len(best) // 2]])


@dataclass(frozen=True, eq=False)
class _RepeatedDetections(DetectionTable):
    """A row for each class that a detection counts for. `deepest` is true for the lowest one."""

    deepest: np.ndarray


@dataclass(frozen=True, eq=False)
class TreeMatcher:
    """Matches detections that are labelled with any tree node to the ground truth.

    A detection counts for the class of its label, and for that label's ancestors.

    Attributes:
        relations: Between the tree's nodes and the evaluated classes.
        labels: The name and the index of each evaluated class that metrics are reported for.
    """

    ground_truth: GroundTruth
    protocol: Protocol
    tree: WordTree
    relations: Relations
    labels: dict[str, int]

    @cached_property
    def _classes_of(self) -> list[list[int]]:
        """For each node, the reported classes that it counts for, from the top down."""
        reported = set(self.labels.values())
        pairs = zip(self.relations.ancestors, self.relations.same, strict=True)
        return [[n for n in (*ancestors, *same) if n in reported] for ancestors, same in pairs]

    def match(self, detections: DetectionTable) -> Matches:
        rows, classes = explode_rows(detections.labels, self._classes_of)
        deepest = np.array([classes[-1] if classes else -1 for classes in self._classes_of])
        repeated = _RepeatedDetections(
            detections.image_indices[rows],
            detections.corners[rows],
            classes,
            detections.scores[rows],
            classes == deepest[detections.labels[rows]],
        )
        return Matches(repeated, self.ground_truth, self.protocol)

    def compute_operating_point(
        self, detections: DetectionTable, thresholds: dict[str, float | None]
    ) -> OperatingPoint:
        """The metrics of detections that have already passed these confidence thresholds."""
        matches = self.match(detections)
        per_class, mistakes = {}, np.zeros(matches.images, int)
        for name, label in self.labels.items():
            rows = matches.detection_rows[label]
            detected, correct, boxes = (
                np.bincount(image_indices, minlength=matches.images)
                for image_indices in (
                    matches.detections.image_indices[rows],
                    matches.detections.image_indices[rows[matches.true_positive[rows]]],
                    matches.positives.image_indices[matches.positive_rows[label]],
                )
            )
            mistakes += detected + boxes - 2 * correct
            count_errors = (detected - boxes)[self.ground_truth.covered[:, label]]
            per_class[name] = ClassCounts(
                precision=float(correct.sum() / max(1, len(rows))),
                recall=float(correct.sum() / boxes.sum()),
                count_error=float(abs(count_errors).mean()),
                count_bias=float(count_errors.mean()),
                detections=len(rows),
                score=thresholds[name],
            )
        pairs = zip(self._classes_of, self.relations.descendants, strict=True)
        too_coarse = np.array([bool(below and not classes) for classes, below in pairs])
        undecided = detections[too_coarse[detections.labels]]
        confusion, coarser = self._compute_confusion(matches.detections, undecided)
        return OperatingPoint(per_class, confusion, coarser, mistakes, matches, undecided)

    def _compute_confusion(
        self, detections: DetectionTable, undecided: DetectionTable
    ) -> tuple[np.ndarray, np.ndarray]:
        """`OperatingPoint.confusion` and `.coarser`. Here boxes are matched whatever the class."""
        assert isinstance(detections, _RepeatedDetections)
        detections, count = detections[detections.deepest], len(self.labels)
        class_columns = np.full(self.ground_truth.covered.shape[1], -1)
        class_columns[list(self.labels.values())] = range(count)
        boxes = self.ground_truth.boxes
        boxes = boxes[
            self.ground_truth.is_direct & ~boxes.difficult & (class_columns[boxes.labels] >= 0)
        ]
        matched = find_greedy_matches(
            replace(detections, labels=np.zeros_like(detections.labels)),
            replace(boxes, labels=np.zeros_like(boxes.labels)),
        )
        missed = boxes[np.delete(np.arange(len(boxes)), matched[matched >= 0])]
        confusion = np.zeros((count + 1, count + 1), int)
        rows = np.append(class_columns[boxes.labels], count)[matched]
        np.add.at(confusion, (rows, class_columns[detections.labels]), 1)
        np.add.at(confusion, (class_columns[missed.labels], count), 1)
        coarser = find_greedy_matches(
            repeat_for_classes(undecided, self.relations.descendants), missed
        )
        return confusion, np.bincount(
            class_columns[missed.labels[coarser[coarser >= 0]]], minlength=count
        )
