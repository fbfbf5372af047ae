"""The hierarchical softmax of the paper's section 4, on node indices alone.

An export traces `softmax`, `probabilities` and `sum_subtrees` into its graph, so their control flow
must not depend on the values in an array.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, singledispatch
from typing import Any

import numpy as np

from yolo9000.errors import InputError
from yolo9000.wordtree.nodes import MAX_DEPTH, TOP


class Hierarchy:
    """A tree of n nodes with a softmax over each group of siblings. Node `i` has class logit `i`.

    Attributes:
        parents: (n,) the index of each node's parent, or -1. Parents come before their children.
        depths: (n,) each node's depth, which is 1 at the top.
        implicit_other: Whether an only child competes with an unnamed sibling, "some other
            kind", whose logit is 0. Without one, P(child | parent) is 1, as in Darknet.
    """

    def __init__(self, parents: Sequence[int], implicit_other: bool) -> None:
        self._children: dict[int, list[int]] = {}
        self._parent_list = [int(parent) for parent in parents]
        depths: list[int] = []
        for node, parent in enumerate(self._parent_list):
            if not TOP <= parent < node:
                raise InputError("Each parent must be -1 or the index of an earlier node.")
            self._children.setdefault(parent, []).append(node)
            depths.append(1 if parent == TOP else depths[parent] + 1)
        if not 0 < max(depths, default=0) <= MAX_DEPTH:
            raise InputError(f"A tree needs at least one label, and at most {MAX_DEPTH} levels.")
        self.parents = np.array(parents, np.intp)
        self.depths = np.array(depths)
        self.implicit_other = implicit_other

    def __len__(self) -> int:
        return len(self.parents)

    def get_root_path(self, node: int) -> tuple[int, ...]:
        """The nodes from the top of the tree down to this one; none for -1."""
        upwards = []
        while node != TOP:
            upwards.append(int(node))
            node = self._parent_list[node]
        return tuple(reversed(upwards))

    def add_ancestors(self, nodes: Iterable[int]) -> set[int]:
        return {ancestor for node in set(nodes) for ancestor in self.get_root_path(node)}

    def add_descendants(self, nodes: Iterable[int]) -> set[int]:
        visited = list(nodes)
        for node in visited:
            visited += self.get_child_indices(node)
        return set(visited)

    def remove_descendants(self, nodes: Iterable[int]) -> list[int]:
        """Those of the nodes that have no ancestor among them."""
        given = set(nodes)
        return sorted(node for node in given if given.isdisjoint(self.get_root_path(node)[:-1]))

    def get_child_indices(self, node: int) -> list[int]:
        return self._children.get(node, [])

    @cached_property
    def only_children(self) -> np.ndarray:
        """(n,) true for nodes below the top that have no sibling."""
        counts = np.bincount(self.parents + 1)
        return (counts[self.parents + 1] == 1) & (self.parents != TOP)

    @cached_property
    def roots(self) -> np.ndarray:
        """(n,) each node's ancestor at the top of the tree, or the node itself."""
        roots = np.arange(len(self))
        for level in self._levels[1:]:
            roots[level] = roots[self.parents[level]]
        return roots

    @cached_property
    def heights(self) -> np.ndarray:
        """(n + 1,) the number of levels below each node. Index -1 gives that of the whole tree."""
        heights = np.zeros(len(self) + 1, int)
        for level in reversed(self._levels):
            np.maximum.at(heights, self.parents[level], heights[level] + 1)
        return heights

    @cached_property
    def _levels(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.depths == depth + 1) for depth in range(self.depths.max())]

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes sorted by sibling group, each group's start there, and each node's group."""
        _, group_of, sizes = np.unique(self.parents, return_inverse=True, return_counts=True)
        return np.argsort(self.parents, kind="stable"), np.cumsum(sizes) - sizes, group_of

    def softmax(self, logits: np.ndarray) -> np.ndarray:
        """P(node | parent) from logits, both (..., len(tree))."""
        by_group, starts, group_of = self._groups

        def reduce_groups(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
            return reduce.reduceat(values.take(by_group, -1), starts, axis=-1).take(group_of, -1)

        logits = logits if hasattr(logits, "shape") else np.array(logits)
        powers = np.exp(logits - reduce_groups(np.maximum, logits))
        conditional = powers / reduce_groups(np.add, powers)
        if self.implicit_other and self.only_children.any():
            conditional[..., self.only_children] = sigmoid(logits[..., self.only_children])
        return conditional

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """P(node), the product of the softmaxes along its path, as (..., len(tree))."""
        products = self.softmax(logits)
        for level in self._levels[1:]:
            products[..., level] *= products[..., self.parents[level]]
        return products

    def sum_subtrees(self, values: np.ndarray) -> np.ndarray:
        """Each node's own value plus those of all its descendants, both (rows, len(tree))."""
        totals = values.T.copy()
        for nodes, starts, parents in self._families:
            totals[parents] += np.add.reduceat(totals[nodes], starts)
        return totals.T

    @cached_property
    def _families(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Per level, deepest first: its nodes sorted by parent, each group's start, the parents."""
        families = []
        for level in reversed(self._levels[1:]):
            nodes = level[np.argsort(self.parents[level], kind="stable")]
            parents, starts = np.unique(self.parents[nodes], return_index=True)
            families.append((nodes, starts, parents))
        return families

    def descend(
        self, probabilities: np.ndarray, threshold: float = 0.5, depth: int | None = None
    ) -> np.ndarray:
        """Predict labels: follow the most likely child while its P(node) is above the threshold.

        Takes the (..., len(tree)) result of `probabilities`, and returns (...) nodes. The most
        likely node at the top is always accepted. A threshold of 0 reaches a leaf, or `depth`.
        """
        probabilities = np.asarray(probabilities)
        rows = probabilities.reshape(-1, len(self))
        predicted = np.full(len(rows), TOP)
        pending = [(TOP, np.arange(len(rows)), 0)]
        while pending:
            parent, members, level = pending.pop()
            if parent not in self._children or level == depth:
                continue
            children = np.array(self._children[parent])
            best = children[rows[np.ix_(members, children)].argmax(axis=1)]
            if threshold > 0 and parent != TOP:
                confident = rows[members, best] > threshold
                members, best = members[confident], best[confident]
            # Without an implicit "other", an only child's probability is no evidence for it.
            if threshold <= 0 or self.implicit_other or not self.only_children[children[0]]:
                predicted[members] = best
            pending += [(child, members[best == child], level + 1) for child in np.unique(best)]
        return predicted.reshape(probabilities.shape[:-1])


@singledispatch  # so that an export can use the graph's own Sigmoid operator
def sigmoid(logits: Any) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Any) -> np.ndarray:
    """Of each row of (n, classes) logits."""
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


class Columns:
    """The S class logits that a loss needs for some labels: the sibling groups along their paths.

    An only child's implicit "other" has a column too, whose logit is always 0. In a path it is
    numbered `child + len(tree)`.

    Attributes:
        nodes: (S,) the node whose logit each column takes; for an "other", the only child.
        groups: (S,) each column's softmax group, numbered from 0.
        has_logit: (S,) false for an "other". Multiply the logits by it.
    """

    def __init__(self, tree: Hierarchy, labels: Iterable[int]) -> None:
        self._tree = tree
        on_paths = tree.add_ancestors([0, *labels])
        parents = {tree.parents[node] for node in on_paths}
        parents |= {node for node in on_paths if self.get_other_column(node)}
        nodes = [node for parent in parents for node in tree.get_child_indices(parent)]
        others = [column for parent in parents for column in self.get_other_column(parent)]
        self._columns = np.sort(nodes + others)
        self.nodes = self._columns % len(tree)
        self.groups = np.unique(tree.parents[self.nodes], return_inverse=True)[1]
        self.has_logit = self._columns < len(tree)

    def get_other_column(self, label: int) -> tuple[int, ...]:
        """The implicit "other" directly below a label, as a path of one step or of none."""
        tree, children = self._tree, self._tree.get_child_indices(label)
        has_other = tree.implicit_other and children and tree.only_children[children[0]]
        return (children[0] + len(tree),) if has_other else ()

    def get_target_path(self, label: int) -> tuple[int, ...]:
        """What a sample with this label supervises: its path, and any "other" directly below it."""
        return self._tree.get_root_path(label) + self.get_other_column(label)

    def get_column_indices(self, path: Sequence[int]) -> np.ndarray:
        """The column of each step of a path."""
        return np.searchsorted(self._columns, path)

    def build_masks(self, paths: Sequence[Sequence[int]]) -> np.ndarray:
        """(len(paths) + 1, S) with 1 in the columns of each path. The last row is all 0."""
        masks = np.zeros((len(paths) + 1, len(self.nodes)), np.float32)
        for mask, path in zip(masks, paths, strict=False):
            mask[self.get_column_indices(path)] = 1
        return masks
