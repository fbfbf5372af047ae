"""Darknet's layers in Keras: the convolution block, reorg, and the parts of routes and pools."""

from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.model import backend

Shape = tuple[Any, ...]
LEAKY_SLOPE = 0.1
NORM_EPSILON = 1e-5
NORM_MOMENTUM = 0.9  # with Keras's 0.99, the statistics would not converge in a short run


@keras.saving.register_keras_serializable("yolo9000")
class ConvBlock(keras.layers.Layer):
    """Convolution, batch norm or a bias, and an activation, on (B, H, W, channels).

    Args:
        padding: The zeros added on every side, as in Darknet; by default `size // 2`.
        activation: "leaky", or the name of a Keras activation.
    """

    fixed_statistics = False
    """Whether batch norm uses its moving statistics in training too, and leaves them unchanged."""

    def __init__(
        self,
        filters: int,
        size: int = 3,
        stride: int = 1,
        groups: int = 1,
        padding: int | None = None,
        norm: bool = True,
        activation: str = "leaky",
        epsilon: float = NORM_EPSILON,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.size, self.stride, self.groups = filters, size, stride, groups
        self.padding = size // 2 if padding is None else padding
        self.norm, self.activation, self.epsilon = norm, activation, epsilon

    def build(self, input_shape: Shape) -> None:
        shape = (self.size, self.size, input_shape[-1] // self.groups, self.filters)
        self.kernel = self.add_weight(
            name="kernel", shape=shape, initializer="he_uniform", autocast=False
        )
        backend.set_kernel_memory_format([self.kernel])
        if self.norm:
            self.gamma = self._add_filter_vector("gamma", "ones", trainable=True)
        self.beta = self._add_filter_vector("beta", "zeros", trainable=True)
        if self.norm:
            self.moving_mean = self._add_filter_vector("moving_mean", "zeros", trainable=False)
            self.moving_variance = self._add_filter_vector(
                "moving_variance", "ones", trainable=False
            )

    def _add_filter_vector(self, name: str, initializer: str, trainable: bool) -> Any:
        return self.add_weight(
            name=name,
            shape=(self.filters,),
            initializer=initializer,
            trainable=trainable,
            autocast=False,
        )

    def call(self, maps: Array, training: bool = False) -> Array:
        kernel = ops.cast(self.kernel.value, maps.dtype)
        maps = backend.convolve(maps, kernel, self.stride, self.padding, self.groups)
        if self.norm:
            weights = [self.gamma, self.beta, self.moving_mean, self.moving_variance]
            batch_statistics = bool(training) and self.trainable and not self.fixed_statistics
            maps = backend.apply_batch_norm(
                maps, weights, batch_statistics, NORM_MOMENTUM, self.epsilon
            )
        else:
            maps = maps + ops.cast(self.beta.value, maps.dtype)
        if self.activation == "leaky":
            return backend.leaky_relu(maps, LEAKY_SLOPE)
        if self.activation == "mish":
            return backend.mish(maps)
        return keras.activations.get(self.activation)(maps)

    def folded(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias of the equivalent convolution, with batch norm folded in."""
        kernel, *vectors = (backend.as_array(weight.value) for weight in self.weights)
        if not self.norm:
            return kernel, vectors[0]
        gamma, beta, mean, variance = vectors
        scale = gamma / np.sqrt(variance + self.epsilon)
        return kernel * scale, beta - mean * scale

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, *sides, _ = input_shape
        margin = 2 * self.padding - self.size
        return (
            batch,
            *(side and (side + margin) // self.stride + 1 for side in sides),
            self.filters,
        )

    def get_config(self) -> dict[str, Any]:
        names = ("filters", "size", "stride", "groups", "padding", "norm", "activation", "epsilon")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


@keras.saving.register_keras_serializable("yolo9000")
class ChannelGroup(keras.layers.Layer):
    """Selects one of several equal blocks of channels, as a `[route]` with `groups` does."""

    def __init__(self, groups: int, index: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups, self.index = groups, index

    def call(self, maps: Array) -> Array:
        return ops.split(maps, self.groups, axis=-1)[self.index]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], input_shape[-1] // self.groups)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": self.groups, "index": self.index}


@keras.saving.register_keras_serializable("yolo9000")
class PoolPadding(keras.layers.Layer):
    """Darknet's padding before max pooling: `total` cells of -inf, with an odd one at the end."""

    def __init__(self, total: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.total = total

    def call(self, maps: Array) -> Array:
        sides = self.total // 2, self.total - self.total // 2
        return ops.pad(maps, [(0, 0), sides, sides, (0, 0)], constant_values=float("-inf"))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, *sides, channels = input_shape
        return (batch, *(side and side + self.total for side in sides), channels)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "total": self.total}


@keras.saving.register_keras_serializable("yolo9000")
class Reorg(keras.layers.Layer):
    """Darknet's reorg: (B, H, W, C) to (B, H / 2, W / 2, 4 C), as in YOLOv2's passthrough.

    H and W must be even, and C a multiple of 4. It is not space-to-depth: Darknet reinterprets its
    channels-first buffer, which also moves values between positions, and its trained weights
    depend on that.
    """

    def call(self, maps: Array) -> Array:
        _, height, width, channels = ops.shape(maps)
        blocks = ops.reshape(
            ops.transpose(maps, (0, 3, 1, 2)), (-1, channels // 4, height, 2, width, 2)
        )
        stacked = ops.reshape(
            ops.transpose(blocks, (0, 3, 5, 1, 2, 4)), (-1, channels * 4, height // 2, width // 2)
        )
        return ops.transpose(stacked, (0, 2, 3, 1))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, *sides, channels = input_shape
        return (batch, *(side and side // 2 for side in sides), channels * 4)
