"""The crop network: timm's ConvNeXt-T, trained on ImageNet-22k.

A model with added classes runs DINOv2-Small on the same crops too.
"""

import math
from collections.abc import Mapping
from typing import Any

import cv2
import keras
import numpy as np
from keras import layers

from yolo9000.downloads import CONVNEXT
from yolo9000.model.attention import Attention, FlattenCells
from yolo9000.model.backbones import dinov2
from yolo9000.model.backbones.convnext import apply_convnext
from yolo9000.model.backbones.timm import TimmLayers, normalise_images
from yolo9000.model.backbones.transformer_parts import (
    TransformerParts,
    apply_learned_tokens,
    apply_with_weights,
)
from yolo9000.model.layers import ConvBlock

BLOCK_COUNT, HEAD_COUNT, WIDTH, PATCH = 12, 6, 384, 16  # of DINOv2


def build_crop_network(
    side: int, rows: np.ndarray, logit_scale: float = 1.0, priors: np.ndarray | float = 0.0
) -> keras.Model:
    """(B, side, side, 3) RGB from 0 to 255 to (B, 1, 768) features and (B, 1, R) logits.

    The logits are those of the classifier's (R,) `rows`, times `logit_scale`, plus (R,) `priors`.
    """
    source, crops = TimmLayers(CONVNEXT), keras.Input((side, side, 3))
    features = apply_convnext(source, normalise_images(crops))
    kernel, bias = (
        source.weights[f"head.fc.{part}"][rows] * logit_scale for part in ("weight", "bias")
    )
    head = layers.Dense(len(rows), kernel_initializer="zeros")
    logits = apply_with_weights(head, features, kernel.T, bias + priors)
    return keras.Model(crops, [features, logits], name="crop_network")


def append_dinov2_token(crop_network: keras.Model) -> keras.Model:
    """The same network, with DINOv2's class token after its own features."""
    crops = keras.Input(crop_network.inputs[0].shape[1:])
    features, logits = crop_network(crops)
    token = _compute_class_token(_load_dinov2_weights(), normalise_images(crops))
    features = layers.Concatenate()([features, token])
    return keras.Model(crops, [features, logits], name="extended_crop_network")


def _load_dinov2_weights() -> dict[str, np.ndarray]:
    """Under timm's names, with the layer scales folded in."""
    parts = dinov2.load_pretrained_parts(PATCH, BLOCK_COUNT)
    weights = {
        "patch_embed.proj.weight": parts["patch_kernel"].transpose(3, 2, 0, 1),
        "patch_embed.proj.bias": np.zeros(WIDTH),
        "cls_token": parts["class_token"],
        "pos_embed": np.vstack([np.zeros(WIDTH), parts["positions"].reshape(-1, WIDTH)])[None],
        "norm.weight": parts["last_gamma"],
        "norm.bias": parts["last_beta"],
    }
    dense_layers = {"qkv": "attn.qkv", "mix": "attn.proj", "expand": "mlp.fc1", "reduce": "mlp.fc2"}
    for index in range(BLOCK_COUNT):
        block = f"blocks.{index}"
        for name, dense in dense_layers.items():
            kernel, bias, gamma = (
                parts[f"{name}_{index}_{x}"] for x in ("kernel", "bias", "gamma")
            )
            if norm := {"qkv": "norm1", "expand": "norm2"}.get(name):
                weights[f"{block}.{norm}.weight"] = gamma
                weights[f"{block}.{norm}.bias"] = parts[f"{name}_{index}_beta"]
            else:
                kernel, bias = kernel * gamma, bias * gamma
            weights[f"{block}.{dense}.weight"], weights[f"{block}.{dense}.bias"] = kernel.T, bias
    return weights


def _compute_class_token(weights: Mapping[str, np.ndarray], images: Any) -> Any:
    """(B, 1, 384) from normalised images of a fixed size."""
    parts = TransformerParts(weights, dinov2.EPSILON)
    embedding = ConvBlock(WIDTH, PATCH, PATCH, padding=0, norm=False, activation="linear")
    kernel, bias = (weights[f"patch_embed.proj.{part}"] for part in ("weight", "bias"))
    patches = FlattenCells()(
        apply_with_weights(embedding, images, kernel.transpose(2, 3, 1, 0), bias)
    )

    first, table = np.split(weights["pos_embed"][0], [1])
    table = table.reshape(math.isqrt(len(table)), -1, WIDTH).transpose(2, 0, 1)
    cells = (images.shape[1] // PATCH,) * 2
    table = np.stack([cv2.resize(x, cells, interpolation=cv2.INTER_CUBIC) for x in table], axis=-1)
    patches = layers.Add()([patches, apply_learned_tokens(patches, table.reshape(-1, WIDTH))])
    class_token = apply_learned_tokens(patches, weights["cls_token"][0] + first)
    tokens = layers.Concatenate(axis=1)([class_token, patches])

    for index in range(BLOCK_COUNT):
        name = f"blocks.{index}"
        queries = normed = parts.apply_norm(tokens, f"{name}.norm1")
        if index == BLOCK_COUNT - 1:  # only the class token's output is used
            tokens, queries = (
                layers.Cropping1D((0, patches.shape[1]))(x) for x in (tokens, normed)
            )
        projected = [
            parts.apply_dense(x, f"{name}.attn.qkv", rows=slice(part * WIDTH, (part + 1) * WIDTH))
            for part, x in enumerate((queries, normed, normed))
        ]
        update = parts.apply_dense(Attention(HEAD_COUNT)(projected), f"{name}.attn.proj")
        tokens = layers.Add()([tokens, update])
        hidden = parts.apply_dense(
            parts.apply_norm(tokens, f"{name}.norm2"), f"{name}.mlp.fc1", "gelu"
        )
        tokens = layers.Add()([tokens, parts.apply_dense(hidden, f"{name}.mlp.fc2")])
    return parts.apply_norm(tokens, "norm")
