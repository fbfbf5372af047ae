"""Pretrained backbones behind one interface, `Backbone`.

`BACKBONES` lists the ones that this package defines. Keras applications, and any other Keras model
from images to feature maps, can be backbones too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import keras
import numpy as np
from keras import layers

from yolo9000.downloads import RESNET18, is_offline
from yolo9000.errors import InputError, format_list
from yolo9000.model.backbones.dinov2 import build_dinov2_small
from yolo9000.model.backbones.timm import build_mobilenet_v4, build_resnet18
from yolo9000.model.layers import NORM_MOMENTUM
from yolo9000.model.models import BACKBONE_MODEL, clone_with_weights, iterate_layers
from yolo9000.model.networks import build_neck

RANDOM_WEIGHTS_SUFFIX = ":random"  # after a Keras application's name, it asks for random weights
MAX_MEAN_CHANNELS = 1024  # for class means, as a model file stores their covariance
PROBE_SIZE = 256  # the input size at which the strides of a Keras model are measured

BACKBONES: dict[str, tuple[Callable[[], keras.Model], tuple[int, ...]]] = {
    "dinov2": (build_dinov2_small, (8, 16)),
    "mobilenetv4": (build_mobilenet_v4, (8, 16, 32)),  # "MobileNet" is a Keras application
    RESNET18.name: (build_resnet18, (8, 16, 32)),
}
"""The function that builds each one with its pretrained weights, and the strides of its outputs."""

APPLICATIONS = {
    n.lower(): getattr(keras.applications, n) for n in dir(keras.applications) if n[0].isupper()
}


@dataclass(frozen=True)
class Backbone:
    """A Keras model from (B, H, W, 3) RGB, 0 to 255, to a feature map at each stride.

    Any further outputs are feature maps of a fixed size, which are used only for classification.

    Attributes:
        make: Builds a new model with the pretrained weights.
    """

    name: str
    make: Callable[[], keras.Model]
    strides: tuple[int, ...]

    @classmethod
    def load(cls, source: Any) -> "Backbone":
        """From a name in `BACKBONES`, the name of a Keras application, or a Keras model."""
        if isinstance(source, keras.Model):
            return cls.from_model(source.name, source)
        if (name := str(source).lower()) in BACKBONES:
            return cls(name, *BACKBONES[name])
        if name.removesuffix(RANDOM_WEIGHTS_SUFFIX) not in APPLICATIONS:
            known = format_list([*BACKBONES, *APPLICATIONS], 60)
            raise InputError(f"Unknown backbone {source!r}. Give one of: {known}.")
        return cls.from_model(
            source,
            _build_application(
                name.removesuffix(RANDOM_WEIGHTS_SUFFIX), RANDOM_WEIGHTS_SUFFIX not in name
            ),
        )

    @classmethod
    def from_model(cls, name: str, model: keras.Model) -> "Backbone":
        """From a Keras model, which is cut off at its feature maps."""
        if name in BACKBONES:  # from a model file, so it has the right outputs already
            return cls(name, partial(clone_with_weights, model), BACKBONES[name][1])
        cut, strides = _truncate_at_feature_maps(model)
        return cls(name, partial(clone_with_weights, cut), strides)

    def build_feature_extractor(self) -> keras.Model:
        """A new copy to use inside a network, with batch norm that converges in a short run."""
        model = self.make()
        model.name = BACKBONE_MODEL
        for layer in iterate_layers(model):
            if isinstance(layer, layers.BatchNormalization):
                layer.momentum = min(layer.momentum, NORM_MOMENTUM)
        return model

    def build_network(self, strides: tuple[int, ...]) -> keras.Model:
        """A new copy under a new neck, which gives these strides. A classifier has no strides."""
        images = keras.Input((None, None, 3))
        maps = keras.tree.flatten(self.build_feature_extractor()(images))
        neck = build_neck([feature_map.shape for feature_map in maps], self.strides, strides)
        return keras.Model(images, neck(maps), name=self.name.replace("/", "_"))


def get_embedding_channels(network: keras.Model) -> tuple[tuple[int, int], ...]:
    """For each feature map that a neck passes on, the range of channels that class means use."""
    if network.name == "dinov2":
        return (384, 768), (0, 384)  # the last block's patch tokens, and the regional class tokens
    return ((0, min(MAX_MEAN_CHANNELS, network.outputs[-1].shape[-1])),)


def _build_application(name: str, pretrained: bool) -> keras.Model:
    """One of `APPLICATIONS` with its preprocessing, so that it takes RGB from 0 to 255."""
    make = APPLICATIONS[name]
    if pretrained and is_offline():
        raise InputError(
            f"YOLO9000_OFFLINE forbids fetching {name}'s weights. {name}:random needs none."
        )
    weights = "imagenet" if pretrained else None
    try:
        inner = make(include_top=False, weights=weights, input_shape=(None, None, 3))
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise InputError(
            f"Cannot build {name}: {error}. Check your connection, or try another backbone."
        ) from None
    images = keras.Input((None, None, 3))
    preprocess = _as_layer(import_module(make.__module__).preprocess_input)
    return keras.Model(images, _truncate_at_feature_maps(inner)[0](preprocess(images)))


def _as_layer(preprocess: Any) -> keras.Layer:
    """An application's preprocessing function as a 1 x 1 convolution.

    It is always affine, so its results on black and on the three primary colours define it.
    """
    colours = np.vstack([[0] * 3, 255 * np.eye(3)])[None, None].astype("float32")
    black, *primaries = np.asarray(preprocess(colours))[0, 0]
    layer = layers.Conv2D(3, 1, trainable=False)
    layer.build((None, None, None, 3))
    layer.set_weights([((primaries - black) / 255)[None, None], black])
    return layer


def _truncate_at_feature_maps(model: keras.Model) -> tuple[keras.Model, tuple[int, ...]]:
    """A model that ends in the last feature maps at strides 8, 16 and 32, and the strides found."""
    if not getattr(model, "inputs", None) or any(model.inputs[0].shape[1:3]):
        raise InputError(
            "Build the backbone on keras.Input((None, None, 3)), as the input size varies."
        )
    images, tensors = _trace_feature_maps(model)
    probe = keras.KerasTensor((1, PROBE_SIZE, PROBE_SIZE, 3))
    probed = keras.tree.flatten(keras.Model(images, tensors).compute_output_spec(probe))
    last = {PROBE_SIZE / p.shape[1]: tensor for p, tensor in zip(probed, tensors, strict=True)}
    strides = tuple(stride for stride in (8, 16, 32) if stride in last)
    if strides in ((), (8, 32)):
        raise InputError(
            f"{model.name} has no feature maps of exactly 1/8, 1/16 or 1/32 of its input size. "
            "Try another backbone."
        )
    return keras.Model(images, [last[stride] for stride in strides]), strides


def _trace_feature_maps(model: keras.Model) -> tuple[Any, list[Any]]:
    """Apply a model's layers to a new input. Returns that, and every 4-D tensor on the way.

    A layer's `output` would not do: it is that of its first call, which may be in another model.
    """
    model = keras.Model(model.inputs[0], model.outputs)  # a Sequential becomes functional
    outputs = {}

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        outputs[operation.name] = operation(*args, **kwargs)
        return outputs[operation.name]

    copy = keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=record)
    tensors = keras.tree.flatten(
        [outputs.get(operation.name, copy.inputs) for operation in model.operations]
    )
    return copy.inputs[0], [tensor for tensor in tensors if len(tensor.shape) == 4]
