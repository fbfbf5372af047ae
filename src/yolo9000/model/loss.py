"""YOLO9000's losses, in the order of a training step.

Sections are those of Redmon and Farhadi, "YOLO9000: Better, Faster, Stronger" (arXiv 1612.08242).

- `DetectionLoss` is the switch between the next two: section 4, "Joint classification and
  detection".
- `compute_region_loss` trains on images with boxes. Section 2 describes its anchors and box coding.
  The paper does not write the loss out, so its terms follow Darknet's `[region]` layer.
- `compute_image_level_loss` trains on images that have only an image-level label: section 4, "Joint
  classification and detection".
- `TreeLoss` trains a classifier over a WordTree: section 4, "Hierarchical classification".

With `PAPER_LOSS` as their settings these are the paper's losses. The defaults are the `fast`
recipe's. `Targets` defines the letters in the shapes.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import EPSILON, Array, compute_box_areas, get_box_centres, get_box_sizes, iou
from yolo9000.data.grid import Grid
from yolo9000.data.targets import ClassColumns, LossSettings, Targets
from yolo9000.model.head import Predictions, TreeColumns, compute_sibling_log_softmax
from yolo9000.wordtree import WordTree

TERMS = ("box", "object", "background", "class", "image_label")  # the loss is their sum
METRICS = ("iou", "recall")  # logged with the terms, as Darknet logs them
RECALL_IOU = 0.5
WARM_UP_SCALE = 0.01  # Darknet's weight for pulling early predictions towards their anchors

# Edge voting is trained on boxes with at least this IoU, after noise relative to their sides.
MIN_EDGE_IOU, EDGE_NOISE = 0.35, 0.09
NOISE_PERIOD, NOISE_FREQUENCIES = 101, np.array([1.0, 1.7, 2.3, 2.9], np.float32)

# Section 4 assumes that the box chosen for an image-level label has at least this IoU.
OBJECTNESS_FLOOR = 0.3
# With `soft_choice`, anchors share an image-level label in proportion to their score to this power.
SOFT_ASSIGNMENT_EXPONENT = 2.0
# Such a label has no weight if the best score is below the first value, since the object has not
# been found, and has its full weight from the second.
DETECTED_OBJECTNESS_RANGE = (0.03, 0.13)
LABEL_CANDIDATES = 128  # anchors that compete for an image-level label, if there are box-mean heads

# In a partly labelled image, this many anchors of the highest objectness may lie on unlabelled
# objects. They keep a small part of their background loss, so that false positives still cost.
UNLABELLED_CANDIDATES = 256
UNLABELLED_WEIGHT = 0.02


@dataclass(frozen=True)
class DetectionLoss:
    """YOLO9000's joint loss, which switches between the region loss and the image-level loss.

    An image with boxes trains localisation, objectness and classification. An image with only an
    image-level label trains the classification of the anchors most likely to hold its object.
    The switch is a mask, so one batch may hold both kinds of image.

    A call returns scalars by name. The loss is the sum of `box`, `object`, `background`, `class`
    and `image_label`. `iou` is the mean IoU of the positive samples with their ground truth, and
    `recall` is the fraction of them above 0.5.

    Attributes:
        settings: The weight and the form of each term.
        image_labels: False saves time if the data has no image-level labels.
        partly_labelled: False saves time if every image with boxes is labelled for all classes.
        warm_up: False saves time if no batch's targets have `warm_up` set.
    """

    settings: LossSettings = field(default_factory=LossSettings)
    image_labels: bool = True
    partly_labelled: bool = True
    warm_up: bool = True

    def __call__(self, predictions: Predictions, targets: Targets) -> dict[str, Array]:
        # An image-level label does not say where the object is, so its image gives the region loss
        # no negative samples. Without boxes it has no positive samples either.
        negative_mask = targets.negatives.mask * (1 - targets.has_image_label[:, None])
        terms = compute_region_loss(
            predictions, targets, negative_mask, self.settings, self.partly_labelled, self.warm_up
        )
        if not self.image_labels:
            return terms | {"image_label": ops.zeros(())}
        return terms | {
            "image_label": compute_image_level_loss(predictions, targets, self.settings)
        }


def compute_region_loss(
    predictions: Predictions,
    targets: Targets,
    negative_mask: Array,
    settings: LossSettings,
    partly_labelled: bool,
    has_warm_up: bool = True,
) -> dict[str, Array]:
    """YOLOv2's loss on images with boxes (section 2, and Darknet's `[region]` layer).

    Positive samples get the localisation loss `box`, the objectness loss `object`, whose target
    is their IoU, and the classification loss `class`. The negative samples in the (B, N) mask
    get the objectness loss `background`. Returns those four terms and the `METRICS`.
    """
    positives, grid = targets.positives, predictions.grid
    raw = predictions.gather_raw_outputs(positives.images, positives.anchors)
    priors = ops.take(targets.priors, positives.anchors, axis=0)
    boxes = grid.decode(raw, priors, ops)
    ious = iou(boxes, positives.boxes, ops)
    fixed_ious = ops.stop_gradient(ious)

    if settings.box_loss == "iou":
        localisation = _compute_distance_iou_loss(boxes, positives.boxes, ious)
    else:
        localisation = _compute_squared_box_error(grid, raw, priors, boxes, targets, settings)
    if predictions.edge_voting:
        localisation += _compute_edge_loss(predictions, targets, ops.stop_gradient(boxes))
    objectness = _compute_objectness_loss(raw[..., 4], fixed_ious, settings)
    classification = _compute_classification_loss(predictions, targets)
    background = _compute_background_loss(
        predictions, targets, negative_mask, settings, partly_labelled
    )
    warm_up = _compute_warm_up_loss(predictions, targets, negative_mask) if has_warm_up else 0.0

    weights = positives.weights
    sums = {
        "box": settings.box * ops.sum(weights * localisation) + warm_up,
        "object": settings.object * ops.sum(weights * objectness),
        "background": settings.background * background,
        "class": settings.classes * ops.sum(weights * classification),
    }
    count, batch_size = ops.maximum(ops.sum(weights), EPSILON), _get_batch_size(predictions)
    divisor = batch_size if settings.per_image else ops.maximum(count, batch_size)
    return {name: total / divisor for name, total in sums.items()} | {
        "iou": ops.sum(weights * fixed_ious) / count,
        "recall": ops.sum(weights * ops.cast(fixed_ious > RECALL_IOU, "float32")) / count,
    }


def compute_image_level_loss(
    predictions: Predictions, targets: Targets, settings: LossSettings
) -> Array:
    """The loss on image-level labels (section 4, "Joint classification and detection").

    Each label goes to the anchors most likely to hold its object. They get the classification
    loss, and their objectness is raised if it is below a floor. Box coordinates get no gradient.
    """
    labels = targets.image_labels
    objectness = ops.take(predictions.raw[..., 4], labels.images, axis=0)
    if predictions.mean_heads:
        candidates, logits = predictions.select_top_candidates(
            labels.images, LABEL_CANDIDATES, targets
        )
        objectness = ops.take_along_axis(objectness, candidates, axis=1)
    else:
        logits = predictions.compute_all_class_logits(labels.images, targets.columns.nodes)
    log_p = _log_softmax(logits, targets.columns)

    log_scores = ops.log_sigmoid(objectness) + ops.einsum("lns,ls->ln", log_p, labels.search_paths)
    assignment = _assign_labels(ops.stop_gradient(log_scores), settings)
    losses = -settings.image_label * ops.einsum("lns,ls->ln", log_p, labels.supervised_paths)
    floor = _compute_objectness_floor_loss(objectness, settings)
    losses += settings.object * (floor if settings.always_floor else labels.novel[:, None] * floor)

    count = ops.maximum(ops.sum(labels.weights), EPSILON)
    divisor = _get_batch_size(predictions) if settings.per_image else count
    return ops.sum(labels.weights[:, None] * assignment * losses) / divisor


def _compute_edge_loss(predictions: Predictions, targets: Targets, boxes: Array) -> Array:
    """(M,) distance-IoU losses of the positive samples' boxes after edge voting."""
    positives, size = targets.positives, ops.tile(targets.input_size, [2])
    # Boxes fit training images better than new ones. Noise from the anchor's index makes up for
    # that, and needs no random state in a checkpoint.
    phases = ops.cast(positives.anchors % NOISE_PERIOD, "float32")[:, None]
    phases = phases * ops.convert_to_tensor(NOISE_FREQUENCIES)
    boxes = boxes + EDGE_NOISE * ops.sin(phases) * ops.tile(get_box_sizes(boxes), [1, 2])
    is_near = ops.cast(iou(boxes, positives.boxes, ops) > MIN_EDGE_IOU, "float32")
    refined = predictions.refine_boxes(positives.images, boxes / size) * size
    ious = iou(refined, positives.boxes, ops)
    return is_near * _compute_distance_iou_loss(refined, positives.boxes, ious)


def _compute_distance_iou_loss(boxes: Array, ground_truth: Array, ious: Array) -> Array:
    """1 - IoU, plus the centres' distance over the enclosing box's diagonal, squared."""
    far = ops.maximum(boxes[:, 2:], ground_truth[:, 2:])
    near = ops.minimum(boxes[:, :2], ground_truth[:, :2])
    offsets = get_box_centres(boxes) - get_box_centres(ground_truth)
    return 1 - ious + _sum_half_squares(offsets) / _sum_half_squares(far - near)


def _compute_squared_box_error(
    grid: Grid, raw: Array, priors: Array, boxes: Array, targets: Targets, settings: LossSettings
) -> Array:
    """(M,) YOLOv2's localisation losses, or YOLOv1's if `box_loss` is "sqrt"."""
    ground_truth, size = targets.positives.boxes, targets.input_size
    offsets, log_sizes = grid.encode(ground_truth, priors, ops)
    centre = _sum_half_squares(grid.offsets(raw, priors, ops) - offsets)
    if settings.box_loss == "sqrt":
        roots = [
            ops.sqrt(get_box_sizes(corners) / size + EPSILON) for corners in (boxes, ground_truth)
        ]
        return centre + _sum_half_squares(roots[0] - roots[1])
    small_box_boost = 2 - compute_box_areas(ground_truth) / (size[0] * size[1])
    return small_box_boost * (centre + _sum_half_squares(grid.log_sizes(raw, ops) - log_sizes))


def _compute_objectness_loss(logits: Array, target: Array, settings: LossSettings) -> Array:
    if settings.squared_objectness:
        return 0.5 * ops.square(ops.sigmoid(logits) - target)
    cross_entropy = ops.softplus(logits) - logits * target
    if settings.focal:
        return 2 * ops.abs(ops.sigmoid(logits) - target) * cross_entropy
    return cross_entropy


def _compute_classification_loss(predictions: Predictions, targets: Targets) -> Array:
    """(M,) -log P(label). The loss stops at the label, so finer classes get no gradient."""
    positives = targets.positives
    logits = predictions.gather_class_logits(positives.images, positives.anchors, targets)
    return -ops.sum(positives.paths * _log_softmax(logits, targets.columns), axis=-1)


def _compute_background_loss(
    predictions: Predictions,
    targets: Targets,
    mask: Array,
    settings: LossSettings,
    partly_labelled: bool,
) -> Array:
    """The summed objectness loss of the negative samples."""
    raw, negatives = predictions.raw, targets.negatives
    if settings.ignore_iou is not None:
        boxes = predictions.grid.decode(ops.stop_gradient(raw), targets.priors, ops)
        best = ops.max(iou(boxes[:, :, None], negatives.ground_truth[:, None], ops), axis=-1)
        mask = mask * ops.cast(best <= settings.ignore_iou, "float32")
    losses = mask * _compute_objectness_loss(raw[..., 4], 0.0, settings)
    if not partly_labelled:
        return ops.sum(losses)
    candidates, unlabelled = _find_unlabelled_objects(predictions, targets)
    waived = (1 - UNLABELLED_WEIGHT) * unlabelled * ops.take_along_axis(losses, candidates, 1)
    return ops.sum(losses) - ops.sum(waived)


def _find_unlabelled_objects(predictions: Predictions, targets: Targets) -> tuple[Array, Array]:
    """(B, K) anchors, and the probability that each is on a class its image is not labelled for."""
    images, negatives = ops.arange(ops.shape(predictions.raw)[0], dtype="int32"), targets.negatives
    candidates, logits = predictions.select_top_candidates(images, UNLABELLED_CANDIDATES, targets)
    log_p = _log_softmax(ops.stop_gradient(logits), targets.columns)
    probabilities = ops.exp(ops.matmul(log_p, ops.transpose(negatives.class_paths)))
    return candidates, 1 - ops.sum(probabilities * negatives.labelled_classes[:, None], axis=-1)


def _compute_warm_up_loss(predictions: Predictions, targets: Targets, mask: Array) -> Array:
    """Early in training, Darknet pulls each negative sample's box towards its anchor."""
    raw = predictions.raw
    errors = _sum_half_squares(predictions.grid.offsets(raw, targets.priors, ops) - 0.5)
    errors += _sum_half_squares(raw[..., 2:4])
    return WARM_UP_SCALE * targets.warm_up[0] * ops.sum(mask * errors)


def _assign_labels(log_scores: Array, settings: LossSettings) -> Array:
    """(L, anchors) the part of each image-level label that goes to each anchor."""
    if not settings.soft_choice:
        return ops.one_hot(ops.argmax(log_scores, axis=1), ops.shape(log_scores)[1])
    low, high = DETECTED_OBJECTNESS_RANGE
    confidence = (ops.exp(ops.max(log_scores, axis=1, keepdims=True)) - low) / (high - low)
    return ops.softmax(SOFT_ASSIGNMENT_EXPONENT * log_scores) * ops.clip(confidence, 0, 1)


def _compute_objectness_floor_loss(logits: Array, settings: LossSettings) -> Array:
    if settings.squared_objectness:
        return 0.5 * ops.square(ops.relu(OBJECTNESS_FLOOR - ops.sigmoid(logits)))
    return ops.relu(math.log(OBJECTNESS_FLOOR) - ops.log_sigmoid(logits))


def _log_softmax(logits: Array, columns: ClassColumns) -> Array:
    """log P(node | parent) from (..., S) logits."""
    rows = ops.reshape(logits * columns.has_logit, (-1, ops.shape(logits)[-1]))
    return ops.reshape(compute_sibling_log_softmax(rows, columns.sibling_groups), ops.shape(logits))


def _sum_half_squares(differences: Array) -> Array:
    return 0.5 * ops.sum(ops.square(differences), axis=-1)


def _get_batch_size(predictions: Predictions) -> Array:
    return ops.cast(ops.shape(predictions.raw)[0], "float32")


@keras.saving.register_keras_serializable("yolo9000")
class TreeLoss(keras.losses.Loss):
    """Cross-entropy over a WordTree, for any model that ends in one logit for each node.

    It is -log P(label), from (...) node indices and (..., len(tree)) logits. A label may lie at
    any depth: the loss stops there, and the nodes below it get no gradient.

    Args:
        smoothing: The fraction of the target that is spread evenly over all leaves.
    """

    def __init__(self, tree: WordTree, smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._columns, self.smoothing = TreeColumns(tree), smoothing
        columns, tree = self._columns, self._columns.tree
        self._paths = columns.build_path_table(list(map(columns.get_target_path, range(len(tree)))))
        leaves = self._paths[tree.heights[:-1] == 0]
        self._uniform = np.bincount(leaves.ravel(), minlength=len(columns.nodes) + 1) / len(leaves)

    def call(self, y_true: Array, y_pred: Array) -> Array:
        paths = ops.take(self._paths, ops.reshape(ops.cast(y_true, "int32"), (-1,)), axis=0)
        log_p = self._columns.log_softmax(y_pred)
        label = ops.sum(ops.take_along_axis(log_p, paths, axis=1), axis=1)
        uniform = ops.sum(log_p * ops.cast(self._uniform, "float32"), axis=1)
        losses = (self.smoothing - 1) * label - self.smoothing * uniform
        return ops.reshape(losses, ops.shape(y_pred)[:-1])

    def get_config(self) -> dict[str, Any]:
        config = {"tree": self._columns.tree.to_config(), "smoothing": self.smoothing}
        return {**super().get_config(), **config}
