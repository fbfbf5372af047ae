"""Hierarchical metrics: how correct and how specific the predicted labels are, apart from boxes.

The same comparison gives the accuracy at each tree threshold, from which `--accuracy` chooses one.
"""

from dataclasses import dataclass

import numpy as np

from yolo9000.errors import InputError
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import TOP

TREE_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class HierarchicalMetrics:
    """Metrics of the labels alone, over the objects that were detected.

    A label stands for its whole path from the top of the tree. Predicted nodes below a coarse
    ground-truth label cannot be checked, so they count as neither correct nor wrong.

    Attributes:
        precision: The fraction of the nodes on the predicted paths that are correct.
        recall: The fraction of the nodes on the ground-truth paths that are predicted.
        mistake_severity: Over the wrong leaves, the mean height of their lowest common ancestor
            with the ground-truth label: 1 for a sibling. None if there are no mistakes.
    """

    objects: int
    precision: float
    recall: float
    mistake_severity: float | None


class LabelEvaluator:
    """Compares each object's most likely path through the tree with its ground-truth label."""

    def __init__(self, tree: WordTree) -> None:
        self._tree = tree
        self._labels: list[int] = []
        self._path_probabilities: list[np.ndarray] = []  # P(node) along the most likely path
        self._correct_depths: list[int] = []  # how many nodes of that path are correct

    def add(self, probabilities: np.ndarray, labels: list[int]) -> None:
        """Take n objects: their (n, len(tree)) probabilities, and their ground-truth nodes."""
        leaves = self._tree.descend(probabilities, 0).tolist()
        for row, leaf, label in zip(probabilities, leaves, labels, strict=True):
            path = self._tree.get_root_path(leaf)
            self._labels.append(label)
            self._path_probabilities.append(row[list(path)])
            self._correct_depths.append(len(set(path) & set(self._tree.get_root_path(label))))

    def compute_metrics(self, tree_threshold: float) -> HierarchicalMetrics | None:
        """The metrics of the labels predicted at this tree threshold; None without objects."""
        if not self._labels:
            return None
        tree, correct_depths, wrong = (
            self._tree,
            np.array(self._correct_depths),
            self._compute_error_mask(),
        )
        depths = np.array([max(1, (p > tree_threshold).sum()) for p in self._path_probabilities])
        correct = np.minimum(depths, correct_depths)
        precision = correct.sum() / np.where(wrong, depths, correct).sum()
        recall = correct.sum() / tree.depths[self._labels].sum()
        common_ancestors = [
            (TOP, *tree.get_root_path(label))[depth]
            for label, depth in zip(self._labels, correct_depths, strict=True)
        ]
        severity = float(tree.heights[common_ancestors][wrong].mean()) if wrong.any() else None
        return HierarchicalMetrics(len(correct), float(precision), float(recall), severity)

    def compute_accuracy_curve(self) -> tuple[float, ...]:
        """The accuracy at each of `TREE_THRESHOLDS`, as a mean over the classes.

        Predicting an ancestor of the ground-truth label counts as correct. A class is left out if
        the ground truth also has its descendants, since its objects cannot reveal a wrong subtype.
        """
        classes, labels = set(self._labels), np.array(self._labels, int)
        coarse = {node for label in classes for node in self._tree.get_root_path(label)[:-1]}
        # The lowest threshold at which each prediction stops before its first wrong node.
        objects = zip(
            self._path_probabilities, self._correct_depths, self._compute_error_mask(), strict=True
        )
        correct_from = np.array(
            [(path[depth] if depth else np.inf) if wrong else -1 for path, depth, wrong in objects],
            float,
        )
        curves = [
            (correct_from[labels == label, None] <= TREE_THRESHOLDS).mean(axis=0)
            for label in classes - coarse
        ]
        return tuple(np.mean(curves, axis=0).round(4).tolist()) if curves else ()

    def _compute_error_mask(self) -> np.ndarray:
        """(objects,) true where the most likely path misses the ground-truth label."""
        return np.array(self._correct_depths) < self._tree.depths[self._labels]


def find_threshold_for_accuracy(accuracy: float, curve: tuple[float, ...]) -> float:
    """The lowest tree threshold, and so the most specific labels, that reaches an accuracy.

    Args:
        curve: From `LabelEvaluator.compute_accuracy_curve`.
    """
    if not curve:
        raise InputError(
            "The model has no validation results from which to choose a tree threshold for an "
            "accuracy. Give labelled data to `fit_threshold`, or set the tree threshold yourself."
        )
    if accuracy > curve[-1]:
        raise InputError(
            f"Even with its coarsest labels, the model's validation accuracy was only "
            f"{curve[-1]:.1%}. Ask for a lower accuracy, or train a better model."
        )
    return float(TREE_THRESHOLDS[np.searchsorted(curve, accuracy)])
