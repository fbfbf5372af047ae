"""Darknet-19 (section 3 of the paper), the presets' networks that are built on it, and the necks.

A network maps (B, H, W, 3) RGB from 0 to 255 to one feature map for each output scale.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers

from yolo9000.model.layers import ConvBlock, Reorg, Shape
from yolo9000.model.models import NECK_MODEL

# The filters of each stage. Within a stage, 3 x 3 and 1 x 1 convolutions alternate.
_STAGES = (
    (32,),
    (64,),
    (128, 64, 128),
    (256, 128, 256),
    (512, 256, 512, 256, 512),
    (1024, 512, 1024, 512, 1024),
)
_CHANNEL_MULTIPLE = 8  # one AVX2 register of floats
_MIN_CHANNELS = 16
# At each stride of the neck on a pretrained backbone: its channels, its residual blocks, and the
# size of their depthwise kernels.
_NECK_LEVELS = {8: (48, 2, 3), 16: (80, 3, 5), 32: (96, 2, 5)}
_TOP_LEVEL_CHANNELS = 128  # at stride 16, if the backbone has no deeper feature map

BACKBONE_PREFIX = "backbone_"
"""How the names of backbone layers start. Weights are transferred and frozen by name."""


def build_network(preset: str, width: float, strides: tuple[int, ...]) -> keras.Model:
    """A preset's network, for inputs whose sides are multiples of 32.

    It gives a feature map at each of the `strides`. Without strides it is just the backbone.
    """
    images = keras.Input((None, None, 3))
    if not strides:
        preset, strides = "yolo9000" if preset == "yolov2" else preset, (32,)
    builders = {
        "nano": _build_nano,
        "yolov2": _build_yolov2,
        "yolo9000": _build_yolo9000,
        "darknet19": _build_yolo9000,
    }
    return keras.Model(images, builders[preset](images, width, strides), name=preset)


def darknet19(width: float = 1.0) -> keras.Model:
    """The Darknet-19 backbone, from images to a feature map at stride 32.

    `width` is a factor on the number of filters in every layer.
    """
    images = keras.Input((None, None, 3))
    return keras.Model(images, _build_yolo9000(images, width, (32,))[0], name="darknet19")


def infer_preset(network: keras.Model, detector: bool) -> tuple[str | None, float]:
    """The preset and width whose backbone this network has, if any."""
    blocks = [layer for layer in network.layers if isinstance(layer, ConvBlock)]
    filters = [count for stage in _STAGES for count in stage]
    width = blocks[len(filters) - 1].filters / filters[-1] if len(blocks) >= len(filters) else 1.0
    expected = [_scale_filters(count, width) for count in filters]
    if [block.filters for block in blocks[: len(filters)]] != expected:
        return None, 1.0
    if blocks[0].stride > 1:
        return "nano", width
    return "yolo9000" if detector and len(blocks) == len(filters) else "yolov2", width


def _build_yolov2(images: Any, width: float, strides: tuple[int, ...]) -> list[Any]:
    stages = _apply_darknet19_stages(layers.Rescaling(1 / 255)(images), width)
    wide = _scale_filters(1024, width)
    deep = ConvBlock(wide, name="conv_19")(ConvBlock(wide, name="conv_18")(stages[32]))
    passthrough = Reorg()(ConvBlock(_scale_filters(64, width), 1, name="conv_20")(stages[16]))
    return [ConvBlock(wide, name="conv_21")(layers.Concatenate()([passthrough, deep]))]


def _build_yolo9000(images: Any, width: float, strides: tuple[int, ...]) -> list[Any]:
    return [_apply_darknet19_stages(layers.Rescaling(1 / 255)(images), width)[32]]


def _build_nano(images: Any, width: float, strides: tuple[int, ...]) -> list[Any]:
    """A narrow Darknet-19 with a top-down neck, down to the finest scale that has anchors."""
    stages = _apply_darknet19_stages(layers.Rescaling(1 / 64, -2)(images), width, strided_stages=2)
    return build_top_down_neck(stages, width, strides)


def _apply_darknet19_stages(maps: Any, width: float, strided_stages: int = 0) -> dict[int, Any]:
    """Darknet-19's 18 convolutions. Returns the last feature map at each stride.

    The first `strided_stages` stride instead of being pooled, which quarters their cost.
    """
    outputs, numbers = {}, itertools.count()
    stride = 1
    for stage, filters in enumerate(_STAGES):
        if stage > strided_stages:
            maps = layers.MaxPooling2D(2)(maps)
            stride *= 2
        step = 2 if stage < strided_stages else 1
        stride *= step
        for position, count in enumerate(filters):
            size, name = 1 if position % 2 else 3, f"{BACKBONE_PREFIX}{next(numbers)}"
            maps = ConvBlock(_scale_filters(count, width), size, step, name=name)(maps)
        outputs[stride] = maps
    return outputs


def _scale_filters(filters: int, width: float) -> int:
    return max(_MIN_CHANNELS, round(filters * width / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE)


def build_top_down_neck(
    stages: dict[int, Any], width: float, strides: tuple[int, ...]
) -> list[Any]:
    """A neck that gives feature maps at these strides, each merged with the deeper ones."""
    merged = {max(stages): stages[max(stages)]}
    for stride, filters in ((16, 512), (8, 256)):
        if min(strides) <= stride < max(stages):
            channels = _scale_filters(16 * stride + 128, width)
            reduce = ConvBlock(channels, 1, name=f"reduce_{stride}")
            merge = ConvBlock(_scale_filters(filters, width), name=f"merge_{stride}")
            coarse = layers.UpSampling2D()(reduce(merged[2 * stride]))
            merged[stride] = merge(layers.Concatenate()([coarse, stages[stride]]))
    return [merged[stride] for stride in strides]


def build_neck(
    shapes: Sequence[Shape], backbone_strides: tuple[int, ...], strides: tuple[int, ...]
) -> keras.Model:
    """The neck for a pretrained backbone: top-down, cheap to train, and a model of its own.

    It gives a feature map at each of the `strides`. After those it passes on the backbone's deepest
    feature maps, for the box-mean heads. Without strides, it passes on just the last one.
    """
    inputs = [keras.Input(shape[1:]) for shape in shapes]
    deepest = [
        layers.Identity()(feature_map) for feature_map in inputs[len(backbone_strides) - 1 :]
    ]
    if not strides:
        return keras.Model(inputs, deepest[-1:], name=NECK_MODEL)
    merged: dict[int, Any] = {}
    for stride, maps in reversed(list(zip(backbone_strides, inputs, strict=False))):
        if stride < min(strides):
            break
        channels, blocks, size = _NECK_LEVELS[stride]
        if stride == 16 and not merged:
            channels = _TOP_LEVEL_CHANNELS
        if merged:
            fine, coarse = (
                _apply_pointwise(x, channels, "linear") for x in (maps, merged[2 * stride])
            )
            maps = layers.ReLU()(layers.Add()([fine, layers.UpSampling2D()(coarse)]))
        else:
            maps = _apply_pointwise(maps, channels)
        for _ in range(blocks):
            depthwise = ConvBlock(channels, size, groups=channels, activation="linear")(maps)
            maps = layers.Add()([maps, _apply_pointwise(depthwise, channels)])
        merged[stride] = maps
    return keras.Model(inputs, [*(merged[stride] for stride in strides), *deepest], name=NECK_MODEL)


def _apply_pointwise(maps: Any, channels: int, activation: str = "relu") -> Any:
    return ConvBlock(channels, 1, activation=activation)(maps)
