"""Box geometry. A box is (x0, y0, x1, y1) in continuous pixel coordinates.

Functions that take `xp` serve both NumPy arrays and, with `keras.ops`, tensors.
"""

from typing import Any

import cv2
import numpy as np

Array = Any
"""A NumPy array or a backend tensor."""

EPSILON = 1e-9
FLOAT16_TINY = 2**-14
"""The smallest normal float16: the epsilon of code that exports trace, as less may round to 0."""
MIN_BOXES_FOR_GRID_NMS = 3000  # boxes; about where the two forms take as long (benchmarks/tiles.py)
MAX_CELLS_ACROSS = 1000


def get_box_sizes(boxes: Array) -> Array:
    """(..., 4) boxes to (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centres(boxes: Array) -> Array:
    """(..., 4) boxes to (..., 2) centres."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def from_centres(centre: Array, size: Array, xp: Any = np) -> Array:
    """(..., 2) centres and sizes to (..., 4) boxes."""
    half = size / 2
    return xp.concatenate([centre - half, centre + half], axis=-1)


def compute_box_areas(boxes: Array) -> Array:
    size = get_box_sizes(boxes)
    return size[..., 0] * size[..., 1]


def _compute_intersection_area(first: Array, second: Array, xp: Any) -> Array:
    if xp is np:  # broadcasting along a last axis of two is several times slower
        width, height = (
            np.minimum(first[..., n + 2], second[..., n + 2])
            - np.maximum(first[..., n], second[..., n])
            for n in (0, 1)
        )
        return np.maximum(width, 0.0) * np.maximum(height, 0.0)
    low = xp.maximum(first[..., :2], second[..., :2])
    high = xp.minimum(first[..., 2:], second[..., 2:])
    overlap = xp.maximum(high - low, 0.0)
    return overlap[..., 0] * overlap[..., 1]


def iou(first: Array, second: Array, xp: Any = np) -> Array:
    """Intersection over union of (..., 4) boxes, broadcast against each other."""
    shared = _compute_intersection_area(first, second, xp)
    return shared / xp.maximum(
        compute_box_areas(first) + compute_box_areas(second) - shared, EPSILON
    )


def compute_ioa(boxes: Array, regions: Array) -> Array:
    """The fraction of each of (..., 4) boxes that lies in a region, broadcast likewise."""
    shared = _compute_intersection_area(boxes, regions, np)
    return shared / np.maximum(compute_box_areas(boxes), EPSILON)


def compute_shape_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU of (n, 2) and (m, 2) sizes placed on one centre, as (n, m)."""
    shared = np.minimum(first[:, None], second[None]).prod(axis=-1)
    return shared / (first.prod(axis=-1)[:, None] + second.prod(axis=-1) - shared)


def clip_boxes(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Cut (n, 4) boxes to an image of this (width, height)."""
    return np.minimum(np.maximum(boxes, 0), np.array(size * 2, boxes.dtype))


def nms(boxes: np.ndarray, scores: Array, groups: np.ndarray, threshold: float) -> np.ndarray:
    """Greedy non-maximum suppression within each group. Returns indices, best score first.

    A box is dropped if its IoU with a kept box of its group is above `threshold`. Of equal scores,
    the first is kept.
    """
    order = np.argsort(-scores, kind="stable")
    if threshold >= 1:
        return order
    kept, groups = np.zeros(len(order), bool), groups[order]
    for group in np.unique(groups):
        members = order[groups == group]
        suppress = (
            _suppress_nearby if len(members) >= MIN_BOXES_FOR_GRID_NMS else _suppress_all_pairs
        )
        kept[members[suppress(boxes[members].astype(np.float64), threshold)]] = True
    return order[kept[order]]


def _suppress_all_pairs(boxes: np.ndarray, threshold: float) -> np.ndarray:
    """The indices that NMS keeps of (n, 4) boxes, which are sorted best first."""
    rectangles: Array = np.concatenate([boxes[:, :2], get_box_sizes(boxes)], axis=1)
    ranks: Array = np.arange(len(boxes), 0, -1, dtype=np.float32)
    return np.asarray(cv2.dnn.NMSBoxes(rectangles, ranks, 0.0, threshold), np.intp)


def _suppress_nearby(boxes: np.ndarray, threshold: float) -> np.ndarray:
    """The same, in a time that grows with an image's area and not with its square.

    Boxes are binned by their centres, and a kept box is compared only with those in nearby bins.
    """
    middle, size = get_box_centres(boxes), get_box_sizes(boxes)
    middle -= middle.min(axis=0)
    # Along each axis, boxes with an IoU above t share over t of the longer one's side.
    longest = np.minimum(size / max(threshold, EPSILON), size.max(axis=0))
    reach = np.maximum((size + longest) / 2 - threshold * longest, (1 - threshold) * size)
    cell = np.maximum(np.median(reach, axis=0), (middle.max(axis=0) + 1) / MAX_CELLS_ACROSS)
    cell_indices = (middle // cell).astype(np.intp)
    columns, rows = cell_indices.max(axis=0) + 1
    bins = cell_indices[:, 1] * columns + cell_indices[:, 0]
    by_bin = np.argsort(bins, kind="stable")
    starts = np.searchsorted(bins[by_bin], np.arange(columns * rows + 1)).tolist()
    windows = np.hstack([(middle - reach) // cell, (middle + reach) // cell + 1])
    windows = windows.clip(0, [columns, rows] * 2).astype(np.intp)

    waiting, kept = np.ones(len(boxes), bool), []
    for best in range(len(boxes)):
        if not waiting[best]:
            continue
        kept.append(best)
        waiting[best] = False
        left, top, right, bottom = windows[best].tolist()
        lines = range(top * columns, bottom * columns, columns)
        near = np.concatenate([by_bin[starts[n + left] : starts[n + right]] for n in lines])
        if len(near := near[waiting[near]]):
            waiting[near[iou(boxes[best], boxes[near]) > threshold]] = False
    return np.array(kept, np.intp)
