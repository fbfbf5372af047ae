"""Label assignment: which anchors are trained on a ground-truth box, or on an image-level label."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from yolo9000.arrays import concatenate_ranges, repeat_indices
from yolo9000.boxes import compute_box_areas, compute_shape_iou, get_box_centres, get_box_sizes
from yolo9000.data.augment import View
from yolo9000.data.grid import Grid
from yolo9000.data.images import Size
from yolo9000.data.sample import Sample
from yolo9000.wordtree import WordTree

LabelRuleName = Literal["ancestor", "paper", "objectness"]

_NEIGHBOURS = np.array([(0, 0), *((x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y)])
_SHAPE_WEIGHT = 1000  # in an anchor's cost, so that its distance only breaks ties
# A scale takes boxes that span this many cells. The finest also takes all smaller boxes, and the
# coarsest all larger ones.
_CELLS_ACROSS = (2.5, 8.0)
_MIN_RADIUS_CELLS = 0.75  # cells; every point is this close to the centre of some cell


@dataclass(frozen=True)
class Matcher:
    """Assigns each ground-truth box the anchor of the closest shape in the cell of its centre.

    If an earlier box already has that anchor, the box is assigned the best anchor that is still
    free. The defaults give one positive sample for each box, as in YOLOv2.

    Attributes:
        reach: Cells whose centre is within this many cells of the box's centre give further
            positive samples, if their anchors are free.
        anchor_iou: With a `reach`, so do other anchor shapes that have this IoU with the box's.
    """

    reach: float = 0.0
    anchor_iou: float = 1.1

    def limit_to_grid(self, grid: Grid) -> "Matcher":
        """A loaded network may not be able to predict a centre outside the anchor's own cell."""
        return replace(self, reach=min(self.reach, 0.4 * min(grid.centre_ranges)))

    def compute_sample_weights(self, box_indices: np.ndarray) -> np.ndarray:
        """The (m,) weights of positive samples, from the box index of each."""
        return np.ones(len(box_indices))

    def __call__(
        self, boxes: np.ndarray, images: np.ndarray, grid: Grid, size: Size
    ) -> tuple[np.ndarray, np.ndarray]:
        """Assign anchors to (n, 4) boxes, given the (n,) indices of their images in a batch.

        Returns the (m,) box index and the (m,) anchor index of each positive sample. Anchors are
        numbered through the whole batch.
        """
        anchors, distance, ious, allowed = self._find_candidates(boxes, grid, size)
        anchors += images[:, None] * sum(grid.counts(size))
        cost = np.where(allowed, (1 - ious) * _SHAPE_WEIGHT + distance, np.inf)
        box_of = _assign_unique_anchors(anchors, cost)

        fits = (ious >= self.anchor_iou) | (ious == ious.max(axis=1, keepdims=True))
        rows, columns = np.nonzero(allowed & fits & (self.reach > 0))
        nearest_first = np.argsort(distance[rows, columns], kind="stable")
        return _deduplicate_anchors(
            np.concatenate([np.fromiter(box_of.values(), int), rows[nearest_first]]),
            np.concatenate([np.fromiter(box_of, int), anchors[rows, columns][nearest_first]]),
        )

    def _find_candidates(self, boxes: np.ndarray, grid: Grid, size: Size) -> list[np.ndarray]:
        """Four (n, candidates) arrays: anchor, distance in cells, shape IoU, and if in reach."""
        parts = []
        for scale, start in zip(grid.scales, grid.starts(size), strict=True):
            shape = np.array(size) // scale.stride
            centre = get_box_centres(boxes)[:, None] / scale.stride
            cells = np.minimum(centre.astype(int), shape - 1) + _NEIGHBOURS
            distance = np.linalg.norm(cells + 0.5 - centre, axis=-1)
            allowed = ((cells >= 0) & (cells < shape)).all(axis=-1) & (distance < self.reach)
            allowed[:, 0] = True
            first_anchors = start + (cells[..., 1] * shape[0] + cells[..., 0]) * len(scale.anchors)
            for number, ious in enumerate(
                compute_shape_iou(np.array(scale.anchors), get_box_sizes(boxes))
            ):
                ious = np.broadcast_to(ious[:, None], distance.shape)
                parts.append((first_anchors + number, distance, ious, allowed))
        return [np.concatenate(column, axis=1) for column in zip(*parts, strict=True)]


@dataclass(frozen=True)
class CentreMatcher:
    """Centre sampling: assigns a box the cells near its centre, on the scales that suit its size.

    It is for anchor-free grids. A cell that is near two boxes goes to the smaller and closer one.

    Attributes:
        radius: How far from the centre those cells may lie, as a fraction of the box's sides.
    """

    radius: float = 0.25

    def limit_to_grid(self, grid: Grid) -> "CentreMatcher":
        return self

    def compute_sample_weights(self, box_indices: np.ndarray) -> np.ndarray:
        """A large box gets many more samples than a small one, so each of them counts less."""
        return 2 / np.sqrt(np.bincount(box_indices)[box_indices])

    def __call__(
        self, boxes: np.ndarray, images: np.ndarray, grid: Grid, size: Size
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes and returns the same arrays as `Matcher`."""
        sides, per_image = np.sqrt(compute_box_areas(boxes)), sum(grid.counts(size))
        candidates = []
        for scale, start in zip(grid.scales, grid.starts(size), strict=True):
            cells_across = sides / scale.stride
            suits = (cells_across >= _CELLS_ACROSS[0]) | (scale is grid.scales[0])
            suits &= (cells_across < _CELLS_ACROSS[1]) | (scale is grid.scales[-1])
            reach = np.maximum(
                get_box_sizes(boxes[suits]) * self.radius, _MIN_RADIUS_CELLS * scale.stride
            )
            rows, cells, offsets = find_nearby_cells(
                get_box_centres(boxes[suits]), reach, scale.stride, size
            )
            rows, distances = np.flatnonzero(suits)[rows], np.square(offsets).sum(axis=1)
            anchors, costs = images[rows] * per_image + start + cells, (1 + distances) * sides[rows]
            candidates.append([column[distances < 1] for column in (rows, anchors, costs)])
        rows, anchors, costs = map(np.concatenate, zip(*candidates, strict=True))
        cheapest_first = np.argsort(costs, kind="stable")
        return _deduplicate_anchors(rows[cheapest_first], anchors[cheapest_first])


@dataclass(frozen=True)
class ImageLabelAssigner:
    """How an image-level label is assigned to anchors, and which of its nodes are trained there.

    A label's path from the root gives a search path and a supervised path. Anchors are ranked by
    their objectness times the probability of the search path.

    Attributes:
        name: "ancestor" searches by the label's deepest ancestor that has boxes, and supervises
            only the nodes below that. "paper" searches by the whole path, and "objectness" by
            none of it; both supervise the whole path.
        boxed: The nodes that have boxes, either themselves or through a descendant.
        box_labels: The nodes that are the labels of boxes.
    """

    name: LabelRuleName = "ancestor"
    boxed: frozenset[int] = frozenset()
    box_labels: frozenset[int] = frozenset()

    @classmethod
    def from_box_labels(
        cls, box_labels: Iterable[int], tree: WordTree, name: LabelRuleName = "ancestor"
    ) -> "ImageLabelAssigner":
        """The rule for training data whose boxes have these labels."""
        labels = frozenset(box_labels)
        return cls(name, frozenset(tree.add_ancestors(labels)), labels)

    def split_label_path(
        self, tree: WordTree, label: int, alone: bool = True
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The search path and the supervised path of a label.

        A label that is not `alone` in its image searches by its whole path, so that the image's
        labels do not all choose the same object.
        """
        path = tree.get_root_path(label)
        if self.name != "ancestor":
            return path if self.name == "paper" else (), path
        # Raising P(ancestor) at a wrongly chosen anchor would get that anchor chosen again.
        depth = sum(node in self.boxed for node in path)
        return path[:depth] if alone else path, path[depth:] or path[-1:]

    def choose_box(
        self, tree: WordTree, sample: Sample | View, label: int, candidates: Any
    ) -> tuple[int, float]:
        """The row of the candidate that most likely is this label's object, and its confidence.

        `candidates` has (n,) `objectness` and (n, nodes) `probabilities`. If n is 0, so is the
        confidence.
        """
        search, _ = self.split_label_path(tree, label, alone=len(sample.image_labels) == 1)
        scores = candidates.objectness * (candidates.probabilities[:, search[-1]] if search else 1)
        return (int(scores.argmax()), float(scores.max())) if len(scores) else (0, 0.0)

    def is_novel(self, tree: WordTree, label: int) -> bool:
        """Whether no box has this label, an ancestor of it or a descendant of it."""
        return label not in self.boxed and self.box_labels.isdisjoint(tree.get_root_path(label))


def find_nearby_cells(
    points: np.ndarray, reach: np.ndarray, stride: int, size: Size
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells whose centre is within an (n, 2) reach of (n, 2) points, in pixels on each axis.

    For the m pairs of a point and a cell, returns the (m,) point indices, the (m,) cell indices
    in row-major order, and the (m, 2) offsets from point to cell in units of the reach.
    """
    shape = np.array(size) // stride
    first = np.maximum(np.ceil((points - reach) / stride - 0.5), 0).astype(np.intp)
    last = np.minimum(np.floor((points + reach) / stride - 0.5), shape - 1).astype(np.intp)
    sides = np.maximum(last - first + 1, 0)
    counts = sides.prod(axis=1)
    point_indices = repeat_indices(counts)
    row, column = np.divmod(
        concatenate_ranges(np.zeros_like(counts), counts), sides[point_indices, 0]
    )
    cells = first[point_indices] + np.column_stack([column, row])
    offsets = ((cells + 0.5) * stride - points[point_indices]) / reach[point_indices]
    return point_indices, cells[:, 1] * shape[0] + cells[:, 0], offsets


def _assign_unique_anchors(anchors: np.ndarray, cost: np.ndarray) -> dict[int, int]:
    """Maps anchors to boxes, giving each box the cheapest of its candidates that is still free."""
    best = anchors[np.arange(len(anchors)), cost.argmin(axis=1)]
    assigned, taken = _deduplicate_anchors(np.arange(len(anchors)), best)
    box_of = dict(zip(taken.tolist(), assigned.tolist(), strict=True))
    for box in np.setdiff1d(np.arange(len(anchors)), assigned):
        choices = anchors[box, np.argsort(cost[box], kind="stable")[: np.isfinite(cost[box]).sum()]]
        free = next((anchor for anchor in choices.tolist() if anchor not in box_of), None)
        if free is not None:
            box_of[free] = box
    return box_of


def _deduplicate_anchors(boxes: np.ndarray, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of pairs of a box index and an anchor index, keep the first that has each anchor."""
    distinct, first = np.unique(anchors, return_index=True)
    return boxes[first], distinct
