"""The crop classifier: a second network's classes for each box, joined with the detector's.

The rule is a product of the two. A node's weight is the classifier's probability for it, times the
detector's support for it. That support is the probability of the coarse class above the node, plus
a little for any node, and more for any animal or food if the detector sees one. Each coarse class
also keeps a weight of its own, for kinds that the classifier lacks. The weights are normalised, and
summed up the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

import cv2
import numpy as np

from yolo9000.boxes import (
    Array,
    clip_boxes,
    compute_box_areas,
    compute_ioa,
    get_box_centres,
    get_box_sizes,
)
from yolo9000.data.head_configs import CropClassification, CropRule
from yolo9000.data.spec import ModelSpec
from yolo9000.roi_heads.base import (
    BatchContext,
    ImageContext,
    Proposals,
    RoiHead,
    count_above,
    select_top_rows,
)
from yolo9000.wordtree.hierarchy import softmax

MIN_CROP_PIXELS = 8
MIN_DOUBT = 0.002  # above float16's resolution near 1


@dataclass(frozen=True, eq=False)
class CroppedProposals(Proposals):
    """`features` is (n, D) from the crop network, and 0 for the boxes that it did not run on."""

    features: Array


class _Selection(NamedTuple):
    """An image's n proposals in order of priority, of which the first `crop_count` are cropped.

    Attributes:
        is_cropped: (n,) mask. A graph has a fixed `crop_count`, and discards the other results.
        is_subject: (n,) mask of the box that the photo is most likely of, which is always cropped.
        is_rival: (n,) mask of the cropped boxes that have a higher objectness than the subject.
        neighbours: As in `CropHead.join_probabilities`.
    """

    proposals: Proposals
    is_cropped: Array
    is_subject: Array
    is_rival: Array
    neighbours: Array
    crop_count: int


class CropHead(RoiHead):
    """Expands coarse classes to the whole tree. Its result has the cropped boxes first."""

    config: CropClassification

    def __init__(self, config: CropClassification, spec: ModelSpec) -> None:
        super().__init__(config, spec)
        tree, coarse_nodes = spec.tree, list(spec.head_nodes or ())
        # Rows are sorted by node, so each node's rows are one segment. Those of -1 are no object.
        nodes, self._row_starts = np.unique(config.row_nodes, return_index=True)
        self._segments = np.flatnonzero(nodes >= 0)
        self._row_nodes = nodes[self._segments]
        self._path_nodes = sorted(tree.add_ancestors(coarse_nodes))
        paths = map(tree.get_root_path, coarse_nodes)
        self._paths = np.array([np.isin(self._path_nodes, path) for path in paths], np.float32)
        # For each node, the column of the coarse class that it belongs to, if it has one.
        columns = np.full(len(tree), -1)
        for column, node in enumerate(coarse_nodes):
            columns[list(tree.add_descendants([node]))] = column
        self._columns = np.maximum(columns[self._row_nodes], 0)
        self._has_column = (columns[self._row_nodes] >= 0).astype(np.float32)
        is_open = (tree.roots[:, None] == np.array(config.open_nodes)).astype(np.float32)
        self._is_open, self._is_coarse_open = is_open[self._row_nodes], is_open[coarse_nodes]
        self._top_nodes = np.flatnonzero(tree.depths == 1)
        self._is_trusted = np.isin(coarse_nodes, config.trusted_nodes).astype(np.float32)
        self._is_secondary = np.isin(coarse_nodes, config.secondary_nodes).astype(np.float32)
        self._can_be_subject = ~np.isin(self._row_nodes, config.trusted_nodes)

    def get_min_objectness(self, min_score: float) -> float:
        return min(min_score, self.config.min_subject_objectness)

    def refine_batch(
        self, batch: Sequence[Proposals], contexts: Sequence[ImageContext], options: BatchContext
    ) -> list[Proposals]:
        """The crops of all images go through the network in one call."""
        config = self.config
        selections = [self._select_boxes(proposals, options) for proposals in batch]
        boxes = [x.proposals.boxes[: x.crop_count] for x in selections]
        crops = [
            crop_windows(context.pixels, self.find_windows(b, context.size), config.side)
            for b, context in zip(boxes, contexts, strict=True)
        ]
        outputs = options.classify_crops(boxes, crops)
        return [
            self._apply_outputs(selection, *image_outputs)
            for selection, image_outputs in zip(selections, outputs, strict=True)
        ]

    def _select_boxes(self, proposals: Proposals, options: BatchContext) -> _Selection:
        """Whatever `options.min_score` is, every box that affects a score above it is cropped."""
        config, boxes, objectness = self.config, proposals.boxes, proposals.objectness
        if not len(proposals):
            return _Selection(proposals, objectness, objectness, objectness, objectness, 0)
        ranks, one = self.rank_subjects(proposals), np.float32(1)
        is_subject = (ranks > ranks.max(axis=0, keepdims=True) * (1 - 1e-3)) * one
        is_trusted = objectness * (proposals.probabilities @ self._is_trusted) > config.trust
        is_eligible = (objectness > config.min_objectness) * (1 - is_trusted * one)
        is_eligible = is_eligible * (compute_box_sides(boxes) > config.min_side)
        subject_objectness = (objectness * is_subject).max(axis=0, keepdims=True)
        is_rival = is_eligible * (objectness > subject_objectness)
        is_cropped = np.maximum(
            is_eligible * (objectness > options.min_score), is_rival + is_subject
        )
        coverage = compute_ioa(boxes[:, None], boxes) * (1 - np.eye(len(boxes), dtype=np.float32))
        weights = objectness * (objectness > config.min_subject_objectness)
        neighbours = np.minimum((coverage * weights) @ proposals.probabilities, 1)

        columns = [x[:, None] for x in (objectness, is_cropped, is_subject, is_rival)]
        table = np.concatenate([boxes, *columns, proposals.probabilities, neighbours], axis=1)
        priorities = objectness + 2 * (is_cropped + is_subject)
        count = max(count_above(priorities, min(options.min_score, 1)), 1)
        rows, end = select_top_rows(table, priorities, count), 8 + len(self._is_trusted)
        crop_count = min(count_above(rows[:, 5], 0), options.max_crops or config.max_crops)
        ordered = Proposals(rows[:, :4], rows[:, 4], rows[:, 8:end])
        return _Selection(ordered, rows[:, 5], rows[:, 6], rows[:, 7], rows[:, end:], crop_count)

    def rank_subjects(self, proposals: Proposals) -> Array:
        """(n,) values, of which the subject has the highest."""
        config, objectness = self.config, proposals.objectness
        sides = config.subject_side - abs(compute_box_sides(proposals.boxes) - config.subject_side)
        ranks = (objectness + 1e-9) ** config.subject_exponent * sides
        ranks = ranks * (
            1 - config.secondary_discount * (proposals.probabilities @ self._is_secondary)
        )
        return ranks * (objectness > config.min_subject_objectness)

    def find_windows(self, boxes: Array, size: tuple[int, int]) -> Array:
        """(n, 4) the x, y, width and height in pixels of a square around each box, in the image."""
        limits = np.array(size, np.float32)
        boxes = clip_boxes(boxes, (1, 1)) * np.tile(limits, 2)
        side = get_box_sizes(boxes).max(axis=1, keepdims=True) * self.config.context
        extents = np.minimum(np.maximum(side, MIN_CROP_PIXELS), limits)
        starts = np.clip(get_box_centres(boxes) - extents / 2, 0, limits - extents)
        return np.hstack([starts, extents])

    def _apply_outputs(
        self, selection: _Selection, features: Array, logits: Array
    ) -> CroppedProposals:
        proposals, is_cropped, is_subject, is_rival, neighbours, count = selection
        boxes, objectness, coarse = vars(proposals).values()
        probabilities = np.zeros((len(coarse), len(self.spec.tree)), np.float32, like=coarse)
        probabilities[:, self._path_nodes] = coarse @ self._paths
        all_features = np.zeros(
            (len(coarse), sum(self.config.feature_widths)), np.float32, like=coarse
        )
        if count:
            rule, mask = self.config.rule, is_cropped[:count, None]
            sides = compute_box_sides(boxes[:count])[:, None]
            evidence = self.sum_rows(logits)
            joined = self.join_probabilities(
                rule, evidence, coarse[:count], sides, neighbours[:count]
            )
            probabilities[:count] = joined * mask + probabilities[:count] * (1 - mask)
            all_features[:count] = features * mask
            gains = self.compute_subject_gains(rule, evidence, sides) * is_subject[:count]
            # No second box is needed for an object that a more confident one shows already.
            roots, rivals = np.sqrt(evidence), (objectness * is_rival)[:count]
            gains = gains * np.square(1 - ((roots @ roots.T) * rivals).max(axis=1))
            objectness = objectness.copy()
            objectness[:count] = objectness[:count] + (1 - objectness[:count]) * gains
        return CroppedProposals(boxes, objectness, probabilities, all_features)

    def sum_rows(self, logits: Array) -> Array:
        """The classifier's probability for each node that has rows, from (n, rows) logits."""
        return np.add.reduceat(softmax(logits), self._row_starts, axis=1)[:, self._segments]

    def join_probabilities(
        self, rule: CropRule, evidence: Array, coarse: Array, sides: Array, neighbours: Array = None
    ) -> Array:
        """(n, nodes) P(node), from `sum_rows`, (n, coarse classes) and (n, 1) box sides.

        Args:
            neighbours: (n, coarse classes) how far other boxes of each class cover a box. They
                explain that class's evidence in its crop, which then cannot overrule the detector.
        """
        doubt = (1 + MIN_DOUBT - coarse.max(axis=1, keepdims=True)) ** rule.doubt_exponent
        coarse = (coarse + 1e-9) ** rule.detector_exponent
        coarse = coarse / coarse.sum(axis=1, keepdims=True)
        related = coarse @ (self._is_coarse_open * np.array(rule.open_weights, np.float32))
        other = (related @ self._is_open.T + rule.other_weight) * sides**rule.size_exponent
        other = other * doubt
        if neighbours is not None:
            other = other * (1 - neighbours[:, self._columns] * self._has_column)
        listed = evidence * (coarse[:, self._columns] * self._has_column + other)
        unlisted = coarse * rule.unlisted_weight / (sides + 0.01) ** rule.unlisted_exponent
        total = listed.sum(axis=1, keepdims=True) + unlisted.sum(axis=1, keepdims=True)
        weights = np.zeros((len(coarse), len(self.spec.tree)), np.float32, like=coarse)
        weights[:, self._row_nodes] = listed / total
        coarse_nodes = list(self.spec.head_nodes or ())
        weights[:, coarse_nodes] = weights[:, coarse_nodes] + unlisted / total
        sums = self.spec.tree.sum_subtrees(weights)
        # `total` adds thousands of small terms, and is off by about 1e-5 in float32.
        return sums / sums[:, self._top_nodes].sum(axis=1, keepdims=True)

    def compute_subject_gains(self, rule: CropRule, evidence: Array, sides: Array) -> Array:
        """(n,) how far a subject's objectness moves toward 1.

        The detector gives a low objectness to objects unlike its classes. A large box that the
        classifier recognises is an object regardless.
        """
        confidence = (evidence * self._can_be_subject).max(axis=1)
        return 1 - np.exp(-rule.subject_gain * confidence * sides[:, 0] ** rule.size_exponent)


def compute_box_sides(boxes: Array) -> Array:
    """(n,) the square root of the fraction of the image that each box covers."""
    return np.sqrt(np.maximum(compute_box_areas(clip_boxes(boxes, (1, 1))), 0))


@singledispatch  # a graph crops by two matrix products with the same interpolation weights
def crop_windows(pixels: Array, windows: Array, side: int) -> Array:
    """Resize (n, 4) windows of an (H, W, 3) image bilinearly, to (n, side, side, 3)."""
    crops = np.empty((len(windows), side, side, 3), np.uint8)
    for crop, window in zip(crops, windows.astype(float), strict=True):
        zoom = window[2:] / side
        matrix = np.column_stack([np.diag(zoom), window[:2] + (zoom - 1) / 2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(pixels, matrix, (side, side), crop, flags, cv2.BORDER_REPLICATE)
    return crops
