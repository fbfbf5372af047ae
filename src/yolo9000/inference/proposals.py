"""The first stage of decoding: from a proposal network's outputs to boxes and coarse classes.

Exports trace this code, so it may call only what `export/tracing.py` supports.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from yolo9000.arrays import SparseRows
from yolo9000.boxes import Array, from_centres, iou
from yolo9000.data.grid import Grid, compute_class_logits
from yolo9000.data.head_configs import BoxVoting, GridProposals, QueryProposals
from yolo9000.data.images import Size
from yolo9000.data.spec import ModelSpec
from yolo9000.roi_heads.base import Proposals, count_above, replace_first_rows, select_top_rows
from yolo9000.roi_heads.pooling import compute_pooling_factors
from yolo9000.wordtree.hierarchy import sigmoid, softmax

# Boxes are decoded in units of which the input's longer side has this many, and their sides are
# limited to a multiple of that side. Then their areas neither overflow nor underflow in float16.
UNITS_ACROSS, MAX_RELATIVE_SIDE = 16, 8
_MAX_UNITS = UNITS_ACROSS * MAX_RELATIVE_SIDE

NamedWeights = Mapping[str, tuple[np.ndarray, np.ndarray]]


class GridDecoder:
    """Decodes the anchors whose objectness is high enough, and classifies only those."""

    def __init__(self, config: GridProposals, spec: ModelSpec) -> None:
        self._config, self._spec = config, spec

    def get_min_objectness(self, min_objectness: float) -> float:
        """The objectness below which an anchor affects no proposal above `min_objectness`."""
        voting = self._config.voting
        return min(min_objectness, voting.min_objectness) if voting else min_objectness

    def generate_proposals(
        self,
        outputs: Mapping[str, Array],
        weights: NamedWeights,
        size: Size,
        min_objectness: float,
        max_count: int | None,
    ) -> tuple[Proposals, Callable[[Array], Array]]:
        """An image's proposals, and the `classify_boxes` of its `ImageContext`.

        Args:
            size: The (width, height) of the network's input.
            max_count: If given, it replaces the config's.
        """
        config = self._config
        anchors, raw = _select_anchors(outputs["raw"], self.get_min_objectness(min_objectness))
        boxes, objectness = _decode_boxes(self._spec.grid, size, anchors, raw), sigmoid(raw[:, 4])
        logits = self._compute_cell_logits(outputs, weights, anchors)
        count = max_count or config.max_count or len(boxes)
        if config.voting or count < len(boxes):
            table = np.concatenate([boxes, objectness[:, None], logits], axis=1)
            table = select_top_rows(table, objectness, count)
            boxes, objectness, logits = table[:, :4], table[:, 4], table[:, 5:]
        if config.voting:
            kept = slice(count_above(objectness, min_objectness))
            boxes = apply_box_voting(boxes, objectness, config.voting)
            boxes, objectness, logits = boxes[kept], objectness[kept], logits[kept]
        boxes = boxes * (np.float32(max(size) / UNITS_ACROSS) / np.array(size * 2, np.float32))

        def classify_boxes(boxes: Array) -> Array:
            total = logits
            for name in config.pooled_maps:
                factors = compute_pooling_factors(outputs[name], boxes)
                total = total + np.linalg.multi_dot([*factors, weights[name][0][:, 0].T])
            spec = self._spec
            return (sigmoid if spec.independent_classes else spec.head_tree.probabilities)(total)

        return Proposals(boxes, objectness, classify_boxes(boxes)), classify_boxes

    def _compute_cell_logits(
        self, outputs: Mapping[str, Array], weights: NamedWeights, anchors: np.ndarray
    ) -> Array:
        """(n, classes) logits of (n,) ascending anchor indices, from their cells' features."""
        parts, positions, start = [], [], 0
        for name in self._spec.cell_outputs:
            features, (kernel, bias) = outputs[name], weights[name]
            cells, shapes = np.divmod(anchors - start, kernel.shape[1])
            is_on_scale = (cells >= 0) & (cells < len(features))
            for shape in range(kernel.shape[1]):
                rows = np.flatnonzero(is_on_scale & (shapes == shape))
                shape_weights = kernel[:, shape : shape + 1], bias[:, shape : shape + 1]
                parts.append(compute_class_logits(features[cells[rows]], *shape_weights)[:, 0])
                positions.append(rows)
            start += len(features) * kernel.shape[1]
        return np.concatenate(parts)[np.argsort(np.concatenate(positions))]


class QueryDecoder:
    """Decodes DETR's queries, best first. A query's last class is "no object"."""

    def __init__(self, config: QueryProposals, spec: ModelSpec) -> None:
        self._config = config

    def get_min_objectness(self, min_objectness: float) -> float:
        return min_objectness

    def generate_proposals(
        self,
        outputs: Mapping[str, Array],
        weights: NamedWeights,
        size: Size,
        min_objectness: float,
        max_count: int | None,
    ) -> tuple[Proposals, Callable[[Array], Array]]:
        """As in `GridDecoder`."""
        values, logits = sigmoid(outputs["boxes"]), outputs["query_logits"]
        config, largest = self._config, logits[:, :-1].max(axis=1, keepdims=True)
        log_sums = np.log(np.exp(logits[:, :-1] - largest).sum(axis=1)) + largest[:, 0]
        log_odds = log_sums - logits[:, -1]
        objectness = sigmoid(log_odds * config.objectness_scale + config.objectness_bias)
        table = [from_centres(values[:, :2], values[:, 2:]), objectness[:, None], logits[:, :-1]]
        count = min(count_above(objectness, min_objectness), max_count or config.count)
        rows = select_top_rows(np.concatenate(table, axis=1), objectness, count)
        probabilities = softmax(rows[:, 5:])
        return Proposals(rows[:, :4], rows[:, 4], probabilities), lambda _: probabilities


def create_proposal_decoder(spec: ModelSpec) -> GridDecoder | QueryDecoder:
    if isinstance(spec.proposals, QueryProposals):
        return QueryDecoder(spec.proposals, spec)
    return GridDecoder(spec.proposals, spec)


def _select_anchors(raw: Array, min_objectness: float) -> tuple[np.ndarray, Array]:
    """The ascending indices of the anchors above this objectness, and their (n, 5) outputs."""
    indices = np.arange(len(raw))
    if isinstance(raw, SparseRows):
        indices, raw = raw.indices, raw.values
    if min_objectness <= 0:
        return indices, raw
    min_logit = math.log(min_objectness / (1 - min_objectness)) if min_objectness < 1 else math.inf
    rows = np.flatnonzero(raw[:, 4] > min_logit)
    return indices[rows], raw[rows]


def _decode_boxes(grid: Grid, size: Size, anchors: np.ndarray, raw: Array) -> Array:
    """(n, 4) boxes of limited size, in decoding units."""
    priors = _scale_priors(grid, size)[anchors]
    if grid.coding != "squared":  # which is bounded
        log_sizes = np.minimum(raw[:, 2:4], np.log(_MAX_UNITS / priors[:, 2:4]))
        raw = np.concatenate([raw[:, :2], log_sizes], axis=1)
    return np.minimum(np.maximum(grid.decode(raw, priors), -_MAX_UNITS), _MAX_UNITS)


@lru_cache(maxsize=32)
def _scale_priors(grid: Grid, size: Size) -> np.ndarray:
    priors = grid.priors(size).copy()
    priors[:, 2:5] /= max(size) / UNITS_ACROSS
    return priors


def apply_box_voting(boxes: Array, objectness: Array, config: BoxVoting) -> Array:
    """Each confident one of (n, 4) boxes, best first, becomes a mean of those that overlap it.

    Many cells predict a large object, and their mean fits it better than the most confident one.
    A voter's weight grows with its IoU with the box, and with its objectness.
    """
    count = min(count_above(objectness, config.min_objectness), config.max_voters)
    voters, margins = boxes[:count], np.maximum(objectness[:count] - config.min_objectness, 0)
    weights = np.sqrt(np.maximum(iou(voters[:, None], voters) - config.min_iou, 0))
    weights = weights * np.square(margins) * (margins[:, None] > 0)
    totals = weights.sum(axis=1, keepdims=True)
    # As a shift, so that a box that overlaps no voter, such as one of no width, stays in place.
    return replace_first_rows(
        boxes, voters + (weights @ voters - totals * voters) / (totals + 1e-20)
    )
