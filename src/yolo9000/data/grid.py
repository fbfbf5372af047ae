"""Anchors: where they lie, how box outputs are decoded, and how their shapes are fitted to data.

These are "Direct location prediction" and "Dimension Clusters" in section 2 of the paper. Each cell
of a scale has one anchor of each of that scale's shapes, and each anchor predicts one box.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from yolo9000.boxes import (
    EPSILON,
    Array,
    compute_shape_iou,
    from_centres,
    get_box_centres,
    get_box_sizes,
)
from yolo9000.data.images import Size

MAX_LOG_SIZE = 10.0  # keeps exp() finite on the outputs of an untrained network
CENTRE_UNIT = 0.25  # the unit of a relative centre offset, as a fraction of the box's size

# For k-means.
MAX_BOXES = 5000  # more do not move the clusters
RESTARTS = 4
MAX_ITERATIONS = 30
MAX_ANCHORS = 9
GOOD_MEAN_IOU = 0.7  # the paper's nine clusters reach 0.67 on VOC
MIN_CELLS_ACROSS = 3.0  # an anchor goes on a scale where it spans at least this many cells

Coding = Literal["log", "squared", "relative"]


@dataclass(frozen=True)
class Scale:
    """One feature map that a detector predicts from.

    Attributes:
        stride: The input pixels for each cell.
        anchors: The (width, height) of each anchor in a cell, in input pixels.
        centre_range: If given, it overrides the grid's on this scale.
    """

    stride: int
    anchors: tuple[tuple[float, float], ...]
    centre_range: float | None = None


@dataclass(frozen=True)
class Grid:
    """All the anchors, ordered by scale, row, column and shape, and their box coding.

    Attributes:
        scales: One for each feature map.
        centre_range: The width, in cells, of the range in which an anchor can predict a centre.
            At 1, as in YOLOv2, the centre always lies in the anchor's own cell.
        coding: How an output t scales the anchor: by exp(t) for "log", as in YOLOv2, or by
            (2 sigmoid(t))^2 for "squared", as in Darknet's `new_coords`. "relative" is like "log",
            but the centre's offset is in units of the box's size, so that any cell of a large
            object can predict its centre.
    """

    scales: tuple[Scale, ...]
    centre_range: float = 1.0
    coding: Coding = "log"

    @classmethod
    def anchor_free(cls, strides: tuple[int, ...]) -> "Grid":
        """A grid that predicts one box in each cell. Its square anchors are only units of size."""
        scales = tuple(Scale(stride, ((stride * 4.0,) * 2,)) for stride in strides)
        return cls(scales, coding="relative")

    def counts(self, size: Size) -> list[int]:
        """The number of anchors on each scale, for an input of this (width, height)."""
        return [size[0] * size[1] // s.stride**2 * len(s.anchors) for s in self.scales]

    def starts(self, size: Size) -> list[int]:
        """The index of each scale's first anchor."""
        return [0, *accumulate(self.counts(size))][:-1]

    @property
    def is_anchor_free(self) -> bool:
        return self.coding == "relative"

    @property
    def centre_ranges(self) -> list[float]:
        """The centre range of each scale."""
        return [scale.centre_range or self.centre_range for scale in self.scales]

    def priors(self, size: Size) -> np.ndarray:
        """(anchors, 6): each one's cell column and row, width, height, stride and centre range."""
        return _compute_priors(self, size)

    def offsets(self, raw: Array, priors: Array, xp: Any = np) -> Array:
        """The (..., 2) predicted centres, in cells from the corner of the anchor's cell."""
        if self.coding == "relative":
            cells_across = self._decode_sizes(raw, priors, xp) / priors[..., 4:5]
            return 0.5 + raw[..., :2] * CENTRE_UNIT * cells_across
        return 0.5 + xp.tanh(raw[..., :2] / 2) * (priors[..., 5:] / 2)  # a stretched sigmoid

    def log_sizes(self, raw: Array, xp: Any = np) -> Array:
        """The (..., 2) logarithms of the predicted width and height over the anchor's."""
        if self.coding == "squared":
            return 2 * (math.log(2) - xp.logaddexp(0.0 * raw[..., 2:4], -raw[..., 2:4]))
        return raw[..., 2:4]

    def _decode_sizes(self, raw: Array, priors: Array, xp: Any) -> Array:
        return priors[..., 2:4] * xp.exp(xp.minimum(self.log_sizes(raw, xp), MAX_LOG_SIZE))

    def decode(self, raw: Array, priors: Array, xp: Any = np) -> Array:
        """(..., 4 or more) outputs and their (..., 6) priors to (..., 4) boxes in input pixels."""
        centre = (priors[..., :2] + self.offsets(raw, priors, xp)) * priors[..., 4:5]
        return from_centres(centre, self._decode_sizes(raw, priors, xp), xp)

    @staticmethod
    def encode(boxes: Array, priors: Array, xp: Any = np) -> tuple[Array, Array]:
        """The (..., 2) offsets and (..., 2) log sizes that decode to these boxes."""
        offsets = get_box_centres(boxes) / priors[..., 4:5] - priors[..., :2]
        return offsets, xp.log(get_box_sizes(boxes) / priors[..., 2:4])


def compute_class_logits(features: Array, kernel: Array, bias: Array, xp: Any = np) -> Array:
    """The (n, anchors, classes) logits of the (n, C) features of cells.

    The kernel is (classes, anchors, C), and the bias is (classes, anchors).
    """
    class_count, anchor_count = xp.shape(bias)
    matrix = xp.transpose(xp.reshape(kernel, (-1, features.shape[-1])))
    logits = xp.matmul(features, matrix) + xp.reshape(bias, (-1,))
    return xp.swapaxes(xp.reshape(logits, (-1, class_count, anchor_count)), 1, 2)


def compute_roi_pooling_weights(spans: Array, cells: Array, xp: Any = np) -> Array:
    """The weight of each cell in an average over a box, along one axis of a feature map.

    `spans` is (n, 2) starts and ends, from 0 to 1 across the map. `cells` is 0, 1, 2 and so on, as
    floats. Returns (n, cells), whose rows add up to 1, or to 0 for a span outside the map.
    """
    spans = spans * (cells[-1] + 1)
    inside = xp.maximum(xp.minimum(spans[:, 1:], cells + 1) - xp.maximum(spans[:, :1], cells), 0.0)
    return inside / (xp.sum(inside, axis=1, keepdims=True) + EPSILON)


def fit_anchors(box_sizes: np.ndarray, weights: np.ndarray, count: int | None) -> np.ndarray:
    """Cluster (n, 2) box sizes, with (n,) weights, by k-means with the distance 1 - IoU.

    Returns (count, 2) anchor shapes, smallest first. Without a count, it takes the fewest that fit
    well, as anchors of similar shapes only divide an object's training signal between them.
    """
    rng = np.random.default_rng(0)
    drawn = box_sizes[rng.choice(len(box_sizes), MAX_BOXES, p=weights / weights.sum())]
    for k in [count] if count else range(1, MAX_ANCHORS + 1):
        tries = [_run_k_means(drawn, k, rng) for _ in range(RESTARTS)]
        anchors = max(tries, key=lambda candidate: _compute_mean_iou(drawn, candidate))
        if _compute_mean_iou(drawn, anchors) >= GOOD_MEAN_IOU:
            break
    return anchors[np.argsort(anchors.prod(axis=1))]


def assign_anchors_to_strides(anchors: np.ndarray, strides: tuple[int, ...]) -> tuple[Scale, ...]:
    """Put each anchor on the coarsest of the ascending strides at which it spans a few cells."""
    spans = np.sqrt(anchors.prod(axis=1)) / MIN_CELLS_ACROSS
    stride_indices = np.maximum(np.searchsorted(strides, spans, side="right") - 1, 0)
    return tuple(
        Scale(
            strides[stride_index],
            tuple(map(tuple, anchors[stride_indices == stride_index].round(2).tolist())),
        )
        for stride_index in np.unique(stride_indices)
    )


@lru_cache(maxsize=32)
def _compute_priors(grid: Grid, size: Size) -> np.ndarray:
    tables = []
    for scale, centre_range in zip(grid.scales, grid.centre_ranges, strict=True):
        shape = size[1] // scale.stride, size[0] // scale.stride, len(scale.anchors)
        row, column, anchor = np.indices(shape).reshape(3, -1)
        shared = np.tile([scale.stride, centre_range], (len(row), 1))
        tables.append(np.column_stack([column, row, np.array(scale.anchors)[anchor], shared]))
    return np.concatenate(tables).astype(np.float32)


def _run_k_means(box_sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    anchors = box_sizes[rng.integers(len(box_sizes), size=1)].astype(np.float64)
    while len(anchors) < count:  # k-means++ seeding
        odds = (1 - compute_shape_iou(box_sizes, anchors).max(axis=1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, box_sizes[rng.choice(len(odds), p=odds / odds.sum())]])
    for _ in range(MAX_ITERATIONS):
        nearest = compute_shape_iou(box_sizes, anchors).argmax(axis=1)
        before = anchors.copy()
        for cluster in np.unique(nearest):
            anchors[cluster] = np.median(box_sizes[nearest == cluster], axis=0)
        if np.array_equal(before, anchors):
            break
    return anchors


def _compute_mean_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> float:
    """The mean IoU of boxes with their closest anchor."""
    return float(compute_shape_iou(box_sizes, anchors).max(axis=1).mean())
