"""The inputs of the loss: its settings, and a batch's labels encoded as arrays.

`model/loss.py` computes the loss. This part needs only NumPy, so it can run in a data loader.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from yolo9000.arrays import repeat_indices
from yolo9000.boxes import Array, get_box_centres, get_box_sizes
from yolo9000.data.assignment import CentreMatcher, ImageLabelAssigner, Matcher, find_nearby_cells
from yolo9000.data.augment import View
from yolo9000.data.grid import Grid
from yolo9000.data.images import Size, get_array_size
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.hierarchy import Columns

# Anchors within this many cells of an ignored box's centre could be its positive samples.
MIN_IGNORED_RADIUS = 1.25
MIN_PADDED_LENGTH = 16  # of an axis in `pad_targets`, so that short axes never add a shape

BoxLoss = Literal["iou", "darknet", "sqrt"]
_floats, _indices = partial(np.asarray, dtype=np.float32), partial(np.asarray, dtype=np.int32)


@dataclass(frozen=True)
class LossSettings:
    """The weight and the form of each term of the loss. The `fast` recipes start from these.

    Attributes:
        box, object, background, classes, image_label: The weight of each term.
        box_loss: "iou" is distance-IoU. "darknet" is YOLOv2's squared error on offsets and log
            sizes, and "sqrt" is YOLOv1's, on offsets and the square roots of sizes.
        squared_objectness: Use squared error for the objectness, not cross-entropy.
        focal: Weight the objectness's cross-entropy by its error, so that easy negatives, which
            are most of a photo, count for little.
        ignore_iou: An anchor is not a negative sample if its predicted box has a higher IoU than
            this with any ground-truth box.
        per_image: Divide by the batch size, as Darknet does, not by the number of positives.
        soft_choice: Share an image-level label among the likeliest anchors, not just the best.
        always_floor: Raise low objectness for every image-level label, as the paper does, not
            just for the labels of novel classes.
    """

    box: float = 2.0
    object: float = 1.0
    background: float = 1.0
    classes: float = 0.5
    image_label: float = 2.0
    box_loss: BoxLoss = "iou"
    squared_objectness: bool = False
    focal: bool = False
    ignore_iou: float | None = None
    per_image: bool = False
    soft_choice: bool = True
    always_floor: bool = False


PAPER_LOSS = LossSettings(
    box=1.0,
    object=5.0,
    background=1.0,
    classes=1.0,
    image_label=1.0,
    box_loss="darknet",
    squared_objectness=True,
    ignore_iou=0.6,
    per_image=True,
    soft_choice=False,
    always_floor=True,
)


class ClassColumns(NamedTuple):
    """The S class logits that a batch needs: the sibling groups on the paths to its labels.

    Attributes:
        nodes: (S,) the tree node of each column.
        sibling_groups: (S,) the softmax that it belongs to, numbered from 0.
        has_logit: (S,) 1, or 0 for an only child's implicit sibling "other", whose logit is 0.
    """

    nodes: Array
    sibling_groups: Array
    has_logit: Array


class Positives(NamedTuple):
    """The region loss's M positive samples: anchors that were assigned a ground-truth box.

    Attributes:
        images: (M,) the index of each one's image in the batch.
        anchors: (M,) its index among that image's N anchors.
        boxes: (M, 4) its ground-truth box, as `x0, y0, x1, y1` in input pixels.
        paths: (M, S) 1 in the columns on the path from the root to that box's label.
        weights: (M,) the factor on its losses.
    """

    images: Array
    anchors: Array
    boxes: Array
    paths: Array
    weights: Array


class Negatives(NamedTuple):
    """The anchors that the region loss may train as background, and what can exempt them.

    Attributes:
        mask: (B, N) 0 for positive samples and for anchors on ignored boxes, and otherwise 1.
        ground_truth: (B, T, 4) each image's boxes, padded with zeros, for `ignore_iou`.
        class_paths: (C, S) the paths to the classes that partly labelled images are labelled for.
            The last path is empty, and stands for all classes.
        labelled_classes: (B, C) 1 for those that each image is labelled for.
    """

    mask: Array
    ground_truth: Array
    class_paths: Array
    labelled_classes: Array


class ImageLevelLabels(NamedTuple):
    """The L image-level labels of a batch.

    `ImageLabelAssigner` chooses the two parts of each one's path.

    Attributes:
        images: (L,) the index of each one's image in the batch.
        search_paths: (L, S) 1 in the columns whose probability is used to find its object.
        supervised_paths: (L, S) 1 in the columns that are trained on it.
        novel: (L,) 1 if no box has this label, an ancestor of it or a descendant of it.
        weights: (L,) the factor on its losses.
    """

    images: Array
    search_paths: Array
    supervised_paths: Array
    novel: Array
    weights: Array


class Targets(NamedTuple):
    """The labels of B images of one size, with N anchors each, as `DetectionLoss` takes them.

    It is a named tuple of arrays, so Keras, `tf.data` and torch's `DataLoader` all pass it on.
    Indices are int32, and the rest is float32. `positives` and `image_labels` end with a padding
    row of weight 0, so that no tensor is empty and one graph serves any mix of images.

    Attributes:
        input_size: (2,) the width and height of the images.
        priors: (N, 6) the position and the shape of each anchor, from `Grid.priors`.
        warm_up: (1,) 1 while the boxes of negative samples are pulled towards their anchors.
        has_image_label: (B,) 1 for the images that have image-level labels.
        columns: The class logits to compute.
        positives, negatives: The samples of the region loss.
        image_labels: The samples of the image-level loss.
    """

    input_size: Array
    priors: Array
    warm_up: Array
    has_image_label: Array
    columns: ClassColumns
    positives: Positives
    negatives: Negatives
    image_labels: ImageLevelLabels


@dataclass(frozen=True)
class TargetEncoder:
    """Call it on a list of `View` objects of one size to get their `Targets` for the loss.

    Attributes:
        tree, grid: Those of the model's `ModelSpec`.
        matcher: Assigns anchors to ground-truth boxes.
        rule: Decides how image-level labels are assigned to anchors.
        class_weights: (len(tree),) factors on the loss of each label's objects.
    """

    tree: WordTree
    grid: Grid
    matcher: Matcher | CentreMatcher = field(default_factory=Matcher)
    rule: ImageLabelAssigner = field(default_factory=ImageLabelAssigner)
    class_weights: np.ndarray | None = None

    def __call__(self, views: list[View], warm_up: bool = False) -> Targets:
        return self.encode_and_count(views, warm_up)[0]

    def encode_and_count(self, views: list[View], warm_up: bool) -> tuple[Targets, int, int]:
        """The targets, the number of boxes, and the number of those that got no anchor."""
        labels = (node for v in views for node in (*v.labels, *v.image_labels, *(v.covers or ())))
        columns, size = Columns(self.tree, labels), get_array_size(views[0].pixels)
        objects = [view.only(~view.ignored) for view in views]
        positives, assigned_count = self._encode_positives(objects, size, columns)
        mask = self._mask_ignored_boxes(views, size)
        mask[positives.images[:-1], positives.anchors[:-1]] = 0
        box_count = sum(len(view.boxes) for view in objects)
        targets = Targets(
            input_size=_floats(size),
            priors=self.grid.priors(size),
            warm_up=_floats([warm_up]),
            has_image_label=_floats([bool(view.image_labels) for view in views]),
            columns=ClassColumns(
                _indices(columns.nodes), _indices(columns.groups), _floats(columns.has_logit)
            ),
            positives=positives,
            negatives=Negatives(mask, _pad_boxes(objects), *self._encode_coverage(views, columns)),
            image_labels=self._encode_image_labels(views, columns),
        )
        return targets, box_count, box_count - assigned_count

    def _encode_positives(
        self, objects: list[View], size: Size, columns: Columns
    ) -> tuple[Positives, int]:
        """The positive samples, and the number of boxes that have at least one."""
        boxes = np.concatenate([view.boxes for view in objects])
        box_images = np.repeat(np.arange(len(objects)), [len(view.boxes) for view in objects])
        matched, batch_anchors = self.matcher(boxes, box_images, self.grid, size)
        labels = np.concatenate([view.labels for view in objects])[matched]
        distinct, rows = np.unique(labels, return_inverse=True)
        weights = self._get_label_weights(labels)
        weights[:-1] *= self.matcher.compute_sample_weights(matched)
        images, anchors = np.divmod(np.append(batch_anchors, 0), sum(self.grid.counts(size)))
        positives = Positives(
            images=_indices(images),
            anchors=_indices(anchors),
            boxes=_floats(np.vstack([boxes[matched], [0, 0, 1, 1]])),
            paths=columns.build_masks(list(map(columns.get_target_path, distinct)))[
                np.append(rows, -1)
            ],
            weights=_floats(weights),
        )
        return positives, len(np.unique(matched))

    def _mask_ignored_boxes(self, views: list[View], size: Size) -> np.ndarray:
        """(B, N) 0 for the anchors in or just around an ignored box, and otherwise 1."""
        mask = np.ones((len(views), sum(self.grid.counts(size))), np.float32)
        boxes = np.concatenate([view.boxes[view.ignored] for view in views])
        box_images = repeat_indices([view.ignored.sum() for view in views])
        for scale, start in zip(self.grid.scales, self.grid.starts(size), strict=True):
            reach = np.maximum(get_box_sizes(boxes) / 2, MIN_IGNORED_RADIUS * scale.stride)
            rows, cells, _ = find_nearby_cells(get_box_centres(boxes), reach, scale.stride, size)
            anchors = start + cells[:, None] * len(scale.anchors) + np.arange(len(scale.anchors))
            mask[box_images[rows, None], anchors] = 0
        return mask

    def _encode_coverage(
        self, views: list[View], columns: Columns
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `class_paths` and `labelled_classes` of `Negatives`."""
        # The loss adds up the probabilities of an image's classes, so none may lie below another.
        covered = [self.tree.remove_descendants(view.covers or ()) for view in views]
        nodes = sorted({node for covered_nodes in covered for node in covered_nodes})
        labelled = [
            [*(node in covered_nodes for node in nodes), view.covers is None]
            for view, covered_nodes in zip(views, covered, strict=True)
        ]
        return columns.build_masks(list(map(self.tree.get_root_path, nodes))), _floats(labelled)

    def _encode_image_labels(self, views: list[View], columns: Columns) -> ImageLevelLabels:
        images, labels, search_paths, supervised_paths = [], [], [], []
        for index, view in enumerate(views):
            for label in view.image_labels:
                search, supervised = self.rule.split_label_path(
                    self.tree, label, len(view.image_labels) == 1
                )
                images.append(index)
                labels.append(label)
                search_paths.append(search)
                supervised_paths.append(supervised + columns.get_other_column(label))
        return ImageLevelLabels(
            images=_indices([*images, 0]),
            search_paths=columns.build_masks(search_paths),
            supervised_paths=columns.build_masks(supervised_paths),
            novel=_floats([*(self.rule.is_novel(self.tree, label) for label in labels), 0]),
            weights=_floats(self._get_label_weights(labels)),
        )

    def _get_label_weights(self, labels: Any) -> np.ndarray:
        """Each label's class weight, and 0 for the padding row. The unknown class, -1, has 1."""
        known = np.ones(len(self.tree)) if self.class_weights is None else self.class_weights
        return np.append(np.append(known, 1)[labels], 0)


@dataclass(frozen=True)
class ClassifierEncoder:
    """Gives a classifier's (B,) labels and (B,) weights. Of an image's labels, one is drawn."""

    class_weights: np.ndarray

    def __call__(self, views: list[View], rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        labels = _indices([rng.choice(view.image_labels) for view in views])
        return labels, _floats(self.class_weights[labels])


def pad_targets(targets: Targets) -> Targets:
    """Pad every axis of varying length to a power of two. The loss stays the same.

    The new rows have a weight of 0, and each new class column is a sibling group of its own.
    """
    columns, negatives = targets.columns, targets.negatives

    def pad_axis(array: np.ndarray, axis: int, mode: Any = "constant") -> np.ndarray:
        length, widths = array.shape[axis], [(0, 0)] * array.ndim
        widths[axis] = 0, max(MIN_PADDED_LENGTH, 1 << (length - 1).bit_length()) - length
        return np.pad(array, widths, mode)

    def pad_rows(table: Any) -> Any:
        arrays = (pad_axis(array, 0, "edge") for array in table)  # the last row is padding already
        return type(table)(*arrays)

    nodes, positives, labels = (
        pad_axis(columns.nodes, 0),
        pad_rows(targets.positives),
        pad_rows(targets.image_labels),
    )
    groups = _indices([*columns.sibling_groups, *range(len(columns.nodes), len(nodes))])
    return targets._replace(
        columns=ClassColumns(nodes, groups, pad_axis(columns.has_logit, 0)),
        positives=positives._replace(paths=pad_axis(positives.paths, 1)),
        negatives=negatives._replace(
            ground_truth=pad_axis(negatives.ground_truth, 1),
            class_paths=pad_axis(pad_axis(negatives.class_paths, 0), 1),
            labelled_classes=pad_axis(negatives.labelled_classes, 1),
        ),
        image_labels=labels._replace(
            search_paths=pad_axis(labels.search_paths, 1),
            supervised_paths=pad_axis(labels.supervised_paths, 1),
        ),
    )


def _pad_boxes(views: list[View]) -> np.ndarray:
    padded = np.zeros((len(views), max(1, *(len(view.boxes) for view in views)), 4), np.float32)
    for row, view in zip(padded, views, strict=True):
        row[: len(view.boxes)] = view.boxes
    return padded
