"""Outline fitting: moving a box to the extent of the DINOv2 patches that belong to its object.

DINOv2's patches of one object resemble each other, even if the heads have seen nothing like it. So
the patches in and around a box are split into object and background, as by k-means with two
clusters.
"""

import numpy as np

from yolo9000.boxes import clip_boxes, compute_box_areas, get_box_centres, get_box_sizes
from yolo9000.data.head_configs import OutlineFitting
from yolo9000.roi_heads.base import (
    ImageContext,
    Proposals,
    RoiHead,
    count_above,
    replace_first_rows,
)
from yolo9000.roi_heads.pooling import normalise_rows
from yolo9000.wordtree.hierarchy import sigmoid


class OutlineHead(RoiHead):
    """Moves the confident boxes, which must come first, and classifies them again."""

    config: OutlineFitting

    def refine(self, proposals: Proposals, context: ImageContext) -> Proposals:
        config, objectness = self.config, proposals.objectness
        if not (count := min(count_above(objectness, config.min_objectness), config.max_boxes)):
            return proposals
        patches = context.outputs[config.feature_map][..., slice(*config.channels)]
        boxes = proposals.boxes[:count]
        clipped = clip_boxes(boxes, (1, 1))
        familiarity = proposals.probabilities[:count].max(axis=1, keepdims=True)
        shifts = fit_to_outlines(patches, clipped, familiarity, config) - clipped
        shifts = shifts * (objectness[:count, None] > config.min_objectness)
        boxes = replace_first_rows(proposals.boxes, boxes + shifts)
        return Proposals(boxes, objectness, context.classify_boxes(boxes))


def fit_to_outlines(
    maps: np.ndarray, boxes: np.ndarray, familiarity: np.ndarray, config: OutlineFitting
) -> np.ndarray:
    """Move (n, 4) boxes toward their objects' outlines in (H, W, C) patch features.

    A box stays nearly where it is if it is small, or if its surroundings resemble its object, as
    they do in a crowd.

    Args:
        familiarity: (n, 1) the probability of each box's likeliest class among those of the heads.
    """
    rows, columns, channels = maps.shape
    patches = maps.reshape(-1, channels)
    patches = normalise_rows(patches - patches.mean(axis=0, keepdims=True))
    windows = _Windows(boxes, (columns, rows))
    # The box itself has a small weight, in case it covers the whole image.
    around = _normalise_rows((1.001 - windows.compute_coverage(1)) * windows.compute_gaussian(1))
    background, searched = around @ patches, windows.compute_coverage(config.search_scale)
    weights, central = (
        windows.compute_gaussian(config.seed_spread),
        windows.compute_gaussian(config.object_spread),
    )
    boundary = config.unfamiliar_boundary + familiarity * (
        config.familiar_boundary - config.unfamiliar_boundary
    )
    for _ in range(config.iterations):
        direction = _normalise_rows(weights) @ patches - background
        direction = direction / (_compute_row_dots(direction, direction) + 1e-6)
        positions = direction @ patches.T - _compute_row_dots(direction, background)
        similar = sigmoid((positions - boundary) / config.softness)
        mask = similar * searched + 1e-6
        weights = mask * central
    mask = mask.reshape(-1, rows, columns)
    (left, right), (top, bottom) = (
        _compute_mask_extent(mask.sum(axis=axis), config) for axis in (1, 2)
    )
    moves = np.hstack([left, top, right, bottom]) - boxes
    outward = moves * np.array([-1, -1, 1, 1], np.float32) > 0
    leak, searched_similarity = (
        _compute_row_dots(similar, around),
        np.minimum(_compute_row_dots(similar, searched), 1),
    )
    odds = (
        searched_similarity
        * np.square(compute_box_areas(boxes)[:, None] / config.even_area)
        * np.exp(-config.leak_penalty * leak)
    )
    odds = odds * (1 + outward * np.float32(config.outward_factor - 1))
    return boxes + odds / (1 + odds) * moves


class _Windows:
    """(n, patches) weights around the centres of (n, 4) boxes, on a map of (columns, rows)."""

    def __init__(self, boxes: np.ndarray, counts: tuple[int, int]) -> None:
        centre, size = get_box_centres(boxes), get_box_sizes(boxes)
        # For each axis, in patches: the (n, count) distances from the centre, and the (n, 1) side.
        self._axes = [
            (abs(_get_patch_centres(count) - centre[:, [axis]] * count), size[:, [axis]] * count)
            for axis, count in enumerate(counts)
        ]

    def compute_coverage(self, scale: float) -> np.ndarray:
        """The fraction of each patch that the box covers, with its sides multiplied by `scale`."""
        return _compute_outer_product(
            *(np.clip(side * scale / 2 - gap + 0.5, 0, 1) for gap, side in self._axes)
        )

    def compute_gaussian(self, spread: float) -> np.ndarray:
        """Its standard deviation is `spread` times the box's side, plus a quarter of a patch."""
        return _compute_outer_product(
            *(np.exp(-0.5 * np.square(gap / (side * spread + 0.25))) for gap, side in self._axes)
        )


def _compute_mask_extent(
    counts: np.ndarray, config: OutlineFitting
) -> tuple[np.ndarray, np.ndarray]:
    """An object's two (n, 1) edges, from how many of its patches are in each of (n, lines).

    The lines that it fills are counted on each side of its centre, so a stray patch far away moves
    an edge by one line at most.
    """
    lines = counts.shape[1]
    centre = _normalise_rows(counts) @ _get_patch_centres(lines)[:, None]
    filled = 1 - np.exp(-np.square(counts / config.full_line))
    before = np.clip(centre - _get_patch_centres(lines) + 0.5, 0, 1)
    low, high = (
        np.maximum(_compute_row_dots(filled, side) - config.edge_margin, config.edge_margin)
        for side in (before, 1 - before)
    )
    return (centre - low) / lines, (centre + high) / lines


def _get_patch_centres(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32) + 0.5


def _compute_outer_product(across: np.ndarray, down: np.ndarray) -> np.ndarray:
    return (down[:, :, None] * across[:, None]).reshape(len(across), -1)


def _normalise_rows(weights: np.ndarray) -> np.ndarray:
    return weights / (weights.sum(axis=1, keepdims=True) + 1e-12)


def _compute_row_dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(axis=1, keepdims=True)
