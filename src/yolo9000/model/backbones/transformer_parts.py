"""Building a transformer's layers from a PyTorch checkpoint, which gives shapes and weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import layers

from yolo9000.model.attention import LearnedTokens


def apply_with_weights(layer: Any, inputs: Any, *weights: np.ndarray) -> Any:
    outputs = layer(inputs)
    layer.set_weights(weights)
    return outputs


def apply_learned_tokens(tokens: Any, table: np.ndarray) -> Any:
    return apply_with_weights(LearnedTokens(len(table)), tokens, table)


class TransformerParts:
    """Applies the checkpoint's dense layers and layer norms by name."""

    def __init__(self, weights: Mapping[str, np.ndarray], epsilon: float) -> None:
        self._weights, self._epsilon = weights, epsilon

    def apply_dense(
        self,
        tokens: Any,
        name: str,
        activation: str | None = None,
        rows: Any = slice(None),
        scales: Any = 1,
    ) -> Any:
        """`rows` selects some of the layer's outputs, and `scales` multiplies them."""
        kernel, bias = (self._weights[f"{name}.{part}"][rows] for part in ("weight", "bias"))
        layer = layers.Dense(len(bias), activation, kernel_initializer="zeros")
        return apply_with_weights(layer, tokens, kernel.T * scales, bias * scales)

    def apply_norm(self, tokens: Any, name: str) -> Any:
        weights = (self._weights[f"{name}.{part}"] for part in ("weight", "bias"))
        return apply_with_weights(
            layers.LayerNormalization(epsilon=self._epsilon), tokens, *weights
        )
