"""Defaults that are measured on the training data: sizes, flips and domain shifts."""

import math
from collections import defaultdict

import cv2
import numpy as np

from yolo9000.arrays import subsample_evenly
from yolo9000.boxes import get_box_centres, get_box_sizes
from yolo9000.data.augment import DomainShift, Flips
from yolo9000.data.batches import ImageCache
from yolo9000.data.bit_depth import IntensityRange, measure_intensity_range
from yolo9000.data.images import (
    Resize,
    Size,
    compute_resized_size,
    decode_image,
    has_deep_pixels,
    resize_image,
)
from yolo9000.data.sample import Sample
from yolo9000.presets import INPUT_MULTIPLE, Preset, round_to_stride

# Sizes and positions.
FIXED_POSITION_SPREAD = 0.12  # of the image; objects spread evenly over it deviate by 0.29
WHOLE_VIEW_SIDE = 320
SMALL_OBJECT_PERCENTILE = 10
# How many of the finest cells a small object should span. A joint run gains more from seeing
# more images than from seeing them larger.
SMALL_OBJECT_CELLS, JOINT_SMALL_OBJECT_CELLS = 2.4, 1.75
MAX_ENLARGEMENT = 1.3  # a frozen backbone sees more in a slightly enlarged image

INTENSITY_IMAGES = 300

# Flips.
THUMBNAIL_SIDE = (8, 8)
FLIP_IMAGES = 500
MIN_FLIP_EXAMPLES = 8  # of a class
ASYMMETRY_NOISE_FLOOR = 0.3  # of a thumbnail's variance
MAX_VERTICAL_ASYMMETRY = 0.02  # the mean over the classes, for vertical flips
MAX_HORIZONTAL_ASYMMETRY = 0.4  # of any class, for horizontal flips

# Domain shifts.
COLOUR_IMAGES = 200
PIXEL_STEP = 4
COLOUR_NOISE = 25.0  # added variance, so that a colour that one set lacks is not amplified
COLOUR_SHIFT_TOLERANCE = 10.0  # levels of 255 by which a typical pixel may differ within one domain
SIZE_SHIFT_TOLERANCE = 1.15  # the factor by which the image size may differ within one domain

_Appearance = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The (3,) mean colour, the mean (3, 3) covariance within an image, and the (2,) typical size."""


def compute_class_balanced_weights(samples: list[Sample]) -> np.ndarray:
    """A weight for each box, such that all classes have the same total, as they do in mAP."""
    labels = np.concatenate([sample.labels for sample in samples]) + 1  # -1 is a class here
    # The constant keeps a class with a few unusual boxes from dominating.
    return 1 / (np.bincount(labels)[labels] + 10)


def choose_input_size(samples: list[Sample], preset: Preset, joint: bool = False) -> Size:
    """The smallest input, shaped like the images, in which a small object spans a few cells."""
    small_object = (JOINT_SMALL_OBJECT_CELLS if joint else SMALL_OBJECT_CELLS) * min(preset.strides)
    fractions = np.concatenate(
        [np.sqrt(get_box_sizes(s.boxes).prod(axis=1)) / max(s.size) for s in samples]
    )
    small = np.percentile(
        fractions,
        SMALL_OBJECT_PERCENTILE,
        weights=compute_class_balanced_weights(samples),
        method="inverted_cdf",
    )
    image_sizes = np.array([sample.size for sample in samples])
    long_sides = image_sizes.max(axis=1)
    target_side = np.clip(small_object / small, *preset.long_side)
    long_side = round(min(target_side, np.median(long_sides)) / INPUT_MULTIPLE)
    shape = np.percentile(image_sizes / long_sides[:, None], 90, axis=0)
    width, height = (max(2, math.ceil(side * long_side - 0.25)) * INPUT_MULTIPLE for side in shape)
    return width, height


def choose_photo_size(samples: list[Sample], preset: Preset, largest: float) -> Size:
    """The input that photos are stretched to: large enough for their small objects, if it can be.

    `largest`, and the preset's range, limit the side of a square of that area.
    """
    image_sizes = np.array([sample.size for sample in samples])
    native_side = np.median(np.sqrt(image_sizes.prod(axis=1)))
    small, pretrained = (
        compute_relative_object_size(samples, SMALL_OBJECT_PERCENTILE),
        preset.pretrained,
    )
    required_scale = SMALL_OBJECT_CELLS * min(preset.strides) / small
    if pretrained:
        required_scale = max(pretrained.small_object / small, pretrained.usual_side)
    side = min(
        max(min(required_scale, largest), preset.long_side[0]), native_side * MAX_ENLARGEMENT
    )
    aspect = np.exp(np.log(image_sizes[:, 0] / image_sizes[:, 1]).mean() / 2)
    height = round_to_stride(side / aspect)
    return round_to_stride(side**2 / height), height


def compute_relative_object_size(samples: list[Sample], percentile: float) -> float:
    """A percentile of the objects' sizes, as a fraction of their image's; classes count equally."""
    fractions = np.concatenate(
        [np.sqrt((get_box_sizes(s.boxes) / s.size).prod(axis=1)) for s in samples]
    )
    weights = compute_class_balanced_weights(samples)
    return float(np.percentile(fractions, percentile, weights=weights, method="inverted_cdf"))


def compute_input_box_sizes(samples: list[Sample], input_size: Size, resize: Resize) -> np.ndarray:
    """The (n, 2) sizes of all boxes, in input pixels."""
    return np.concatenate(
        [
            get_box_sizes(s.boxes) * compute_resized_size(s.size, input_size, resize) / s.size
            for s in samples
        ]
    )


def choose_window(box_sizes: np.ndarray, input_size: Size) -> Size:
    """The size of a training view: the whole input or, if that is large, a crop that fits boxes."""
    room = np.ceil(np.percentile(box_sizes, 98, axis=0) * 1.25 / INPUT_MULTIPLE) * INPUT_MULTIPLE
    width, height = np.minimum(np.maximum(room, WHOLE_VIEW_SIDE), input_size).astype(int).tolist()
    return width, height


def choose_classifier_size(samples: list[Sample], largest: int) -> Size:
    """A square about as large as the images."""
    side = min(largest, float(np.median([max(sample.size) for sample in samples])))
    return (max(2, round(side / INPUT_MULTIPLE)) * INPUT_MULTIPLE,) * 2


def choose_intensity_range(samples: list[Sample]) -> IntensityRange | None:
    """One range for all 16-bit images, so that equal values stay equal. None if there are none."""
    deep = [sample.image for sample in samples if has_deep_pixels(sample.image)]
    return measure_intensity_range(map(decode_image, subsample_evenly(deep, INTENSITY_IMAGES)))


def compute_median_image_size(samples: list[Sample]) -> Size:
    """The size of the image whose area is the median."""
    return sorted((sample.size for sample in samples), key=math.prod)[len(samples) // 2]


def has_fixed_position(samples: list[Sample]) -> bool:
    """Whether some class is nearly always at the same spot, as when images are cropped to it."""
    if not samples:
        return False
    positions = np.concatenate([get_box_centres(sample.boxes) / sample.size for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    common = [
        label
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True)
        if count >= 8
    ]
    return any(
        positions[labels == label].std(axis=0).max() < FIXED_POSITION_SPREAD for label in common
    )


def choose_flips(boxed: list[Sample], image_labelled: list[Sample], store: ImageCache) -> Flips:
    """No flips if a class always faces one side; vertical ones too if objects have no upright."""
    classes = _collect_class_thumbnails(boxed, image_labelled, store)
    if not classes:
        return "mirror"
    if (
        max(_measure_flip_asymmetry(thumbnails, thumbnails[:, :, ::-1]) for thumbnails in classes)
        > MAX_HORIZONTAL_ASYMMETRY
    ):
        return "none"
    vertical = [_measure_flip_asymmetry(thumbnails, thumbnails[:, ::-1]) for thumbnails in classes]
    return "mirror" if np.mean(vertical) > MAX_VERTICAL_ASYMMETRY else "all"


def _collect_class_thumbnails(
    boxed: list[Sample], image_labelled: list[Sample], store: ImageCache
) -> list[np.ndarray]:
    """For each class with enough examples, (n, 8, 8, 2) maps of its brightness and its edges."""
    by_class = defaultdict(list)
    for samples in (boxed, image_labelled):
        for sample in samples[:: len(samples) // FLIP_IMAGES + 1]:
            pixels, boxes = store[sample]
            grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
            maps = np.dstack([grey, abs(cv2.Laplacian(grey, -1))])
            for label in sample.image_labels:
                by_class[label].append(resize_image(maps, THUMBNAIL_SIDE))
            for (x0, y0, x1, y1), label in zip(
                boxes.round().astype(int), sample.labels, strict=True
            ):
                if x1 > x0 and y1 > y0:
                    by_class[label].append(resize_image(maps[y0:y1, x0:x1], THUMBNAIL_SIDE))
    classes = [
        np.array(thumbnails)
        for thumbnails in by_class.values()
        if len(thumbnails) >= MIN_FLIP_EXAMPLES
    ]
    return [thumbnails / (thumbnails.std(axis=(1, 2), keepdims=True) + 1) for thumbnails in classes]


def _measure_flip_asymmetry(thumbnails: np.ndarray, flipped: np.ndarray) -> float:
    """How consistently a flip changes the examples: about 0 if at random, 1 if all alike."""
    changes = (thumbnails - flipped).reshape(len(thumbnails), -1)
    energy = np.square(changes).sum()
    between_pairs = np.square(changes.sum(axis=0)).sum() - energy
    floor = (
        ASYMMETRY_NOISE_FLOOR * changes.size
    )  # or a one-pixel shift would make a disc asymmetric
    return float(between_pairs / ((len(changes) - 1) * (energy + floor)))


def measure_domain_shifts(
    boxed: list[Sample], sources: list[list[Sample]], store: ImageCache
) -> tuple[DomainShift, ...]:
    """A shift for each source of image-level labels that looks unlike the boxed images."""
    if not sources:
        return ()
    boxed_statistics = _compute_colour_statistics(boxed, store)
    maps = (
        _fit_colour_map(boxed_statistics, _compute_colour_statistics(source, store))
        for source in sources
    )
    return tuple(
        DomainShift(colour_map, n) for n, colour_map in enumerate(maps) if colour_map is not None
    )


def _fit_colour_map(boxed: _Appearance, image_labelled: _Appearance) -> np.ndarray | None:
    """The (3, 4) affine map of RGB from one domain to the other; None if they are the same."""
    (mean, spread, size), (new_mean, new_spread, new_size) = boxed, image_labelled
    # Of the linear maps that turn one covariance into the other, this moves colours least.
    root, inverse_root = _compute_matrix_power(spread, 0.5), _compute_matrix_power(spread, -0.5)
    linear = inverse_root @ _compute_matrix_power(root @ new_spread @ root, 0.5) @ inverse_root
    change = linear - np.eye(3)
    moved = np.sqrt((np.square(new_mean - mean).sum() + np.trace(change @ spread @ change)) / 3)
    if moved < COLOUR_SHIFT_TOLERANCE and abs(np.log(size / new_size)).max() < np.log(
        SIZE_SHIFT_TOLERANCE
    ):
        return None
    return np.column_stack([linear, new_mean - linear @ mean])


def _compute_colour_statistics(samples: list[Sample], store: ImageCache) -> _Appearance:
    chosen = samples[:: len(samples) // COLOUR_IMAGES + 1]
    images = [store[sample][0][::PIXEL_STEP, ::PIXEL_STEP].reshape(-1, 3) for sample in chosen]
    spread = np.mean([np.cov(pixels.T, bias=True) for pixels in images], axis=0)
    mean = np.mean([pixels.mean(axis=0) for pixels in images], axis=0)
    return (
        mean,
        spread + COLOUR_NOISE * np.eye(3),
        np.median([sorted(s.size) for s in samples], axis=0),
    )


def _compute_matrix_power(symmetric: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return vectors * values**exponent @ vectors.T
