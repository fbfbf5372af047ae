"""Reusing the crop network's outputs for an object over the frames of a video."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from yolo9000.boxes import iou
from yolo9000.data.images import resize_image

MIN_IOU = 0.4  # of an object's boxes in consecutive frames
MAX_COLOUR_CHANGE = 24  # levels, on average over a thumbnail; more is another object or a cut
THUMBNAIL_SIZE = (3, 3)
CLASSIFIED_AGES = (0, 2, 8)  # frames since an object appeared
REFRESH_INTERVAL, TIMEOUT = 100, 5  # frames

RunNetwork = Callable[[np.ndarray], Sequence[np.ndarray]]


@dataclass
class _Entry:
    """`outputs` are the means over the `run_count` frames in which the network ran on it."""

    box: np.ndarray
    thumbnail: np.ndarray
    outputs: list[np.ndarray]
    run_count: int = 0
    age: int = 0
    missing_frames: int = 0


class CropCache:
    """Classifies each object a few times, and averages the results. Give it frames in order."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def classify(self, boxes: np.ndarray, crops: np.ndarray, run: RunNetwork) -> list[np.ndarray]:
        """The network's outputs for one frame's n > 0 crops, which it runs on only if it must."""
        unmatched = self._entries
        entries = [
            self._match(box, crop, unmatched) for box, crop in zip(boxes, crops, strict=True)
        ]
        due = [
            index
            for index, entry in enumerate(entries)
            if entry.age in CLASSIFIED_AGES or entry.age % REFRESH_INTERVAL == 0
        ]
        for index, *outputs in zip(due, *(run(crops[due]) if due else ()), strict=True):
            entry = entries[index]
            entry.run_count = min(entry.run_count + 1, len(CLASSIFIED_AGES))
            pairs = zip(entry.outputs or outputs, outputs, strict=True)
            entry.outputs = [mean + (new - mean) / entry.run_count for mean, new in pairs]
        for entry in unmatched:
            entry.missing_frames += 1
        self._entries = entries + [entry for entry in unmatched if entry.missing_frames < TIMEOUT]
        return list(map(np.stack, zip(*(entry.outputs for entry in entries), strict=True)))

    @staticmethod
    def _match(box: np.ndarray, crop: np.ndarray, unmatched: list[_Entry]) -> _Entry:
        """The box's entry, which is removed from `unmatched`, or else a new one."""
        thumbnail = resize_image(crop, THUMBNAIL_SIZE).astype(np.float32)
        overlaps = [
            iou(entry.box, box) * (abs(entry.thumbnail - thumbnail).mean() < MAX_COLOUR_CHANGE)
            for entry in unmatched
        ]
        if max(overlaps, default=0) < MIN_IOU:
            return _Entry(box, thumbnail, [])
        entry = unmatched.pop(int(np.argmax(overlaps)))
        entry.box, entry.thumbnail, entry.missing_frames = box, thumbnail, 0
        entry.age += 1
        return entry
