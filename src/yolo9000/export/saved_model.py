"""The endpoints of a SavedModel or a LiteRT file: its functions, each with the spec of its input.

The decoding in a standard export is traced as ONNX operators. `add_node` applies each in Keras, so
that all export formats share one decoder.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from yolo9000.boxes import Array
from yolo9000.export.yolo_output import NetworkTensors
from yolo9000.model.models import SpecModel

Endpoint = tuple[Callable[[Array], Any], keras.InputSpec]


def create_network_endpoint(
    model: SpecModel, size: tuple[int, int] | None, batch_size: int | None
) -> Endpoint:
    """From (B, H, W, 3) uint8 to the model's outputs. None leaves those axes free."""
    width, height = size or (None, None)
    spec = keras.InputSpec("uint8", (batch_size, height, width, 3), name="images")
    return lambda images: keras.tree.flatten(model(images)), spec


def create_standard_endpoint(
    model: SpecModel,
    decode: Callable[[NetworkTensors], Any],
    shapes: Sequence[tuple[int, ...]],
    batch_size: int | None,
    channels_last: bool = False,
) -> Endpoint:
    """From floats between 0 and 1 to the model's outputs, passed through `decode`.

    The input is (B, 3, H, W), or with `channels_last` (B, H, W, 3). `shapes` are those of the
    model's outputs for one image.
    """

    def add_crop_network(crops: Array) -> Any:
        assert model.crop_network
        return model.crop_network(ops.transpose(crops, (0, 2, 3, 1)) * 255)

    def run_and_decode(images: Array) -> Any:
        images = images if channels_last else ops.transpose(images, (0, 2, 3, 1))
        outputs = keras.tree.flatten(model(images * 255))
        planes = ops.transpose(images, (0, 3, 1, 2))
        return decode(NetworkTensors(add_node, planes, outputs, shapes, add_crop_network))

    width, height = model.spec.input_size
    shape = (height, width, 3) if channels_last else (3, height, width)
    return run_and_decode, keras.InputSpec("float32", (batch_size, *shape), name="images")


def add_node(kind: str, *inputs: Any, **attributes: Any) -> Array:
    """Apply one of the ONNX operators that traced decoding uses."""
    return _OPERATORS[kind](*inputs, **attributes)


def _slice(tensor: Array, starts: np.ndarray, ends: np.ndarray, axes: list[int]) -> Array:
    return tensor[(*[slice(None)] * axes[0], slice(int(starts[0]), int(ends[0])))]


def _gather(tensor: Array, indices: Array, axis: int) -> Array:
    return ops.take(tensor, ops.cast(indices, "int32"), axis)


def _gather_rows(tables: Array, indices: Array) -> Array:
    """(B, k, C) rows of (B, n, C) tables, by (B, k, 1) indices."""
    _, row_count, width = tables.shape
    starts = ops.arange(ops.shape(tables)[0], dtype="int32")[:, None] * row_count
    return _gather(ops.reshape(tables, (-1, width)), ops.cast(indices[..., 0], "int32") + starts, 0)


_OPERATORS: dict[str, Callable[..., Array]] = {
    "Abs": ops.absolute,
    # On TensorFlow, `ops.add` may choose a channels-first BiasAdd, which LiteRT cannot convert.
    "Add": lambda first, second: ops.subtract(first, ops.negative(second)),
    "Cast": lambda tensor, to: ops.cast(tensor, "float32"),
    "Concat": lambda *tensors, axis: ops.concatenate(tensors, axis),
    "Div": ops.divide,
    "Exp": ops.exp,
    "Expand": lambda indices, shape: indices,  # only for GatherElements, which takes whole rows
    "Gather": _gather,
    "GatherElements": lambda tensor, indices, axis: _gather_rows(tensor, indices),
    "Greater": ops.greater,
    "Less": ops.less,
    "Log": ops.log,
    "MatMul": ops.matmul,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Pow": ops.power,
    "ReduceMax": lambda tensor, axes, keepdims: ops.max(tensor, axes[0], keepdims=True),
    "ReduceMean": lambda tensor, axes, keepdims: ops.mean(tensor, axes[0], keepdims=True),
    "ReduceSum": lambda tensor, axes, keepdims: ops.sum(tensor, axes[0], keepdims=True),
    "Reshape": ops.reshape,
    "Sigmoid": ops.sigmoid,
    "Slice": _slice,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tanh": ops.tanh,
    "TopK": lambda tensor, count, axis: ops.top_k(tensor, count[0])[1],
    "Transpose": lambda tensor, perm: ops.transpose(tensor, perm),
}
