"""Remakes the weights in data/base: `python scripts/pretrain_heads.py COCO_SET [PRESET ...]`.

Each preset's neck and heads are trained on its frozen backbone, and `dinov2`'s tuned blocks with
them. On two cores with bfloat16, the two take under an hour. docs/base.md describes the set that
the shipped weights saw.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from yolo9000.cli.runtime import configure_allocator, prepare_backend

os.environ["KERAS_BACKEND"] = "torch"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # torch's threads share their cores with the backbone
prepare_backend()

# ruff: noqa: E402
import keras
import torch
from keras import layers

from yolo9000.files import make_unique_directory, write_atomically
from yolo9000.model.backbones import dinov2
from yolo9000.model.backend import as_array
from yolo9000.model.models import BACKBONE_MODEL, NECK_MODEL, SpecModel
from yolo9000.model.networks import build_neck
from yolo9000.presets import PRESET_BACKBONES, PRESETS
from yolo9000.report.tables import create_console
from yolo9000.training.datasets import read_training_data
from yolo9000.training.feature_cache import THREADS
from yolo9000.training.initialization import ModelInitializer
from yolo9000.training.plan import make_plan
from yolo9000.training.recipes import PRETRAINED_RECIPE
from yolo9000.training.run import Run, train
from yolo9000.training.settings import Settings

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "data" / "base"
COMMON_OPTIONS = {
    "layers": "head",
    "batch": 16,
    "oversample": 0.25,
    "flips": "mirror",
    "optimizer": "adamw",
    "feature_memory": 5000,
    "image_memory": 1200,
}
OPTIONS = {"dinov2": {"size": 320, "epochs": 5}, "mobilenet": {"size": 288, "epochs": 7}}
BLOCKS_RATE = 0.03  # the factor on the learning rate for weights that start from DINOv2's
NEW_VIEWS = 0.3  # the fraction of a batch, as the blocks would overfit on few views


def build_tunable_network(strides: tuple[int, ...]) -> keras.Model:
    """The `dinov2` preset's network, arranged so that `TunedBlocks` train on cached features."""
    images = keras.Input((None, None, 3))
    backbone = keras.Model(images, dinov2.extract_pretrained_features(images), name=BACKBONE_MODEL)

    shared, fine, patches, regions = inputs = [keras.Input(x.shape[1:]) for x in backbone.outputs]
    blocks = dinov2.TunedBlocks()
    patches = layers.Concatenate()([patches, blocks(shared)])
    # Channels are dropped here and not by the cache, where that would upset the blocks' norms.
    dropped = [
        layers.Dropout(PRETRAINED_RECIPE.channel_dropout, (None, 1, 1, None))(x)
        for x in (patches, regions)
    ]
    maps = [fine, *dropped]
    neck = build_neck([feature_map.shape for feature_map in maps], strides, strides)
    neck.name = "shipped_neck"
    top = keras.Model(inputs, neck(maps), name=NECK_MODEL)

    projection = keras.initializers.Orthogonal(1.5)(blocks.parts["last_kernel"].shape)
    dinov2.load_untuned(blocks, as_array(projection))
    images = keras.Input((None, None, 3))
    return keras.Model(images, top(backbone(images)), name="dinov2")


class ScaledUpdates(keras.constraints.Constraint):
    """Keeps a fraction of each update to one weight, as Keras has a single learning rate."""

    def __init__(self, weight: keras.Variable, fraction: float) -> None:
        self._kept, self._fraction = keras.ops.copy(keras.ops.stop_gradient(weight.value)), fraction

    def __call__(self, weight: keras.Variable) -> object:
        step = keras.ops.stop_gradient(weight.value) - self._kept
        self._kept = self._kept + self._fraction * step
        return self._kept


class BlockTuning(keras.callbacks.Callback):
    """Lowers the blocks' learning rate, and gives them all cores, as they take most of the time."""

    def on_train_begin(self, logs: object = None) -> None:
        torch.set_num_threads(THREADS)
        for layer in self.model.network.layers:
            for name, weight in getattr(layer, "parts", {}).items():
                fraction = BLOCKS_RATE * (5 if name.startswith("last") else 1)
                weight.constraint = ScaledUpdates(weight, fraction)


def save_shipped(path: Path, model: SpecModel) -> None:
    """Write the tuned blocks' weights by name, and the neck's and heads' by number, in float16."""
    top = model.clone_neck_and_heads()
    named = {n: w for layer in top.network.layers for n, w in getattr(layer, "parts", {}).items()}
    tuned = set(map(id, named.values()))
    others = [weight for weight in top.weights if id(weight) not in tuned]
    weights = named | {str(number): weight for number, weight in enumerate(others)}
    arrays = {name: weight.numpy().astype(np.float16) for name, weight in weights.items()}
    with write_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, classes=np.array(model.spec.tree.labels), **arrays)


def pretrain_preset(preset: str, data: str, output_directory: Path, **overrides: object) -> Run:
    """Train one preset on `data`, and write `PRESET.npz`. `overrides` are keywords of `fit`."""
    options = COMMON_OPTIONS | OPTIONS[preset] | overrides
    settings = Settings.from_options(data=data, backbone=PRESET_BACKBONES[preset], **options)
    # The discriminant is not shipped, as it does not improve COCO's classes.
    initializer, callbacks, recipe = None, [], {"discriminant": False}
    if preset == "dinov2":
        initializer = ModelInitializer(
            preset, PRESETS[preset], build_tunable_network, has_neck=True
        )
        callbacks = [BlockTuning()]
        recipe |= {"new_views": NEW_VIEWS, "channel_dropout": 0}
    plan = make_plan(settings, read_training_data(settings.sources), initializer=initializer)
    spec = replace(plan.spec, roi_heads=())  # each run trains its own edge network
    plan = replace(plan, recipe=replace(plan.recipe, **recipe), spec=spec)
    run_directory = make_unique_directory(Path("runs", preset))
    with configure_allocator():
        run = train(plan, run_directory, create_console(), callbacks)
    output_directory.mkdir(exist_ok=True)
    save_shipped(output_directory / f"{preset}.npz", run.model.model)
    return run


if __name__ == "__main__":
    for name in sys.argv[2:] or OPTIONS:
        pretrain_preset(name, sys.argv[1], OUTPUT_DIRECTORY)
