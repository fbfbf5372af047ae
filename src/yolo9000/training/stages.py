"""The stages of a run. Each is one call of Keras's `fit`, with its own optimizer and schedule."""

from dataclasses import dataclass
from typing import Literal

from yolo9000.training.initialization import ModelInitializer
from yolo9000.training.recipes import LEARNING_RATES, Recipe

FINE_TUNING_FACTOR = 0.2  # on the learning rate, as the full rate degrades pretrained layers


@dataclass(frozen=True)
class Stage:
    """One part of a run.

    Attributes:
        inputs: "features" trains the neck and heads on a frozen backbone's feature maps. "images"
            trains the whole network, apart from the layers that the user froze.
        start, end: The run's progress, from 0 to 1, at which it begins and ends.
        peak_rate: The highest learning rate of its schedule.
        freezes_statistics: Whether the backbone's batch norm keeps its pretrained statistics.
        fits_class_statistics: Whether it ends by fitting class prototypes and a discriminant, which
            hold only while the backbone stays frozen.
    """

    inputs: Literal["features", "images"]
    start: float
    end: float
    peak_rate: float
    freezes_statistics: bool = False
    fits_class_statistics: bool = False


def build_stages(
    initializer: ModelInitializer,
    recipe: Recipe,
    layers: str,
    frozen_fraction: float,
    has_boxes: bool,
) -> tuple[Stage, ...]:
    """The stages of a run whose pretrained backbone is frozen for this fraction of it."""
    rate = recipe.learning_rate or LEARNING_RATES[recipe.optimizer]
    if not frozen_fraction:
        if initializer.load_into and layers == "all" and not recipe.learning_rate:
            rate *= FINE_TUNING_FACTOR
        return (Stage("images", 0, 1, rate),)
    if frozen_fraction == 1:
        return (Stage("features", 0, 1, rate, fits_class_statistics=has_boxes),)
    assert initializer.preset.pretrained
    tuning_rate = initializer.preset.pretrained.tuning_rate * rate / LEARNING_RATES["adamw"]
    return (
        Stage("features", 0, frozen_fraction, rate),
        Stage("images", frozen_fraction, 1, tuning_rate, freezes_statistics=True),
    )
