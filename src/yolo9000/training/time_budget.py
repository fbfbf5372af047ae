"""Defaults that weigh the data against the time available.

They are the length of the run, the input size for photos, and when to unfreeze a pretrained
backbone. Defaults that follow from the data alone are in `data/statistics.py`.
"""

import math
from dataclasses import replace

from yolo9000.arrays import subsample_evenly
from yolo9000.data import statistics
from yolo9000.data.images import Size
from yolo9000.inference.engines import is_gpu_available
from yolo9000.presets import INPUT_MULTIPLE, Cost, Preset
from yolo9000.training.datasets import TrainingData
from yolo9000.training.recipes import Recipe
from yolo9000.training.settings import LengthSettings

# The time budget.
ASSUMED_CORE_COUNT = 2  # fixed, so that a plan does not depend on the host
SMALL_SET_IMAGES = 1000  # images, up to which the recipe's own minutes apply
NOMINAL_SECONDS = 600.0  # the budget that is assumed when the length is given in epochs
VIEW_FRACTION = 0.4  # of the run, for the backbone's first pass over all training images
# That pass may take up to this fraction, if small objects would otherwise span less than this
# fraction of a preset's `small_object`, which is about one cell of its features.
MAX_VIEW_FRACTION, MIN_OBJECT_FRACTION = 0.75, 1 / 3
VALIDATION_FRACTION = 0.06  # of the run, for its pass over the validation images
MIN_VALIDATION_IMAGES = 48  # images
VALIDATION_PIXELS = 2.5e7  # whose cached features take about 250 MB, for each kind of label
FROZEN_FRACTION = 0.2  # of a run that goes on to train all layers
MIN_TUNING_EPOCHS = 20  # fewer epochs on all layers do not beat the frozen backbone
MAX_TUNING_SECONDS = 3600.0  # that unfreezing may add to a run whose length is given in epochs


def compute_time_limit(length: LengthSettings, recipe: Recipe, data: TrainingData) -> float | None:
    """The time limit. A large set needs fewer epochs, so the default grows with its square root."""
    if length.minutes:
        return 60 * length.minutes
    if length.epochs or not recipe.minutes:
        return None
    return (
        60
        * recipe.minutes
        * math.sqrt(max(1, len(data.boxed or data.image_labelled) / SMALL_SET_IMAGES))
    )


def choose_budgeted_input_size(preset: Preset, data: TrainingData, seconds: float | None) -> Size:
    """The input size that the objects need, limited so that the backbone can see every image."""
    images = min(
        len(data.boxed) + len(data.image_labelled), SMALL_SET_IMAGES * max(1, (seconds or 0) / 300)
    )
    side = preset.long_side[1]
    if pretrained := preset.pretrained:
        image_seconds = ASSUMED_CORE_COUNT * (seconds or NOMINAL_SECONDS) / images
        usual, largest = (
            _compute_affordable_side(pretrained.view, fraction * image_seconds)
            for fraction in (VIEW_FRACTION, MAX_VIEW_FRACTION)
        )
        small = statistics.compute_relative_object_size(
            data.boxed_for_statistics, statistics.SMALL_OBJECT_PERCENTILE
        )
        required = math.ceil(MIN_OBJECT_FRACTION * pretrained.small_object / small)
        side = min(side, largest, max(usual, required))
    return statistics.choose_photo_size(data.boxed_for_statistics, preset, side)


def _compute_affordable_side(cost: Cost, seconds: float) -> int:
    """The side of the largest square input that costs at most these seconds."""
    # Solves linear * m + square * m**2 = seconds, in a form that holds for square = 0 too.
    root, step = math.sqrt(cost.linear**2 + 4 * cost.square * seconds), INPUT_MULTIPLE // 4
    megapixels = 2 * seconds / (cost.linear + root)
    return int(1000 * math.sqrt(megapixels) / step) * step


def compute_frozen_fraction(
    preset: Preset,
    layers: str,
    data: TrainingData,
    size: Size,
    seconds: float | None,
    epochs: int | None,
) -> float:
    """The fraction of the run that trains on cached features, before all layers train."""
    if preset.pretrained is None:
        return 0.0
    if layers != "all":
        return 1.0
    if is_gpu_available():
        return FROZEN_FRACTION
    count = len(data.boxed) + len(data.image_labelled)
    images = (
        (1 - FROZEN_FRACTION)
        * ASSUMED_CORE_COUNT
        * (seconds or MAX_TUNING_SECONDS)
        / preset.pretrained.training.estimate_seconds(size)
    )
    if epochs:
        images = min(images, (1 - FROZEN_FRACTION) * epochs * count)
    needed = max(preset.pretrained.tuning_images, MIN_TUNING_EPOCHS * count)
    return FROZEN_FRACTION if images >= needed else 1.0


def limit_validation_size(
    data: TrainingData, preset: Preset, size: Size, seconds: float | None
) -> TrainingData:
    """The data with only as many validation images as the backbone has time and memory for."""
    assert preset.pretrained
    cost = (preset.detecting or preset.pretrained.view).estimate_seconds(size)
    sets = data.boxed_val, data.image_labelled_val
    count = (
        ASSUMED_CORE_COUNT
        * VALIDATION_FRACTION
        * (seconds or NOMINAL_SECONDS)
        / cost
        / sum(map(bool, sets))
    )
    count = max(MIN_VALIDATION_IMAGES, min(int(count), int(VALIDATION_PIXELS / math.prod(size))))
    if (most := max(map(len, sets))) <= count:
        return data
    note = f"validation: at most {count} of the {most} images are used, as the backbone is slow"
    boxed_val, image_labelled_val = (subsample_evenly(samples, count) for samples in sets)
    return replace(
        data, boxed_val=boxed_val, image_labelled_val=image_labelled_val, notes=[*data.notes, note]
    )
