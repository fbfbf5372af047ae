"""ConvNeXt (Liu et al., 2022), from a timm checkpoint."""

from itertools import count, takewhile
from typing import Any

from keras import layers

from yolo9000.model.attention import FlattenCells
from yolo9000.model.backbones.timm import TimmLayers
from yolo9000.model.backbones.transformer_parts import TransformerParts

STAGE_COUNT, STEM_STRIDE, NORM_EPSILON = 4, 4, 1e-6


def apply_convnext(source: TimmLayers, maps: Any) -> Any:
    """The (B, 1, C) pooled features of normalised images, which the classifier reads."""
    weights = source.weights
    parts = TransformerParts(weights, NORM_EPSILON)

    def apply_downsampling(maps: Any, name: str, stride: int) -> Any:
        return source.apply_block(maps, name, stride=stride, activation="linear", padding=0)

    def apply_block(maps: Any, name: str) -> Any:
        inner = source.apply_block(maps, f"{name}.conv_dw", activation="linear")
        inner = parts.apply_norm(inner, f"{name}.norm")
        inner = parts.apply_dense(inner, f"{name}.mlp.fc1", "gelu")
        inner = parts.apply_dense(inner, f"{name}.mlp.fc2", scales=weights[f"{name}.gamma"])
        return layers.Add()([maps, inner])

    maps = parts.apply_norm(apply_downsampling(maps, "stem.0", STEM_STRIDE), "stem.1")
    for stage in range(STAGE_COUNT):
        if stage:
            maps = parts.apply_norm(maps, f"stages.{stage}.downsample.0")
            maps = apply_downsampling(maps, f"stages.{stage}.downsample.1", 2)
        names = (f"stages.{stage}.blocks.{index}" for index in count())
        for name in takewhile(lambda name: source.has(f"{name}.conv_dw"), names):
            maps = apply_block(maps, name)
    pooled = FlattenCells()(layers.GlobalAveragePooling2D(keepdims=True)(maps))
    return parts.apply_norm(pooled, "head.norm")
