"""Convolutional backbones with timm's ImageNet weights: MobileNetV4 and ResNet."""

from itertools import count, takewhile
from typing import Any

import keras
import numpy as np
from keras import layers

from yolo9000.downloads import MOBILENET, RESNET18, HubModel
from yolo9000.model.layers import ConvBlock

_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255
_NORM = ("weight", "bias", "running_mean", "running_var")


def normalise_images(images: Any) -> Any:
    """Normalise RGB from 0 to 255 by ImageNet's mean and standard deviation."""
    return layers.Rescaling((1 / _STD).tolist(), (-_MEAN / _STD).tolist())(images)


class TimmLayers:
    """Builds layers from a timm checkpoint, which gives both their shapes and their weights."""

    def __init__(self, model: HubModel) -> None:
        self.weights = model.load_weights()

    def has(self, conv: str) -> bool:
        return f"{conv}.weight" in self.weights

    def apply_block(
        self,
        maps: Any,
        conv: str,
        norm: str = "",
        stride: int = 1,
        activation: str = "relu",
        padding: int | None = None,
    ) -> Any:
        """Apply the named convolution, and the named batch norm if there is one."""
        kernel = self.weights[f"{conv}.weight"]
        filters, channels, size, _ = kernel.shape
        groups = maps.shape[-1] // channels
        layer = ConvBlock(filters, size, stride, groups, padding, bool(norm), activation)
        maps = layer(maps)
        vectors = [f"{norm}.{part}" for part in _NORM] if norm else [f"{conv}.bias"]
        layer.set_weights([kernel.transpose(2, 3, 1, 0), *map(self.weights.get, vectors)])
        return maps


def build_mobilenet_v4() -> keras.Model:
    """MobileNetV4-Conv-Small, from RGB to feature maps at strides 8, 16 and 32."""
    images = keras.Input((None, None, 3))
    return keras.Model(images, apply_mobilenet(TimmLayers(MOBILENET), normalise_images(images)))


def apply_mobilenet(source: TimmLayers, maps: Any) -> list[Any]:
    """Apply MobileNetV4's layers to normalised images."""

    def apply_bottleneck(maps: Any, name: str, stride: int) -> Any:
        inner = maps
        for part, step, activation in (
            ("dw_start", 1, "linear"),
            ("pw_exp", 1, "relu"),
            ("dw_mid", stride, "relu"),
            ("pw_proj", 1, "linear"),
        ):
            if source.has(conv := f"{name}.{part}.conv"):
                inner = source.apply_block(inner, conv, f"{name}.{part}.bn", step, activation)
        return inner if stride > 1 else layers.Add()([maps, inner])

    maps = source.apply_block(maps, "conv_stem", "bn1", 2)
    for name, stride in (("0.0", 2), ("0.1", 1), ("1.0", 2), ("1.1", 1)):
        maps = source.apply_block(maps, f"blocks.{name}.conv", f"blocks.{name}.bn1", stride)
    outputs = [maps]
    for stage in (2, 3):
        names = (f"blocks.{stage}.{unit}" for unit in count())
        for unit, name in enumerate(takewhile(lambda n: source.has(f"{n}.pw_exp.conv"), names)):
            maps = apply_bottleneck(maps, name, 1 if unit else 2)
        outputs.append(maps)
    return [*outputs[:2], source.apply_block(maps, "blocks.4.0.conv", "blocks.4.0.bn1")]


def build_resnet18() -> keras.Model:
    """ResNet-18, from RGB to feature maps at strides 8, 16 and 32."""
    images = keras.Input((None, None, 3))
    return keras.Model(images, apply_resnet(TimmLayers(RESNET18), normalise_images(images))[1:])


def apply_resnet(source: TimmLayers, maps: Any, prefix: str = "") -> list[Any]:
    """Apply a ResNet of any depth to normalised images. Returns the maps at strides 4 to 32."""
    maps, outputs = source.apply_block(maps, f"{prefix}conv1", f"{prefix}bn1", 2), []
    maps = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(maps))  # zeros are safe after a ReLU
    for stage in range(1, 5):
        names = (f"{prefix}layer{stage}.{unit}" for unit in count())
        for unit, name in enumerate(takewhile(lambda n: source.has(f"{n}.conv1"), names)):
            stride, inner = 2 if stage > 1 and not unit else 1, maps
            strides = (1, stride, 1) if source.has(f"{name}.conv3") else (stride, 1)
            for index, step in enumerate(strides, 1):
                activation = "relu" if index < len(strides) else "linear"
                inner = source.apply_block(
                    inner, f"{name}.conv{index}", f"{name}.bn{index}", step, activation
                )
            if source.has(shortcut := f"{name}.downsample.0"):
                maps = source.apply_block(maps, shortcut, f"{name}.downsample.1", stride, "linear")
            maps = layers.ReLU()(layers.Add()([maps, inner]))
        outputs.append(maps)
    return outputs
