"""The layers that a transformer needs beside Keras's own. Tokens are (B, tokens, C)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.model import backend
from yolo9000.model.layers import Shape

SINE_TEMPERATURE = 10_000


@keras.saving.register_keras_serializable("yolo9000")
class Attention(keras.layers.Layer):
    """Multi-head attention on a list of queries, keys and values that are projected already."""

    def __init__(self, head_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.head_count = head_count

    def call(self, inputs: list[Array]) -> Array:
        batch_size, width = ops.shape(inputs[0])[0], inputs[0].shape[-1]
        shape = batch_size, -1, self.head_count, width // self.head_count
        heads = [ops.transpose(ops.reshape(tokens, shape), (0, 2, 1, 3)) for tokens in inputs]
        attended = ops.transpose(backend.compute_attention(*heads), (0, 2, 1, 3))
        return ops.reshape(attended, (batch_size, -1, width))

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "head_count": self.head_count}


@keras.saving.register_keras_serializable("yolo9000")
class FlattenCells(keras.layers.Layer):
    """Maps (B, H, W, C) to (B, H * W, C)."""

    def call(self, maps: Array) -> Array:
        return ops.reshape(maps, (ops.shape(maps)[0], -1, maps.shape[-1]))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch_size, height, width, channels = input_shape
        return batch_size, height and width and height * width, channels


@keras.saving.register_keras_serializable("yolo9000")
class LearnedTokens(keras.layers.Layer):
    """A table of `count` tokens, repeated for each item in the batch of the tokens it is given."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def build(self, input_shape: Shape) -> None:
        self.table = self.add_weight((self.count, input_shape[-1]), "zeros", name="table")

    def call(self, tokens: Array) -> Array:
        return tokens[:, :1] * 0 + self.table

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], self.count, input_shape[-1]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "count": self.count}


@keras.saving.register_keras_serializable("yolo9000")
class SinePositions(keras.layers.Layer):
    """DETR's position encoding of the cells of a (B, H, W, C) map, as (1, H, W, C)."""

    @staticmethod
    def compute_waves(channel_count: int) -> np.ndarray:
        """(3, C): each channel's angle for each row and for each column fraction, and its phase."""
        half = channel_count // 2
        frequencies = 2 * math.pi / SINE_TEMPERATURE ** (np.arange(half) // 2 * 2 / half)
        phases = np.arange(channel_count) % 2 * math.pi / 2  # sines and cosines alternate
        return np.vstack([np.kron(np.eye(2), frequencies), phases]).astype(np.float32)

    def call(self, maps: Array) -> Array:
        _, height, width, _ = ops.shape(maps)
        row_angles, column_angles, phases = ops.unstack(
            ops.convert_to_tensor(self.compute_waves(maps.shape[-1]))
        )
        rows, columns = (
            (ops.cast(ops.arange(count), "float32") + 1) / ops.cast(count, "float32")
            for count in (height, width)
        )
        angles = rows[:, None, None] * row_angles + columns[:, None] * column_angles + phases
        return ops.cast(ops.sin(angles), maps.dtype)[None]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
