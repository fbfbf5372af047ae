"""The ground truth of each evaluated class, from labels at any depth of a hierarchy.

A box labelled "terrier" is also ground truth for "dog". A box labelled "dog" is ignored when
"terrier" is evaluated, since it may or may not be one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from yolo9000.arrays import explode_rows
from yolo9000.data.sample import ABSENT, IMAGE_LABEL, Boxes, Samples, sort_by_image
from yolo9000.wordtree import WordTree

ClassLists = Sequence[Sequence[int]]
"""For each label, some evaluated classes, as indices into the list of those."""


@dataclass(frozen=True)
class Relations:
    """For each label, the evaluated classes that are that label, its ancestors and descendants."""

    same: ClassLists
    ancestors: ClassLists
    descendants: ClassLists

    @classmethod
    def from_labels(
        cls,
        labels: Sequence[Any],
        classes: Sequence[Any],
        ancestors_of: Callable[[Any], Iterable[Any]],
    ) -> Self:
        """The labels and the evaluated classes are either both names or both tree nodes."""
        index = {key: n for n, key in enumerate(classes)}
        descendants: dict[Any, list[int]] = {}
        for key, n in index.items():
            for ancestor in ancestors_of(key):
                descendants.setdefault(ancestor, []).append(n)
        return cls(
            [[index[label]] if label in index else [] for label in labels],
            [[index[key] for key in ancestors_of(label) if key in index] for label in labels],
            [descendants.get(label, []) for label in labels],
        )

    @classmethod
    def from_tree(cls, nodes: Sequence[int], tree: WordTree) -> Self:
        """Between all of a tree's nodes, and the nodes that are evaluated."""
        return cls.from_labels(range(len(tree)), nodes, lambda node: tree.get_root_path(node)[:-1])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The boxes that detections are matched to.

    Attributes:
        boxes: Labelled with evaluated classes. A box is repeated for each class that it affects,
            and is marked as difficult for the classes that ignore it.
        is_direct: (boxes,) true where the class is the box's original label.
        covered: (images, classes) true where the image labels all objects of the class.
            Detections anywhere else are not evaluated.
    """

    boxes: Boxes
    is_direct: np.ndarray
    covered: np.ndarray

    @classmethod
    def from_samples(
        cls, samples: Samples, relations: Relations, classes: int, open_images: bool
    ) -> Self:
        """A box is ground truth for its label and ancestors, and is ignored for its descendants.

        A box of unknown class is ignored for every class.

        Args:
            classes: How many classes are evaluated.
            open_images: Ignore no box for its descendants. Instead evaluate a class only where it
                is verified: it or a descendant is present, or it or an ancestor is absent.
        """
        # The list that is appended is that of label -1, the unknown class.
        direct_boxes = repeat_for_classes(samples.boxes, [*relations.same, []])
        inherited = repeat_for_classes(samples.boxes, [*relations.ancestors, []])
        uncertain = [[]] * len(relations.descendants) if open_images else relations.descendants
        ignored = repeat_for_classes(samples.boxes, [*uncertain, range(classes)])
        ignored = replace(ignored, difficult=np.ones(len(ignored), bool))
        boxes = Boxes.concatenate([direct_boxes, inherited, ignored])
        covered = _compute_coverage(samples, relations, classes, open_images)
        kept = np.flatnonzero(covered[boxes.image_indices, boxes.labels])
        kept = kept[np.argsort(boxes.image_indices[kept], kind="stable")]
        return cls(sort_by_image(boxes[kept]), kept < len(direct_boxes), covered)


def repeat_for_classes(table: Any, classes: ClassLists) -> Any:
    """A table with each row repeated, and relabelled, for each class in `classes[label]`."""
    rows, labels = explode_rows(table.labels, classes)
    return replace(table[rows], labels=labels)


def _compute_coverage(
    samples: Samples, relations: Relations, classes: int, open_images: bool
) -> np.ndarray:
    """(images, classes) true where the image's dataset labels the class, or has verified it."""
    covered = np.zeros((len(samples), classes), bool)
    rows_of: dict[frozenset[int] | None, list[int]] = {}
    for row, covers in enumerate(samples.images.covers):
        rows_of.setdefault(covers, []).append(row)
    for covers, rows in rows_of.items():
        labelled = [
            n
            for label in covers or ()
            for n in (*relations.same[label], *relations.descendants[label])
        ]
        covered[np.ix_(rows, range(classes) if covers is None else labelled)] = True
    verified = samples.tags[samples.tags.kinds != IMAGE_LABEL]
    downwards = (verified.kinds == ABSENT) | (not open_images)
    for tags in (
        repeat_for_classes(verified, relations.same),
        repeat_for_classes(verified[downwards], relations.descendants),
        repeat_for_classes(verified[~downwards], relations.ancestors),
    ):
        covered[tags.image_indices, tags.labels] = True
    return covered
