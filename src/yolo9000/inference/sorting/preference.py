"""Preferring the classes that photos are sorted for: those that the user added, or else animals."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from yolo9000.data.spec import ModelSpec
from yolo9000.inference.detections import Detections
from yolo9000.inference.sorting.categories import CATEGORIES


class ClassPreference:
    """Moves a label up to the added class above it, or down to the likeliest one below it.

    So with "bird" and "kudu" added, an "auk" is a "bird", and an "antelope" may be a "kudu". If
    only animals were added, an object such as a bush no longer keeps a photo from being empty.

    `base` finds some weak box of its many classes in any scenery, so only those of animals count.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._tree, self._min_probability = spec.tree, spec.sorting.min_added_probability
        classes = spec.means.classes if spec.means else None
        # Those that `base` knew well enough are not marked as added, but they have a mean too.
        nodes = classes.nodes[classes.nodes >= 0] if classes and classes.find_added_nodes() else ()
        self._paths = {node: self._tree.get_root_path(node) for node in map(int, nodes)}
        self._top_labels = {self._tree.labels[path[0]] for path in self._paths.values()}
        if spec.is_ready_made and not self._paths:
            self._top_labels = {"animal"}

    def apply(self, detections: Detections) -> Detections:
        if detections.weak and self._top_labels:
            weak = _filter_top_labels(detections.weak, self._top_labels)
            detections = replace(detections, weak=weak)
        if not self._paths:
            return detections
        if self._top_labels.issubset(CATEGORIES):
            detections = _filter_top_labels(detections, CATEGORIES)
        assert detections.class_ids is not None and detections.probabilities is not None
        paths = list(detections.paths)
        for row, likely in enumerate(detections.probabilities):
            if (node := self._choose_node(int(detections.class_ids[row]), likely)) is not None:
                paths[row] = [(self._tree.labels[n], likely.get(n, 0.0)) for n in self._paths[node]]
        return replace(detections, labels=[path[-1][0] for path in paths], paths=paths)

    def _choose_node(self, label: int, likely: Mapping[int, float]) -> int | None:
        """Below the label if one is likely enough, or else the deepest at or above it."""
        below = [node for node in likely if label in self._paths.get(node, ())[:-1]]
        best = max(below, key=likely.__getitem__, default=None)
        if best is not None and likely[best] >= self._min_probability and label not in self._paths:
            return best
        return next(
            (n for n in reversed(self._tree.get_root_path(label)) if n in self._paths), None
        )


def _filter_top_labels(detections: Detections, top_labels: Collection[str]) -> Detections:
    return detections[np.array([path[0][0] in top_labels for path in detections.paths], bool)]
