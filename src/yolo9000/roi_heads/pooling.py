"""Averaging a feature map over boxes. Boxes run from 0 to 1 across the input."""

from collections.abc import Sequence

import numpy as np

from yolo9000.boxes import FLOAT16_TINY
from yolo9000.data.grid import compute_roi_pooling_weights


def compute_pooling_factors(
    feature_map: np.ndarray, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(n, cells) and (cells, C), whose product is an (H, W, C) map's mean over (n, 4) boxes."""
    height, width, channel_count = feature_map.shape
    across, down = (
        compute_roi_pooling_weights(boxes[:, axis::2], np.arange(count, dtype=np.float32))
        for axis, count in enumerate((width, height))
    )
    weights = down[:, :, None] * across[:, None]
    return weights.reshape(len(boxes), height * width), feature_map.reshape(-1, channel_count)


def pool_box_vectors(
    channels: Sequence[tuple[int, int]], feature_maps: Sequence[np.ndarray], boxes: np.ndarray
) -> np.ndarray:
    """(n, D) unit vectors, in which each map's range of `channels` has the same weight."""
    factors = [compute_pooling_factors(x, boxes) for x in feature_maps[: len(channels)]]
    return compute_unit_vectors(channels, factors)


def compute_unit_vectors(
    channels: Sequence[tuple[int, int]], factors: Sequence[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """`pool_box_vectors` from each map's `compute_pooling_factors`."""
    parts = []
    for (start, end), (weights, cells) in zip(channels, factors, strict=False):
        means = weights @ cells[:, start:end]
        # Without centring, features that follow a ReLU would all point the same way.
        parts.append(normalise_rows(means - means.mean(axis=1, keepdims=True)))
    return np.hstack(parts) / np.float32(np.sqrt(len(parts)))


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)


def compute_feature_contrast(
    channels: tuple[int, int], feature_map: np.ndarray, boxes: np.ndarray
) -> np.ndarray:
    """(n,) the squared distance of each box's mean from the image's, over the image's variance."""
    weights, cells = compute_pooling_factors(feature_map, boxes)
    cells = cells[:, slice(*channels)]
    cells = cells - cells.mean(axis=0, keepdims=True)
    largest = abs(cells).max(axis=1, keepdims=True).max(axis=0, keepdims=True)
    cells = cells / np.maximum(largest, FLOAT16_TINY)  # so that the squares fit in float16
    variance = np.square(cells).sum(axis=1, keepdims=True).mean(axis=0) + 1e-9
    return np.square(weights @ cells).sum(axis=1) / variance
