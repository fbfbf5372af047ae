"""DETR with a ResNet-50 (Carion et al., arXiv 2005.12872), and its weights from COCO."""

from typing import Any

import keras
import numpy as np
from keras import layers

from yolo9000.downloads import DETR
from yolo9000.model.attention import Attention, FlattenCells, SinePositions
from yolo9000.model.backbones.timm import TimmLayers, apply_resnet, normalise_images
from yolo9000.model.backbones.transformer_parts import TransformerParts, apply_learned_tokens

LAYER_COUNT, HEAD_COUNT, NORM_EPSILON = 6, 8, 1e-5
_UNUSED_CATEGORIES = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)  # COCO has no boxes of these
CATEGORY_ROWS = np.delete(np.arange(92), _UNUSED_CATEGORIES)
"""The classifier's rows for COCO's 80 classes in their usual order, and then for "no object"."""


def build_detr(class_order: np.ndarray) -> keras.Model:
    """RGB from 0 to 255, of any size, to (B, 100, 4) box logits and (B, 100, 81) class logits.

    A box is its centre and its size, as fractions of the image, after a sigmoid. The classes are
    COCO's with these (80,) indices, followed by "no object".
    """
    source, images = TimmLayers(DETR), keras.Input((None, None, 3))
    parts = TransformerParts(source.weights, NORM_EPSILON)

    def attend(name: str, residual: Any, queries: Any, keys: Any, values: Any) -> Any:
        inputs = {"q": queries, "k": keys, "v": values}
        projected = [parts.apply_dense(x, f"{name}.{key}_proj") for key, x in inputs.items()]
        update = parts.apply_dense(Attention(HEAD_COUNT)(projected), f"{name}.out_proj")
        return parts.apply_norm(layers.Add()([residual, update]), f"{name}_layer_norm")

    def attend_to_self(name: str, tokens: Any, positions: Any) -> Any:
        keys = layers.Add()([tokens, positions])
        return attend(f"{name}.self_attn", tokens, keys, keys, tokens)

    def feed_forward(name: str, tokens: Any) -> Any:
        update = parts.apply_dense(parts.apply_dense(tokens, f"{name}.fc1", "relu"), f"{name}.fc2")
        return parts.apply_norm(layers.Add()([tokens, update]), f"{name}.final_layer_norm")

    maps = apply_resnet(source, normalise_images(images), "model.backbone.conv_encoder.model.")[-1]
    maps = source.apply_block(maps, "model.input_projection", activation="linear")
    memory, positions = FlattenCells()(maps), FlattenCells()(SinePositions()(maps))
    for name in (f"model.encoder.layers.{index}" for index in range(LAYER_COUNT)):
        memory = feed_forward(name, attend_to_self(name, memory, positions))

    table = source.weights["model.query_position_embeddings.weight"]
    queries, tokens = (apply_learned_tokens(memory, table * factor) for factor in (1, 0))
    keys = layers.Add()([memory, positions])
    for name in (f"model.decoder.layers.{index}" for index in range(LAYER_COUNT)):
        tokens = attend_to_self(name, tokens, queries)
        tokens = attend(
            f"{name}.encoder_attn", tokens, layers.Add()([tokens, queries]), keys, memory
        )
        tokens = feed_forward(name, tokens)
    boxes = tokens = parts.apply_norm(tokens, "model.decoder.layernorm")
    for index, activation in enumerate(("relu", "relu", None)):
        boxes = parts.apply_dense(boxes, f"bbox_predictor.layers.{index}", activation)
    rows = CATEGORY_ROWS[[*class_order, -1]]
    logits = parts.apply_dense(tokens, "class_labels_classifier", rows=rows)
    return keras.Model(images, [boxes, logits], name="detr")
