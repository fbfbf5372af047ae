"""Selecting detections among an image's candidates: labels, confidence thresholds and NMS."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from yolo9000.arrays import Table
from yolo9000.boxes import nms
from yolo9000.data.spec import DEFAULT_SCORE, ModelSpec
from yolo9000.inference.class_restriction import ClassRestriction
from yolo9000.inference.decoding import Candidates
from yolo9000.wordtree import WordTree


@dataclass(frozen=True, eq=False)
class Selection(Table):
    """The candidates that become detections, best first: the row, tree node and score of each."""

    rows: np.ndarray
    nodes: np.ndarray
    scores: np.ndarray


class PostProcessor:
    """Chooses an image's detections among its candidates, for `detect` and for evaluation.

    Args:
        score: The confidence threshold. None takes the model's threshold for each class.
        max_iou: The IoU threshold of NMS. None takes the model's.
        tree_threshold, depth: How far down the tree a label goes, as in `WordTree.descend`.
        classes: If given, each of these labels is detected separately instead.
        within: The labels for `restrict_classes`.

    Attributes:
        min_score: The lowest confidence threshold of any class.
    """

    def __init__(
        self,
        spec: ModelSpec,
        score: float | None = None,
        max_iou: float | None = None,
        tree_threshold: float | None = None,
        depth: int | None = None,
        classes: Sequence[str] | None = None,
        within: Sequence[str] | None = None,
    ) -> None:
        tree = self._tree = spec.tree
        self._descent = spec.tree_threshold if tree_threshold is None else tree_threshold, depth
        self._restriction = None if within is None else ClassRestriction(spec, within)
        self._max_iou = spec.nms if max_iou is None else max_iou
        self._cross_class_iou = max(self._max_iou, spec.cross_class_iou)
        self._nodes: list[int] | None = None
        if classes is not None:
            self._nodes = sorted({tree.index(label) for label in classes})
        elif spec.darknet and tree.depths.max() == 1:
            self._nodes = list(range(len(tree)))  # Darknet reports every class above the threshold
        self._thresholds = spec.score_thresholds if score is None and spec.thresholds else None
        self.min_score = DEFAULT_SCORE if score is None else score
        if self._thresholds is not None:
            lowest = float(self._thresholds.min())
            self.min_score = min(lowest, DEFAULT_SCORE) if self._nodes else lowest

    def copy_with_score(self, score: float) -> "PostProcessor":
        """A copy with this confidence threshold for every class."""
        other = copy(self)
        other.min_score, other._thresholds = score, None
        return other

    def restrict_classes(self, candidates: Candidates) -> Candidates:
        if self._restriction is None:
            return candidates
        return replace(candidates, probabilities=self._restriction(candidates.probabilities))

    def __call__(self, candidates: Candidates) -> Selection:
        tree, max_iou = self._tree, self._max_iou
        if self._nodes is None:
            kept = select_hierarchical_detections(
                candidates, tree, self.min_score, *self._descent, max_iou, self._cross_class_iou
            )
        else:
            kept = select_per_class_detections(candidates, self._nodes, self.min_score, max_iou)
        if self._thresholds is None:
            return kept
        # These apply after NMS, so that one class's threshold never changes what another reports.
        thresholds = self._thresholds[self.get_threshold_nodes(candidates, kept)]
        # Validation chose them for the scores of top-level labels, which exceed a subclass's.
        top_scores = compute_top_level_scores(candidates, tree, kept.nodes, kept.rows)
        passes = (top_scores > thresholds) & (kept.scores > np.minimum(thresholds, DEFAULT_SCORE))
        return kept[passes]

    def get_threshold_nodes(self, candidates: Candidates, kept: Selection) -> np.ndarray:
        """For each detection, the node whose confidence threshold applies to it.

        That is the box's likeliest leaf if it lies below the detection's label, or else that label.
        """
        tree, nodes = self._tree, kept.nodes.copy()
        inner = np.flatnonzero(tree.heights[nodes])
        if len(inner):
            leaves = tree.descend(candidates.probabilities[kept.rows[inner]], 0)
            for index, leaf in zip(inner.tolist(), leaves.tolist(), strict=True):
                if nodes[index] in tree.get_root_path(leaf):
                    nodes[index] = leaf
        return nodes


def compute_top_level_scores(
    candidates: Candidates, tree: WordTree, nodes: np.ndarray, rows: np.ndarray | None = None
) -> np.ndarray:
    """Objectness times the probability of each node's top-level ancestor.

    Args:
        nodes: (n,) a node for each of these `rows` of the candidates; by default for all.
    """
    rows = np.arange(len(nodes)) if rows is None else rows
    return candidates.objectness[rows] * candidates.probabilities[rows, tree.roots[nodes]]


def select_hierarchical_detections(
    candidates: Candidates,
    tree: WordTree,
    min_score: float,
    threshold: float,
    depth: int | None,
    max_iou: float,
    cross_class_iou: float,
) -> Selection:
    """One detection for each object, labelled as far down the tree as the threshold allows.

    Its score is that of its top-level label, so doubt about the subclass never hides an object.
    NMS runs within each top-level label, and then more leniently across all of them.
    """
    boxes, nodes = candidates.boxes, tree.descend(candidates.probabilities, threshold, depth)
    scores = compute_top_level_scores(candidates, tree, nodes)
    rows = np.flatnonzero(scores > min_score)
    rows = rows[nms(boxes[rows], scores[rows], tree.roots[nodes[rows]], max_iou)]
    rows = rows[nms(boxes[rows], scores[rows], np.zeros_like(rows), cross_class_iou)]
    return Selection(rows, nodes[rows], scores[rows])


def select_per_class_detections(
    candidates: Candidates, nodes: Sequence[int], min_score: float, max_iou: float
) -> Selection:
    """Detections of each of these nodes, scored as objectness times P(node), with NMS per node."""
    scores = candidates.objectness[:, None] * candidates.probabilities[:, nodes]
    rows, columns = np.nonzero(scores > min_score)
    kept = nms(candidates.boxes[rows], scores[rows, columns], columns, max_iou)
    rows, columns = rows[kept], columns[kept]
    return Selection(rows, np.array(nodes, np.intp)[columns], scores[rows, columns])
