"""Choosing the model when the user names none, from the data and the time available."""

from dataclasses import dataclass

import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import clip_boxes, get_box_sizes, iou
from yolo9000.data import statistics
from yolo9000.data.images import Size, get_array_size, read_reduced, resize_image
from yolo9000.data.sample import Sample
from yolo9000.errors import InputError
from yolo9000.presets import PRESETS
from yolo9000.training.datasets import TrainingData, sample_for_statistics
from yolo9000.training.recipes import PRETRAINED_RECIPE
from yolo9000.training.settings import LengthSettings, NetworkSettings
from yolo9000.training.time_budget import (
    ASSUMED_CORE_COUNT,
    VIEW_FRACTION,
    choose_budgeted_input_size,
    compute_time_limit,
)

COMPARED_IMAGES, BOXES_PER_IMAGE = 100, 8
THUMBNAIL_SIDE, MARGIN = (8, 8), 0.2
COLOUR_LEVELS = 6
BACKGROUND = -2  # a label; -1 is a box of unknown class
# Microscope images and drawn shapes reach both limits, and photos fall far short of one.
MIN_COLOUR_SIMILARITY, MIN_THUMBNAIL_F1 = 0.7, 0.75
MIN_OBJECT_SIDE = (
    12  # input pixels of the median object, below which DINOv2's patches are too coarse
)
MIN_VIEWS = 100  # that DINOv2 must have time to compute


@dataclass(frozen=True)
class ModelSelection:
    """A preset that the run chose. `problem` says why a better one could not be downloaded."""

    model: str
    reason: str
    problem: str | None = None


def choose_model(
    network: NetworkSettings, recipe: str, length: LengthSettings, data: TrainingData
) -> ModelSelection:
    """The preset to train when the user names none."""
    if recipe == "paper" or network.width or network.anchors:
        return ModelSelection("nano", "the options given are for Darknet-19")
    if _is_low_variance_dataset(
        subsample_evenly(
            data.boxed_for_statistics or sample_for_statistics(data.image_labelled), COMPARED_IMAGES
        )
    ):
        return ModelSelection(
            "nano", "the images are uniform and simple, so the quickest model will do"
        )
    return _choose_for_photos(
        network.input_size, compute_time_limit(length, PRETRAINED_RECIPE, data), data
    )


def fetch_or_fall_back(choice: ModelSelection) -> ModelSelection:
    """Download the chosen preset's weights. If that fails, choose `nano`, which needs none."""
    try:
        PRESETS[choice.model].fetch_weights()
    except InputError as error:
        problem = (
            f"{error}\nTraining nano from scratch instead, which is far less accurate on photos."
        )
        return ModelSelection("nano", f"{choice.model} could not be downloaded", problem)
    return choice


def _choose_for_photos(
    given_size: Size | None, seconds: float | None, data: TrainingData
) -> ModelSelection:
    dinov2 = PRESETS["dinov2"]
    size = (dinov2.classifier_side,) * 2
    if data.boxed:
        size = given_size or choose_budgeted_input_size(dinov2, data, seconds)
        if (
            statistics.compute_relative_object_size(data.boxed_for_statistics, 50)
            * np.sqrt(np.prod(size))
            < MIN_OBJECT_SIDE
        ):
            return ModelSelection(
                "mobilenet", "the objects are small, and it is fast on a large input"
            )
    assert dinov2.pretrained
    if (
        seconds
        and ASSUMED_CORE_COUNT * VIEW_FRACTION * seconds
        < MIN_VIEWS * dinov2.pretrained.view.estimate_seconds(size)
    ):
        return ModelSelection(
            "mobilenet", "the images vary like photos, and dinov2 needs more time"
        )
    return ModelSelection("dinov2", "the images vary like photos, where it is the most accurate")


def _is_low_variance_dataset(samples: list[Sample]) -> bool:
    """Whether the images share their colours, and raw pixels suffice to classify the boxes."""
    images = [read_reduced(sample.image, lambda size: (320, 320))[0] for sample in samples]
    if _compute_colour_similarity(images) < MIN_COLOUR_SIMILARITY:
        return False
    return not len(samples[0].boxes) or _compute_thumbnail_f1(samples, images) >= MIN_THUMBNAIL_F1


def _compute_colour_similarity(images: list[np.ndarray]) -> float:
    """The median overlap of two images' colour histograms (Bhattacharyya's), from 0 to 1."""
    roots = []
    for pixels in images:
        levels = resize_image(pixels, (24, 24)).reshape(-1, 3).astype(int) * COLOUR_LEVELS // 256
        counts = np.bincount(levels @ COLOUR_LEVELS ** np.arange(3), minlength=COLOUR_LEVELS**3)
        roots.append(np.sqrt(counts / counts.sum()))
    return float(np.median(np.inner(roots, roots)))


def _compute_thumbnail_f1(samples: list[Sample], images: list[np.ndarray]) -> float:
    """The mean F1 of classifying each box's thumbnail by its nearest neighbour in another image.

    Boxes of the same sizes at random positions are the background class.
    """
    rng, rows = np.random.default_rng(0), []
    for index, (sample, pixels) in enumerate(zip(samples, images, strict=True)):
        size = get_array_size(pixels)
        boxes = sample.boxes * np.tile(np.divide(size, sample.size), 2)
        chosen = rng.permutation(len(boxes))[:BOXES_PER_IMAGE]
        extents = get_box_sizes(boxes[chosen])
        corners = rng.random(extents.shape) * (size - extents)
        others = np.hstack([corners, corners + extents])
        others = others[iou(others[:, None], boxes).max(axis=1) < 0.3]
        crops = np.vstack([boxes[chosen], others])
        crops = clip_boxes(
            crops + np.hstack([-get_box_sizes(crops), get_box_sizes(crops)]) * MARGIN, size
        )
        labels = [*sample.labels[chosen], *[BACKGROUND] * len(others)]
        for (x0, y0, x1, y1), label in zip(crops.round().astype(int), labels, strict=True):
            if x1 > x0 and y1 > y0:
                small = resize_image(pixels[y0:y1, x0:x1], THUMBNAIL_SIDE).astype(np.float32)
                rows.append(((small - small.mean(axis=(0, 1))).ravel(), label, index))
    if not rows:
        return 0.0
    thumbnails, ground_truth, image_indices = map(np.array, zip(*rows, strict=True))
    distances = np.square(thumbnails).sum(axis=1) - 2 * thumbnails @ thumbnails.T
    distances[image_indices[:, None] == image_indices] = np.inf
    predicted, scores = ground_truth[distances.argmin(axis=1)], []
    for label in set(ground_truth) - {BACKGROUND}:
        is_predicted, is_true = predicted == label, ground_truth == label
        scores.append(2 * np.sum(is_predicted & is_true) / (is_predicted.sum() + is_true.sum()))
    return float(np.mean(scores or 0))
