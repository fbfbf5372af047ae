"""A minimal Darknet cfg, a stub backbone and a synthetic dataset, for fast training tests."""

from pathlib import Path

import numpy as np

from support.common import write_file
from yolo9000 import Dataset

_LAYER = (
    "[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
)
CFG = (
    f"[net]\nwidth=64\nheight=64\n{_LAYER * 3}[dropout]\nprobability=.1\n"
    "[convolutional]\nfilters=7\nsize=1\nactivation=linear\n[region]\nanchors=2,2\nclasses=2\nsoftmax=1\n"
)


def make_squares_dataset(count=24, has_validation=True):
    """Red and green squares on black. Nothing is random, so stored runs keep their fingerprint."""
    images, boxes = np.zeros((count, 64, 64, 3), np.uint8), []
    for n, image in enumerate(images):
        x, y = 4 + n * 7 % 37, 4 + n * 11 % 41
        image[y : y + 16, x : x + 16, n % 2] = 255
        boxes.append([[x, y, x + 16, y + 16]])
    labels, splits = [[n % 2] for n in range(count)], ["train"] * (count - 8) + ["val"] * 8
    splits = splits if has_validation else None
    return Dataset.from_images(images, boxes, labels, classes=["red", "green"], splits=splits)


def make_fit_options(directory=Path(), **changes):
    cfg = write_file(Path(directory, "tiny.cfg"), CFG)
    return {
        "data": make_squares_dataset(),
        "model": cfg,
        "epochs": 6,
        "batch": 4,
        "quiet": True,
    } | changes


def build_stub_backbone():
    """A backbone with fixed weights: each cell holds the mean RGB of its four quadrants."""
    import keras

    from yolo9000.model import ConvBlock

    images = keras.Input((None, None, 3))
    fine = ConvBlock(12, 8, 8, padding=0, norm=False, activation="linear")
    coarse = ConvBlock(48, 2, 2, padding=0, norm=False, activation="linear")
    model = keras.Model(images, coarse(fine(images)), name="quarters")
    quarters = np.eye(12).reshape(2, 2, 3, 12).repeat(4, 0).repeat(4, 1) / (16 * 255)
    fine.set_weights([quarters, np.zeros(12)])
    coarse.set_weights([np.eye(48).reshape(2, 2, 12, 48), np.zeros(48)])
    return model


def make_frozen_fit_options(**changes):
    frozen = {
        "data": make_squares_dataset(),
        "backbone": build_stub_backbone(),
        "layers": "head",
        "size": 64,
    }
    return frozen | {"epochs": 6, "batch": 4, "quiet": True} | changes
