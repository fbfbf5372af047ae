"""The two training recipes, `fast` and `paper`, and their schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from yolo9000.data.assignment import CentreMatcher, LabelRuleName, Matcher
from yolo9000.data.augment import (
    Augmentation,
    DarknetAugmentation,
    Flips,
    PhotoAugmentation,
    WindowAugmentation,
)
from yolo9000.data.images import Resize, Size
from yolo9000.data.targets import PAPER_LOSS, LossSettings
from yolo9000.presets import INPUT_MULTIPLE
from yolo9000.training.settings import LearningSettings

# From yolov2-voc.cfg. A shorter run keeps these proportions.
DARKNET_STEPS = 80_200
DARKNET_BURN_IN = 1000
DARKNET_DROPS = (40_000, 60_000)
# Darknet trains its 416 px network at 320 to 608 px, and ends with 200 steps at the largest.
SCALE_RANGE = (320 / 416, 608 / 416)
LARGEST_SCALE = 608
STEPS_PER_SCALE = 10
LAST_SCALE_FROM = 1 - 200 / DARKNET_STEPS

WARM_UP_FRACTION = 0.05  # of the cosine schedule
LEARNING_RATES = {"muon": 5e-3, "adamw": 5e-3, "sgd": 1e-3}


def compute_darknet_schedule(progress: float) -> float:
    """The factor on the learning rate: a burn-in, then two tenfold drops."""
    step = progress * DARKNET_STEPS
    return min(1, step / DARKNET_BURN_IN) ** 4 * 0.1 ** sum(step >= s for s in DARKNET_DROPS)


def compute_cosine_schedule(progress: float) -> float:
    """The factor on the learning rate: a linear warm-up, and a cosine decay to 0.01."""
    return min(1, 0.05 + progress / WARM_UP_FRACTION) * (
        0.505 + 0.495 * math.cos(math.pi * progress)
    )


def compute_training_scales(size: Size) -> list[Size]:
    """The input sizes of multi-scale training, smallest first."""
    long_side = max(size)
    low, high = (round(long_side * factor / INPUT_MULTIPLE) for factor in SCALE_RANGE)
    high = min(high, max(LARGEST_SCALE, long_side) // INPUT_MULTIPLE)
    cells = [np.rint(np.multiply(size, count / long_side)) for count in range(low, high + 1)]
    return [(max(2, int(w)) * INPUT_MULTIPLE, max(2, int(h)) * INPUT_MULTIPLE) for w, h in cells]


def get_scale_for_step(
    scales: Sequence[Size], seed: int, progress_at: Callable[[int], float], step: int
) -> Size:
    """The input size of a step: a random one every few steps, and the largest at the end."""
    if len(scales) == 1 or progress_at(step) >= LAST_SCALE_FROM:
        return scales[-1]
    rng = np.random.default_rng([seed, step // STEPS_PER_SCALE])
    return scales[int(rng.integers(len(scales)))]


@dataclass(frozen=True)
class Recipe:
    """How to train.

    Attributes:
        schedule: Maps progress from 0 to 1 to a factor on the learning rate.
        multi_scale: Change the input size every few steps, instead of training on crops.
        ema: Validate and save an exponential moving average of the weights.
        balance: Rare classes' boxes are weighted by their rarity to this power.
        label_ratio: Images with image-level labels for each boxed image in a batch.
        label_smoothing: The fraction of a classifier's target that is spread over all leaves.
        epochs, minutes: The run's length when the user gives none: whichever ends first.
        learning_rate, precision, flips: None leaves these to the model, the device and the data.
        discriminant: End a run on a frozen backbone by adding a linear discriminant to the heads.
        new_views: The fraction of a batch of cached features that is new views. None takes the
            fraction at which the backbone and the neck keep equally many cores busy.
        channel_dropout: The fraction of channels that is dropped from wide cached feature maps.
        is_anchor_free: Predict one box in each cell, instead of fitting anchors to the data.
        refines_edges: Add edge voting to a network whose first feature map is fine enough.
        crops_views: Train on crops of a large input, instead of on views of its whole size.
        measured_flips: The flips that a measurement on the data may allow. Empty keeps the
            augmentation's own.
        adapts_augmentation: Measure fixed positions and domain shifts, and augment against them.
        classifier_batch: The default batch size of a classifier.
        image_memory: The default size of the image cache, in MB.
        enlarges_images: Whether the cache holds small images at the input's size.
    """

    name: str
    loss: LossSettings
    matcher: Matcher | CentreMatcher
    centre_range: float
    augment: Augmentation
    resize: Resize
    multi_scale: bool
    schedule: Callable[[float], float]
    optimizer: str
    warm_up_images: int
    ema: bool
    balance: float
    label_rule: LabelRuleName
    label_ratio: float
    label_smoothing: float
    nms: float
    epochs: int
    minutes: float | None
    learning_rate: float | None = None
    precision: str | None = None
    flips: Flips | None = None
    discriminant: bool = True
    new_views: float | None = None
    channel_dropout: float = 0.1
    is_anchor_free: bool = False
    refines_edges: bool = False
    crops_views: bool = True
    measured_flips: tuple[Flips, ...] = ("none", "mirror", "all")
    adapts_augmentation: bool = True
    classifier_batch: int = 64
    image_memory: float = 768
    enlarges_images: bool = True


RECIPES = {
    "fast": Recipe(
        name="fast",
        loss=LossSettings(image_label=0.5),  # more would loosen the boxes of those classes
        matcher=Matcher(reach=1.0, anchor_iou=0.6),
        centre_range=2.5,
        augment=WindowAugmentation(),
        resize="letterbox",
        multi_scale=False,
        schedule=compute_cosine_schedule,
        optimizer="muon",
        warm_up_images=0,
        ema=True,
        balance=0.25,
        label_rule="ancestor",
        label_ratio=2.0,
        label_smoothing=0.1,
        nms=0.6,
        epochs=100,
        minutes=4.5,
    ),
    "paper": Recipe(
        name="paper",
        loss=PAPER_LOSS,
        matcher=Matcher(),
        centre_range=1.0,
        augment=DarknetAugmentation(),
        resize="stretch",
        multi_scale=True,
        schedule=compute_darknet_schedule,
        optimizer="sgd",
        warm_up_images=12_800,
        ema=False,
        balance=0.0,
        label_rule="paper",
        label_ratio=4.0,
        label_smoothing=0.0,
        nms=0.45,
        epochs=160,
        minutes=None,
        measured_flips=(),
        adapts_augmentation=False,
    ),
}
PRETRAINED_RECIPE = replace(
    RECIPES["fast"],
    loss=LossSettings(box=3.0, focal=True),
    matcher=CentreMatcher(),
    augment=PhotoAugmentation(),
    resize="stretch",
    nms=0.45,
    minutes=4.3,  # leaves time for the discriminant and the report
    is_anchor_free=True,
    refines_edges=True,
    crops_views=False,
    measured_flips=("none", "mirror"),  # the backbone was trained on upright photos
    adapts_augmentation=False,
    classifier_batch=16,
    image_memory=256,  # the backbone costs far more than decoding
    enlarges_images=False,
)
"""The fast recipe on a pretrained backbone."""


def resolve_recipe(settings: LearningSettings, on_backbone: bool, with_anchors: bool) -> Recipe:
    """The named recipe, with the user's choices in place of its own."""

    def get_overrides(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(settings, name)) is not None}

    recipe = RECIPES[settings.recipe]
    if on_backbone and settings.recipe == "fast":
        recipe = (
            replace(PRETRAINED_RECIPE, matcher=recipe.matcher, is_anchor_free=False)
            if with_anchors
            else PRETRAINED_RECIPE
        )
    recipe = replace(
        recipe,
        **get_overrides("optimizer", "learning_rate", "precision", "flips", "nms"),
        **get_overrides("warm_up_images", "label_rule", "label_ratio"),
    )
    scales: dict[str, Any] = {
        "classes" if name == "class" else name: scale
        for name, scale in settings.loss_weights.items()
    }
    loss = replace(
        recipe.loss,
        soft_choice=recipe.label_rule == "ancestor",
        **get_overrides("box_loss", "ignore_iou"),
        **scales,
    )
    return replace(recipe, loss=loss)
