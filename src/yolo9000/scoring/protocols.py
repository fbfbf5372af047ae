"""Matching detections to ground-truth boxes, by the rules of Pascal VOC, COCO and Open Images.

Every function here takes detections that are sorted by falling confidence, and matches them only
within one image and one class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from yolo9000.arrays import Table, concatenate_ranges, repeat_indices
from yolo9000.boxes import compute_ioa, iou
from yolo9000.data.sample import Boxes
from yolo9000.errors import InputError, format_list

IOU_THRESHOLD = 0.5
COCO_MAX_DETECTIONS = 100  # of one class in one image
PAIR_CHUNK_SIZE = 2**20  # bounds the memory that crowded images take


@dataclass(frozen=True, eq=False)
class DetectionTable(Table):
    """The n detections of a whole split: each one's image, (n, 4) corners, class and confidence."""

    image_indices: np.ndarray
    corners: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class ReportedDetections(DetectionTable):
    """What plain `detect` reports at a low confidence threshold.

    The labels are tree nodes, and each image's most confident detection comes first.

    Attributes:
        leaves: The most likely leaf of each detection, whose confidence threshold applies to it.
    """

    leaves: np.ndarray

    def filter_by_threshold(self, thresholds: np.ndarray) -> Self:
        """The detections that are above the (nodes,) confidence thresholds."""
        return self[self.scores > thresholds[self.leaves]]


class Outcomes(NamedTuple):
    """Two (detections,) masks. A detection that is not counted is neither true nor false."""

    true_positive: np.ndarray
    counted: np.ndarray


@dataclass(frozen=True)
class Protocol:
    """The evaluation rules of one benchmark.

    Attributes:
        match: Matches detections to ground-truth boxes at an IoU threshold of 0.5 or more.
        recall_points: How many recalls the precision is averaged at; None takes the whole area.
        groups_count: Whether a crowd is one object to detect, and not just a region to ignore.
        max_detections: How many detections of one class in one image `match` counts.
    """

    title: str
    match: Callable[[DetectionTable, Boxes, float], Outcomes]
    recall_points: int | None = None
    groups_count: bool = False
    max_detections: int | None = None

    def compute_positive_mask(self, boxes: Boxes) -> np.ndarray:
        """(boxes,) true for the ground-truth boxes that count towards recall."""
        return np.asarray(~boxes.difficult | (boxes.crowd & self.groups_count))


def _match_voc(detections: DetectionTable, boxes: Boxes, min_iou: float) -> Outcomes:
    """An unmatched detection that lies inside a crowd is not counted."""
    true_positive, counted = _match_single_objects(detections, boxes, min_iou)
    in_crowd = _make_mask(
        len(detections), _find_best_overlaps(detections, boxes[boxes.crowd], min_iou)[0]
    )
    return Outcomes(true_positive, counted & (true_positive | ~in_crowd))


def _match_coco(detections: DetectionTable, boxes: Boxes, min_iou: float) -> Outcomes:
    within_limit = rank_within_images(detections) < COCO_MAX_DETECTIONS
    matched = find_greedy_matches(detections, boxes, min_iou)
    true_positive = within_limit & np.append(~boxes.difficult, False)[matched]
    return Outcomes(true_positive, within_limit & (true_positive | (matched < 0)))


def _match_open_images(detections: DetectionTable, boxes: Boxes, min_iou: float) -> Outcomes:
    """Of the unmatched detections inside a group, only the most confident is counted, as true."""
    true_positive, counted = _match_single_objects(detections, boxes, min_iou)
    unmatched = np.flatnonzero(counted & ~true_positive)
    rows, groups = _find_best_overlaps(detections[unmatched], boxes[boxes.crowd], min_iou)
    best = unmatched[rows[_find_first_occurrences(groups)]]
    counted[unmatched[rows]] = False
    true_positive[best] = counted[best] = True
    return Outcomes(true_positive, counted)


PROTOCOLS = {
    "voc": Protocol("VOC all-point AP", _match_voc),
    "voc07": Protocol("VOC 2007 11-point AP", _match_voc, recall_points=11),
    "coco": Protocol("COCO AP", _match_coco, recall_points=101, max_detections=COCO_MAX_DETECTIONS),
    "openimages": Protocol("Open Images challenge AP", _match_open_images, groups_count=True),
}


def get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"protocol is {name!r}. Give one of {format_list(PROTOCOLS)}.")
    return PROTOCOLS[name]


def _match_single_objects(detections: DetectionTable, boxes: Boxes, min_iou: float) -> Outcomes:
    """VOC's rule: a detection can match only the ground-truth box that it overlaps most.

    If a more confident detection has already matched that box, it is a false positive.
    """
    boxes = boxes[~boxes.crowd]
    rows, columns = _find_best_overlaps(detections, boxes, min_iou)
    counted = ~_make_mask(len(detections), rows[boxes.difficult[columns]])
    return Outcomes(
        _make_mask(len(detections), rows[_find_first_occurrences(columns)]) & counted, counted
    )


def find_greedy_matches(
    detections: DetectionTable, boxes: Boxes, min_iou: float = IOU_THRESHOLD
) -> np.ndarray:
    """(detections,) the ground-truth box that each matches by COCO's rule, or -1."""
    ignored = boxes.difficult[:, None]
    rows, matched = match_greedily(detections, boxes, np.array([min_iou]), ignored)
    matches = np.full(len(detections), -1)
    matches[rows] = matched[:, 0, 0]
    return matches


def match_greedily(
    detections: DetectionTable, boxes: Boxes, iou_thresholds: np.ndarray, ignored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """COCO's rule: each detection in turn matches the unmatched box that it overlaps most.

    A difficult box is treated as a crowd, which any number of detections may match.

    Args:
        iou_thresholds: (t,) thresholds, each of which is matched separately.
        ignored: (boxes, s) for each of s size ranges, true for the boxes that a detection matches
            only if it can match no other.

    Returns:
        The (m,) detections that overlap any box, and (m, s, t) the box that each matches, or -1.
    """
    rows, columns, overlaps = _find_overlapping_pairs(detections, boxes, boxes.difficult)
    # Sorted from worst to best, so that a pair's index is its priority. The later box wins a tie.
    order = np.lexsort((columns, overlaps, rows))
    rows, columns, overlaps = rows[order], columns[order], overlaps[order]
    overlapping, starts, counts = np.unique(rows, return_index=True, return_counts=True)
    matched = np.full((len(overlapping), ignored.shape[1], len(iou_thresholds)), -1, np.int32)
    free = np.ones((len(boxes), *matched.shape[1:]), bool)
    ranks = rank_within_images(detections[overlapping])
    for rank in range(ranks.max(initial=-1) + 1):  # all images and classes at once
        members = np.flatnonzero(ranks == rank)
        pairs = concatenate_ranges(starts[members], counts[members])
        priorities = (pairs[:, None] + len(rows) * ~ignored[columns[pairs]])[..., None]
        usable = free[columns[pairs]] & (overlaps[pairs, None, None] >= iou_thresholds)
        firsts = np.cumsum(counts[members]) - counts[members]
        best = np.maximum.reduceat(np.where(usable, priorities, -1), firsts)
        matched[members] = chosen = np.where(best >= 0, columns[best % len(rows)], -1)
        where = np.nonzero((chosen >= 0) & ~boxes.difficult[chosen])
        free[chosen[where], where[1], where[2]] = False
    return overlapping, matched


def rank_within_images(detections: DetectionTable) -> np.ndarray:
    """(detections,) the rank of each, from 0, among those of the same image and class."""
    order = np.argsort(keys := _encode_image_and_class(detections), kind="stable")
    ranks = np.empty(len(detections), int)
    ranks[order] = np.arange(len(detections)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _find_best_overlaps(
    detections: DetectionTable, boxes: Boxes, min_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """The detections that reach `min_iou`, and the box that each overlaps most."""
    rows, columns, overlaps = _find_overlapping_pairs(detections, boxes, boxes.crowd)
    best = _find_first_occurrences(rows)
    best = best[overlaps[best] >= min_iou]
    return rows[best], columns[best]


def find_overlapping(detections: DetectionTable, boxes: Boxes) -> np.ndarray:
    """(detections,) true for all that any protocol could match, at an IoU of 0.5 or more."""
    rows = _find_overlapping_pairs(detections, boxes, boxes.crowd | boxes.difficult)[0]
    return _make_mask(len(detections), rows)


def _find_overlapping_pairs(
    detections: DetectionTable, boxes: Boxes, regions: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The detection, the box and the overlap of each pair that reaches the IoU threshold.

    Pairs are sorted by detection, then by falling overlap. The overlap is the IoU, except where
    (boxes,) `regions` is true, as for a crowd: there it is the fraction of the detection inside.
    """
    order = np.argsort(keys := _encode_image_and_class(boxes), kind="stable")
    detection_keys = _encode_image_and_class(detections)
    starts, ends = (
        np.searchsorted(keys[order], detection_keys, side) for side in ("left", "right")
    )
    counts = ends - starts
    cuts = np.flatnonzero(np.diff(np.cumsum(counts) // PAIR_CHUNK_SIZE)) + 1
    parts = []
    for members in np.split(np.arange(len(detections)), cuts):
        rows = members[repeat_indices(counts[members])]
        columns = order[concatenate_ranges(starts[members], counts[members])]
        detected, labelled = detections.corners[rows], boxes.corners[columns]
        overlaps, inside = iou(detected, labelled), regions[columns]
        overlaps[inside] = compute_ioa(detected[inside], labelled[inside])
        kept = np.flatnonzero(overlaps >= IOU_THRESHOLD)
        kept = kept[np.lexsort((-overlaps[kept], rows[kept]))]
        parts.append((rows[kept], columns[kept], overlaps[kept]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _encode_image_and_class(table: DetectionTable | Boxes) -> np.ndarray:
    return table.image_indices.astype(np.int64) << 32 | table.labels


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_index=True)[1]


def _make_mask(length: int, rows: np.ndarray) -> np.ndarray:
    mask = np.zeros(length, bool)
    mask[rows] = True
    return mask
