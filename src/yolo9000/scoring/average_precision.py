"""Average precision (AP) from matched detections: per class, its interval, and COCO's metrics."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolo9000.boxes import compute_box_areas
from yolo9000.scoring.ground_truth import GroundTruth
from yolo9000.scoring.protocols import (
    COCO_MAX_DETECTIONS,
    IOU_THRESHOLD,
    PROTOCOLS,
    DetectionTable,
    Protocol,
    find_overlapping,
    match_greedily,
    rank_within_images,
)

BOOTSTRAP_RESAMPLES = 200
INTERVAL_PERCENTILES = (2.5, 97.5)
CURVE_RECALLS = np.linspace(0, 1, 101)

COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_RECALL_LIMITS = (1, 10, COCO_MAX_DETECTIONS)
# In square pixels: all boxes, then the small, medium and large ones.
COCO_AREA_RANGES = np.array([(0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10)])


@dataclass(frozen=True)
class ClassAP:
    """One class's AP at IoU 0.5, its number of ground-truth boxes, and its highest recall.

    Attributes:
        ap50_95: The mean of its AP at the IoU thresholds 0.5, 0.55, ..., 0.95.
    """

    ap50: float
    boxes: int
    recall: float
    ap50_95: float


class Matches:
    """Detections that a protocol has matched to the ground truth.

    Attributes:
        submitted: The detections in images that label their class, most confident first.
        detections: Those of them that the protocol counts, in the same order.
        true_positive: (detections,) true for a true positive, and false for a false positive.
        positives: The ground-truth boxes that count towards recall.
        detection_rows, positive_rows: For each class, its rows in those two tables.
        images: The number of images.
    """

    def __init__(
        self, detections: DetectionTable, ground_truth: GroundTruth, protocol: Protocol
    ) -> None:
        self.ground_truth, self.protocol = ground_truth, protocol
        self.images, classes = ground_truth.covered.shape
        rows = np.flatnonzero(ground_truth.covered[detections.image_indices, detections.labels])
        order = np.lexsort((detections.image_indices[rows], -detections.scores[rows]))
        self.submitted = detections[rows[order]]
        true_positive, counted = protocol.match(self.submitted, ground_truth.boxes, IOU_THRESHOLD)
        self.detections, self.true_positive = self.submitted[counted], true_positive[counted]
        self.positives = ground_truth.boxes[protocol.compute_positive_mask(ground_truth.boxes)]
        self.detection_rows = group_rows(self.detections.labels, classes)
        self.positive_rows = group_rows(self.positives.labels, classes)

    @cached_property
    def per_class(self) -> dict[int, ClassAP]:
        """The AP of each class that has ground-truth boxes."""
        results, points = {}, self.protocol.recall_points
        true_positive, counted = self._match_at_all_thresholds()
        class_rows = group_rows(self.submitted.labels, len(self.positive_rows))
        for label, box_count in enumerate(map(len, self.positive_rows)):
            if box_count:
                rows = class_rows[label]
                useful = true_positive[rows].any(axis=1)  # recall changes only at these
                correct = true_positive[rows[useful]].cumsum(axis=0)
                detected = counted[rows].cumsum(axis=0, dtype=np.int32)[useful]
                aps = _average_precision(correct, detected, np.array(box_count), points)
                recall = int(true_positive[rows, 0].sum()) / box_count
                results[label] = ClassAP(float(aps[0]), box_count, recall, float(aps.mean()))
        return results

    def _match_at_all_thresholds(self) -> tuple[np.ndarray, np.ndarray]:
        """The protocol's `Outcomes` for `submitted`, as (detections, IoU thresholds) masks."""
        detections, boxes = self.submitted, self.ground_truth.boxes
        limit = self.protocol.max_detections
        is_counted = (
            rank_within_images(detections) < limit if limit else np.ones(len(detections), bool)
        )
        counted = np.repeat(is_counted[:, None], len(COCO_IOU_THRESHOLDS), axis=1)
        true_positive = np.zeros_like(counted)
        rows = np.flatnonzero(is_counted & find_overlapping(detections, boxes))
        for column, threshold in enumerate(COCO_IOU_THRESHOLDS):
            outcomes = self.protocol.match(detections[rows], boxes, threshold)
            true_positive[rows, column], counted[rows, column] = outcomes
        return true_positive & counted, counted

    def compute_precision_curve(self, label: int) -> np.ndarray:
        """The interpolated precision of a class at each of `CURVE_RECALLS`."""
        correct, detected = self._compute_cumulative_counts(label)
        indices = np.searchsorted(correct / len(self.positive_rows[label]), CURVE_RECALLS)
        return np.append(_interpolate_precision(correct, detected), 0)[indices]

    def compute_interval(self, labels: list[int]) -> tuple[float, float]:
        """A 95% confidence interval on the mean AP of these classes, by resampling the images."""
        rng, chances = np.random.default_rng(0), np.full(self.images, 1 / self.images)
        # (images, resamples): how often each image is drawn, which is the weight of its boxes.
        draws = rng.multinomial(self.images, chances, BOOTSTRAP_RESAMPLES)
        draws = draws.T.astype(np.uint8, order="C")
        totals, classes = np.zeros((2, BOOTSTRAP_RESAMPLES))
        for label in labels:
            boxes = draws[self.positives.image_indices[self.positive_rows[label]]].sum(axis=0)
            classes += boxes > 0
            if len(ends := self._compute_cumulative_counts(label)[1]):
                rows = self.detection_rows[label][: ends[-1]]
                weights = draws[self.detections.image_indices[rows]]
                between = np.add.reduceat(weights, np.append(0, ends[:-1]), dtype=np.int32)
                correct = weights[ends - 1].cumsum(axis=0, dtype=np.int32)
                detected, points = between.cumsum(axis=0), self.protocol.recall_points
                totals += _average_precision(correct, detected, np.maximum(boxes, 1), points)
        low, high = np.percentile(totals[classes > 0] / classes[classes > 0], INTERVAL_PERCENTILES)
        return float(low), float(high)

    def _compute_cumulative_counts(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """At each true positive of a class: the true positives so far, and the detections."""
        detected = np.flatnonzero(self.true_positive[self.detection_rows[label]]) + 1
        return np.arange(1, len(detected) + 1), detected


def compute_coco_metrics(matches: Matches, labels: list[int]) -> dict[str, float | None]:
    """COCO's twelve metrics over these classes, as pycocotools computes them.

    A metric is None if no ground-truth box is in its area range.
    """
    boxes, ranks = matches.ground_truth.boxes, rank_within_images(matches.submitted)
    within_limit = ranks < COCO_MAX_DETECTIONS
    detections, ranks = matches.submitted[within_limit], ranks[within_limit]
    true_positive, counted, ignored = _match_in_area_ranges(detections, matches.ground_truth)

    classes, shape = len(matches.positive_rows), true_positive.shape[1:]
    precision = np.full((classes, *shape), np.nan)
    recall = np.full((classes, len(COCO_RECALL_LIMITS), *shape), np.nan)
    detection_rows, box_rows = (group_rows(table.labels, classes) for table in (detections, boxes))
    for label in labels:
        rows, positives = detection_rows[label], (~ignored[box_rows[label]]).sum(axis=0)
        present, positives = positives > 0, np.maximum(positives, 1)[:, None]
        useful = true_positive[rows].any(axis=(1, 2))  # recall changes only at these
        correct = true_positive[rows[useful]].cumsum(axis=0)
        detected = counted[rows].cumsum(axis=0, dtype=np.int32)[useful]
        ap = _average_precision(correct, detected, positives, PROTOCOLS["coco"].recall_points)
        precision[label, present] = ap[present]
        for index, limit in enumerate(COCO_RECALL_LIMITS):
            recalled = true_positive[rows[ranks[rows] < limit]].sum(axis=0) / positives
            recall[label, index, present] = recalled[present]

    metrics = {"AP": precision[:, 0], "AP50": precision[:, 0, 0], "AP75": precision[:, 0, 5]}
    metrics |= {f"AP{size}": precision[:, n] for n, size in enumerate("sml", start=1)}
    metrics |= {f"AR{limit}": recall[:, n, 0] for n, limit in enumerate(COCO_RECALL_LIMITS)}
    metrics |= {f"AR{size}": recall[:, -1, n] for n, size in enumerate("sml", start=1)}
    return {k: None if np.isnan(v).all() else float(np.nanmean(v)) for k, v in metrics.items()}


def _match_in_area_ranges(
    detections: DetectionTable, ground_truth: GroundTruth
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the true positives, the counted detections, and the ignored ground-truth boxes.

    The first two are (detections, area ranges, IoU thresholds); the last is (boxes, area ranges).
    """
    boxes = ground_truth.boxes
    box_areas = np.where(np.isnan(boxes.areas), compute_box_areas(boxes.corners), boxes.areas)
    ignored = boxes.difficult[:, None] | _is_outside_area_ranges(box_areas)
    # An unmatched detection is a false positive only in the area ranges that it falls in.
    in_range = ~_is_outside_area_ranges(compute_box_areas(detections.corners))
    counted = np.repeat(in_range[..., None], len(COCO_IOU_THRESHOLDS), axis=2)
    true_positive = np.zeros_like(counted)
    rows, matched = match_greedily(detections, boxes, COCO_IOU_THRESHOLDS, ignored)
    area_range = np.arange(len(COCO_AREA_RANGES))[:, None]
    true_positive[rows] = (matched >= 0) & ~ignored[matched, area_range]
    counted[rows] = np.where(matched >= 0, true_positive[rows], counted[rows])
    return true_positive, counted, ignored


def _is_outside_area_ranges(box_areas: np.ndarray) -> np.ndarray:
    """(n,) areas to (n, area ranges), true where an area is outside the range."""
    low, high = COCO_AREA_RANGES.T
    return np.asarray((box_areas[:, None] < low) | (box_areas[:, None] > high))


def _average_precision(
    correct: np.ndarray, detected: np.ndarray, boxes: np.ndarray, recall_points: int | None
) -> np.ndarray:
    """The area under the interpolated precision-recall curve, as (...).

    Args:
        correct, detected: (true positives, ...) the cumulative counts of true positives and of all
            detections, taken at each true positive.
        boxes: (...) the number of ground-truth boxes.
        recall_points: Sample the curve at this many recalls from 0 to 1; None takes all of it.
    """
    recall = correct / boxes
    if recall_points:
        recall = np.searchsorted(np.linspace(0, 1, recall_points), recall, "right") / recall_points
    steps = np.diff(recall, axis=0, prepend=0)
    return np.asarray((steps * _interpolate_precision(correct, detected)).sum(axis=0))


def _interpolate_precision(correct: np.ndarray, detected: np.ndarray) -> np.ndarray:
    """The highest precision at each recall or at any greater one."""
    return np.maximum.accumulate((correct / np.maximum(detected, 1))[::-1])[::-1]


def group_rows(keys: np.ndarray, groups: int) -> list[np.ndarray]:
    """For each key from 0 to `groups - 1`, the rows that have it, in their original order."""
    ends = np.cumsum(np.bincount(keys, minlength=groups))
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])
