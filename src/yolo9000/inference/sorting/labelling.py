"""Choosing each photo's label from the evidence of its whole burst."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from yolo9000.data.bursts import group_bursts
from yolo9000.data.head_configs import SortingRule
from yolo9000.errors import check_fractions
from yolo9000.inference.sorting.categories import can_move
from yolo9000.inference.sorting.photos import (
    EMPTY,
    UNCERTAIN,
    Box,
    Photo,
    PhotoTable,
    create_photo,
)
from yolo9000.inference.sorting.preference import ClassPreference
from yolo9000.inference.sorting.static_boxes import find_static_boxes
from yolo9000.inference.sorting.thumbnails import measure_motion
from yolo9000.inference.streaming import Result

_SPECIFICITY_OPTIONS = {"tree_threshold", "accuracy", "leaf", "depth", "classes"}


class PhotoLabeller:
    """Takes the results of a stream with `weak_score=rule.empty_score`, and then labels them.

    Args:
        detector: A `Detector`, or an `Ensemble`, whose first model has the rule.
        options: The stream's options. One that sets how specific labels are is kept to.
        empty_score: Replaces the rule's.
        use_directories: Whether photos in different directories are from different cameras.
    """

    def __init__(
        self,
        detector: Any,
        options: Collection[str] = (),
        empty_score: float | None = None,
        use_directories: bool = True,
    ) -> None:
        check_fractions(empty_score=empty_score)
        spec = getattr(detector, "detectors", [detector])[0].spec
        self.rule: SortingRule = spec.sorting
        if empty_score is not None:
            self.rule = structs.replace(self.rule, empty_score=empty_score)
        is_default = _SPECIFICITY_OPTIONS.isdisjoint(options) and hasattr(detector, "spec")
        self._preference = ClassPreference(spec) if is_default else None
        self._use_directories, self._table = use_directories, PhotoTable()

    def add(self, result: Result) -> None:
        if self._preference and result.detections is not None:
            result = replace(result, detections=self._preference.apply(result.detections))
        directory = os.path.dirname(result.source) if self._use_directories else ""  # noqa: PTH120
        self._table.append(create_photo(result), directory)

    def label_photos(self) -> PhotoTable:
        """Call this once, after the last `add`."""
        all_bursts = (photos for _, photos in self.iterate_bursts())
        is_static = iter(find_static_boxes(all_bursts, self.rule))
        for rows, photos in self.iterate_bursts():
            static = {box for photo in photos for box in photo.boxes if next(is_static)}
            for row, photo in zip(rows, label_burst(photos, static, self.rule), strict=True):
                self._table.update(row, replace(photo, thumbnail=b""))
        return self._table

    def iterate_bursts(self) -> Iterator[tuple[Sequence[int], Sequence[Photo]]]:
        """The row numbers and the photos of each burst."""
        entries = self._table.iterate_by_camera()
        for burst in group_bursts(entries, lambda e: (e[1], e[2].time), self.rule.bursts):
            rows, _, photos = zip(*burst, strict=True)
            yield rows, photos

    def __enter__(self) -> "PhotoLabeller":
        return self

    def __exit__(self, *_: Any) -> None:
        self._table.close()


def label_burst(photos: Sequence[Photo], static: set[Box], rule: SortingRule) -> Sequence[Photo]:
    """The photos with their labels, and without the `static` boxes."""
    if photos[0].error:  # it has no time, so it is alone
        return photos
    # A static box may be an animal at rest, so a very confident one remains as a weak one.
    photos = [
        replace(
            photo,
            boxes=tuple(
                replace(box, is_confident=False) if box in static else box
                for box in photo.boxes
                if box not in static or (_can_move(box) and box.score >= rule.resting_score)
            ),
        )
        for photo in photos
    ]
    subjects = list(map(_find_subject, photos))
    if any(subjects):
        return [_assign_class(*pair, subjects, rule) for pair in zip(photos, subjects, strict=True)]
    score = max((box.score for photo in photos for box in photo.boxes), default=0.0)
    thumbnails = [photo.thumbnail for photo in photos]
    if is_uncertain(score, lambda: measure_motion(thumbnails), len(photos), rule):
        return [replace(photo, label=UNCERTAIN, confidence=score, count=0) for photo in photos]
    return [replace(photo, label=EMPTY, confidence=1 - score, count=0) for photo in photos]


def is_uncertain(
    score: float, get_motion: Callable[[], float], photo_count: int, rule: SortingRule
) -> bool:
    """For a burst with no confident box. Where several photos show no motion, a box counts less.

    Motion is slow to measure, so it is asked for only if the score does not decide.
    """
    factor = rule.still_factor if photo_count > 1 else 1
    return score > rule.empty_score * factor or get_motion() > rule.empty_motion


def _can_move(box: Box) -> bool:
    return can_move(box.top_label)


def _find_subject(photo: Photo) -> Box | None:
    """The best confident box. One that can move comes before any other, such as a tree's."""
    confident = (box for box in photo.boxes if box.is_confident)
    return max(confident, key=lambda box: (_can_move(box), box.score), default=None)


def _assign_class(
    photo: Photo, own: Box | None, subjects: Sequence[Box | None], rule: SortingRule
) -> Photo:
    """Go down the tree by the subjects' votes. A subject abstains below its own label."""
    voters = [box for box in subjects if box]
    voters = list(filter(_can_move, voters)) or voters
    path: list[str] = []
    while deeper := [box for box in voters if len(box.path) > len(path)]:
        votes: Any = Counter()
        for box in deeper:
            label, confidence = box.path[len(path)]
            votes[label] += confidence * (rule.own_vote_weight if box is own else 1)
        ((winner, _),) = votes.most_common(1)
        voters = [box for box in deeper if box.path[len(path)][0] == winner]
        path.append(winner)
    confidence = max(box.path[-1][1] for box in voters)
    count = sum(box.is_confident and box.top_label == path[0] for box in photo.boxes)
    return replace(photo, label=path[-1], confidence=confidence, count=count, path=tuple(path))
