"""`within`: conditioning a box's probabilities on a list of the classes that can occur."""

from collections.abc import Sequence

import numpy as np

from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputError, format_list


class ClassRestriction:
    """Gives the probability of the unlisted classes to the listed ones, in proportion to theirs.

    In a tree, each top-level class keeps its probability if it has a listed class, and loses it
    otherwise. So a list of animals does not turn a car into one. Flat classes all share theirs.
    """

    def __init__(self, spec: ModelSpec, labels: Sequence[str]) -> None:
        tree = self._tree = spec.tree
        if len(missing := tree.find_missing_labels(labels)) > 1:
            raise InputError(
                f"The model has no class {format_list(missing)}. Correct or remove these names."
            )
        nodes = self._nodes = tree.remove_descendants(map(tree.index, labels))
        self._columns = np.full(len(tree), -1)
        for column, node in enumerate(nodes):
            self._columns[list(tree.add_descendants([node]))] = column
        is_flat = tree.depths.max() == 1
        self._renormalises = not spec.independent_classes
        self._groups = np.zeros(len(nodes), int) if is_flat else tree.roots[nodes]
        self._is_flat = is_flat

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Map (n, nodes) P(node) to the restricted ones."""
        is_kept = self._columns >= 0
        if not self._renormalises:
            return probabilities * is_kept
        listed = probabilities[:, self._nodes].astype(np.float64)
        groups, members = np.unique(self._groups, return_inverse=True)
        totals = listed @ (members[:, None] == np.arange(len(groups)))
        targets = probabilities.sum(axis=1)[:, None] if self._is_flat else probabilities[:, groups]
        factors = (targets / np.maximum(totals, 1e-30))[:, members]
        restricted = np.zeros_like(probabilities)
        restricted[:, self._nodes] = listed * factors
        restricted = self._tree.sum_subtrees(restricted)
        restricted[:, is_kept] = probabilities[:, is_kept] * factors[:, self._columns[is_kept]]
        if not self._is_flat:  # even if a box has no evidence for any listed class
            restricted[:, groups] = targets
        return restricted
