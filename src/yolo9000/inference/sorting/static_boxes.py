"""Finding the boxes that recur with the same position and pixels for hours, like a rock's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from yolo9000.boxes import iou
from yolo9000.data.head_configs import SortingRule
from yolo9000.inference.sorting.photos import Photo
from yolo9000.inference.sorting.thumbnails import correlate_region, decode_thumbnail


@dataclass(eq=False)
class _Cluster:
    """Matching boxes. It keeps only the latest one, so it follows a slow change of light."""

    index: int
    xyxy: np.ndarray
    pixels: np.ndarray
    start: datetime
    end: datetime
    last_burst: int
    burst_count: int = 1

    def extend(self, other: "_Cluster") -> None:
        self.burst_count += self.last_burst != other.last_burst
        self.xyxy, self.pixels, self.last_burst = other.xyxy, other.pixels, other.last_burst
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)

    def is_static(self, rule: SortingRule) -> bool:
        seconds = (self.end - self.start).total_seconds()
        return self.burst_count >= rule.static_bursts and seconds >= rule.static_seconds


def find_static_boxes(bursts: Iterable[Sequence[Photo]], rule: SortingRule) -> np.ndarray:
    """A mask over all boxes of all photos in order. The bursts are sorted by camera and time.

    Since pixels are compared too, a cluster may span cameras, as a logo does.
    """
    active: list[_Cluster] = []
    cluster_indices, is_static = [], [False]  # cluster 0 has the boxes of photos without a time
    for burst_index, burst in enumerate(bursts):
        active = [c for c in active if burst_index - c.last_burst <= rule.static_window]
        for photo in burst:
            if not (photo.boxes and (time := photo.time)):
                cluster_indices += [0] * len(photo.boxes)
                continue
            pixels = decode_thumbnail(photo.thumbnail)
            for box in photo.boxes:
                cluster = _Cluster(len(is_static), box.xyxy, pixels, time, time, burst_index)
                if match := _find_match(active, cluster, rule):
                    match.extend(cluster)
                    is_static[match.index] = match.is_static(rule)
                else:
                    active.append(cluster)
                    is_static.append(cluster.is_static(rule))
                cluster_indices.append((match or cluster).index)
    return np.array(is_static)[cluster_indices]


def _find_match(clusters: list[_Cluster], new: _Cluster, rule: SortingRule) -> _Cluster | None:
    """The oldest cluster that the new box matches."""
    overlaps = iou(np.reshape([cluster.xyxy for cluster in clusters], (-1, 4)), new.xyxy)
    for cluster in (clusters[index] for index in np.flatnonzero(overlaps >= rule.static_iou)):
        if correlate_region(cluster.pixels, new.pixels, new.xyxy) >= rule.static_correlation:
            return cluster
    return None
