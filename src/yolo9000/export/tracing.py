"""Tracing NumPy code into the nodes of an ONNX or TensorFlow graph.

Decoding is written once, in NumPy. When the same functions run on a `SymbolicArray`, they
build the last layers of an export. The tables at the end list the NumPy functions that they may
call, which use only operators that OpenCV, ONNX Runtime and LiteRT all support.

GPUs and Arm processors run a graph in float16, where an epsilon may round to 0 and a square
overflows from 256. So divisions, means, norms and `where` are traced in forms that stay finite.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from yolo9000.boxes import FLOAT16_TINY
from yolo9000.roi_heads.base import count_above, select_top_rows
from yolo9000.roi_heads.crop_classifier import crop_windows
from yolo9000.wordtree.hierarchy import sigmoid

AddNode = Callable[..., Any]
"""Takes an ONNX operator's name, inputs and attributes, and returns its output tensor."""

RANK = 3  # of every tensor in the graph: OpenCV 4 mishandles vectors and mixed ranks
FLOAT16_LARGE = 2.0**15  # replaces infinity, which would give NaN when multiplied by 0
Shape = tuple[int, ...]


class BatchedAddNode:
    """An `AddNode` for a graph in which every traced tensor has a batch axis before its others."""

    def __init__(self, add: AddNode) -> None:
        self._add = add

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        if kind == "Reshape":
            inputs = inputs[0], (-1, *inputs[1])
        elif kind == "Slice" or kind.startswith("Reduce"):
            inputs = *inputs[:-1], [axis + 1 for axis in inputs[-1]]
        elif kind == "Transpose":
            attributes["perm"] = [0, *(axis + 1 for axis in attributes["perm"])]
        elif "axis" in attributes:
            attributes["axis"] += 1
        return self._add(kind, *inputs, **attributes)


def _pad_shape(shape: Shape) -> Shape:
    return (1,) * (RANK - len(shape)) + shape


class SymbolicArray(NDArrayOperatorsMixin):
    """A float32 array of a fixed shape, with at most three axes. Booleans are stored as 0 and 1.

    Attributes:
        tensor: The graph's tensor, padded to `RANK` with leading axes. None means all zeros.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, add: AddNode, tensor: Any, shape: Sequence[int]) -> None:
        self.add, self.tensor, self.shape = add, tensor, tuple(shape)

    @classmethod
    def from_tensor(cls, add: AddNode, tensor: Any, shape: Shape) -> Any:
        """From a tensor of any rank, with as many values as this shape."""
        return cls(add, add("Reshape", tensor, _pad_shape(shape)), shape)

    def _apply_operator(
        self, kind: str, shape: Sequence[int], *inputs: Any, **attributes: Any
    ) -> "SymbolicArray":
        return SymbolicArray(self.add, self.add(kind, self.tensor, *inputs, **attributes), shape)

    def _create_placeholder(self) -> np.ndarray:
        """An array of this shape that takes no memory, from which NumPy infers result shapes."""
        return np.broadcast_to(False, self.shape)

    def _get_tensor_axis(self, axis: int) -> int:
        """The axis of the tensor that corresponds to this axis of the array."""
        return axis % len(self.shape) + RANK - len(self.shape)

    def _replace_axis_length(self, axis: int, length: int) -> list[int]:
        shape = list(self.shape)
        shape[axis] = length
        return shape

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("A graph cannot branch on its values.")

    def copy(self) -> "SymbolicArray":
        return SymbolicArray(self.add, self.tensor, self.shape)

    def reshape(self, *sides: int) -> "SymbolicArray":
        shape = self._create_placeholder().reshape(sides).shape
        if _pad_shape(shape) == _pad_shape(self.shape):
            return SymbolicArray(self.add, self.tensor, shape)
        return self._apply_operator("Reshape", shape, _pad_shape(shape))

    @property
    def T(self) -> "SymbolicArray":
        return self.swapaxes(0, len(self.shape) - 1)

    def sum(self, axis: int, keepdims: bool = False) -> "SymbolicArray":
        return self._reduce_axis("ReduceSum", axis, keepdims)

    def max(self, axis: int, keepdims: bool = False) -> "SymbolicArray":
        return self._reduce_axis("ReduceMax", axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Any:
        return self._reduce_axis("ReduceMean", axis, keepdims)

    def _reduce_axis(self, kind: str, axis: int, keepdims: bool) -> "SymbolicArray":
        reduced = self._apply_operator(
            kind, self._replace_axis_length(axis, 1), [self._get_tensor_axis(axis)], keepdims=1
        )
        return reduced if keepdims else reduced.reshape(*np.delete(self.shape, axis))

    def take(self, indices: np.ndarray, axis: int) -> "SymbolicArray":
        shape, steps = self._replace_axis_length(axis, len(indices)), np.diff(indices)
        if (steps != 1).any():
            return self._apply_operator("Gather", shape, indices, axis=self._get_tensor_axis(axis))
        if len(indices) == self.shape[axis]:
            return self.copy()
        return self._apply_operator(
            "Slice", shape, indices[:1], indices[-1:] + 1, [self._get_tensor_axis(axis)]
        )

    def swapaxes(self, first: int, second: int) -> "SymbolicArray":
        shape, order = (
            np.swapaxes(self._create_placeholder(), first, second).shape,
            list(range(RANK)),
        )
        if 1 in (self.shape[first], self.shape[second]) and abs(first - second) == 1:
            return self.reshape(*shape)
        order[self._get_tensor_axis(first)], order[self._get_tensor_axis(second)] = (
            self._get_tensor_axis(second),
            self._get_tensor_axis(first),
        )
        return self._apply_operator("Transpose", shape, perm=order)

    def _resolve_indices(self, key: Any) -> list[np.ndarray]:
        """For each axis, the positions that a constant index selects along it."""
        parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
        gap = next((n for n, part in enumerate(parts) if part is ...), len(parts))
        before, after = parts[:gap], parts[gap + 1 :]
        parts = [*before, *[slice(None)] * (len(self.shape) - len(before) - len(after)), *after]
        return [np.arange(n)[part, ...].ravel() for n, part in zip(self.shape, parts, strict=True)]

    def __getitem__(self, key: Any) -> "SymbolicArray":
        picked = self
        for axis, indices in enumerate(self._resolve_indices(key)):
            picked = picked.take(indices, axis)
        return picked.reshape(*self._create_placeholder()[key].shape)

    def __setitem__(self, key: Any, values: "SymbolicArray") -> None:
        """Assign along one axis, by appending the new values and gathering from old and new."""
        indices = self._resolve_indices(key)
        whole = [np.array_equal(p, range(n)) for p, n in zip(indices, self.shape, strict=True)]
        if all(whole):
            self.tensor = values.tensor
            return
        (axis,) = (number for number, is_whole in enumerate(whole) if not is_whole)
        old = values.take(np.zeros(1, int), axis) * 0 if self.tensor is None else self
        sources = np.arange(self.shape[axis]) % old.shape[axis]
        sources[indices[axis]] = old.shape[axis] + np.arange(len(indices[axis]))
        self.tensor = _trace_concatenate([old, values], axis).take(sources, axis).tensor

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "reduceat":
            return _trace_reduceat(
                {np.add: SymbolicArray.sum, np.maximum: SymbolicArray.max}[ufunc],
                *inputs,
                **options,
            )
        if ufunc in _OPERATORS:
            return _trace_elementwise(_OPERATORS[ufunc], *inputs)
        return _COMPOSED[ufunc](*inputs) if ufunc in _COMPOSED else NotImplemented

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function in (np.zeros, np.zeros_like):
            return SymbolicArray(self.add, None, getattr(inputs[0], "shape", inputs[0]))
        return _COMPOSED[function](*inputs, **options) if function in _COMPOSED else NotImplemented


def _prepare_constant(array: np.ndarray) -> np.ndarray:
    """A bias stays a vector, or OpenCV 5 fails to fuse it with the product before it."""
    return array if array.ndim == 1 else array.reshape(_pad_shape(array.shape))


def _trace_elementwise(kind: str, *operands: Any) -> SymbolicArray:
    add = next(operand.add for operand in operands if isinstance(operand, SymbolicArray))
    arrays = [x if isinstance(x, SymbolicArray) else np.asarray(x, np.float32) for x in operands]
    result = add(
        kind, *(x.tensor if isinstance(x, SymbolicArray) else _prepare_constant(x) for x in arrays)
    )
    if kind in ("Greater", "Less"):
        result = add("Cast", result, to=1)  # ONNX's number for float32
    return SymbolicArray(add, result, np.broadcast_shapes(*(array.shape for array in arrays)))


def _trace_matmul(left: SymbolicArray, right: Any) -> SymbolicArray:
    if len(right.shape) == 1:
        return _trace_matmul(left, right[:, None])[:, 0]
    tensor = right.tensor if isinstance(right, SymbolicArray) else np.asarray(right, np.float32)
    return left._apply_operator("MatMul", (*left.shape[:-1], right.shape[-1]), tensor)


def _trace_multi_dot(factors: Sequence[Any]) -> Any:
    """The product of three matrices, in the cheaper order."""
    first, second, third = factors
    (a, b), (c, d) = first.shape, third.shape
    return first @ second @ third if a * c * (b + d) < b * d * (a + c) else first @ (second @ third)


def _trace_concatenate(parts: Sequence[SymbolicArray], axis: int = 0) -> SymbolicArray:
    first, *others = parts
    if not others:
        return first
    shape = first._replace_axis_length(axis, sum(part.shape[axis] for part in parts))
    return first._apply_operator(
        "Concat", shape, *(part.tensor for part in others), axis=first._get_tensor_axis(axis)
    )


def _trace_reduceat(
    reduction: Any, values: SymbolicArray, starts: np.ndarray, axis: int = 0
) -> SymbolicArray:
    """Segments of similar length are padded to the same length, and reduced together."""
    axis %= 2
    lengths = np.diff(starts, append=values.shape[axis])
    if len(starts) == 1:
        return reduction(values, axis, keepdims=True)
    kinds, parts = np.ceil(np.log2(lengths) / 2), []
    for kind in np.unique(kinds):
        runs = kinds == kind
        steps, lasts = np.arange(lengths[runs].max()), lengths[runs, None] - 1
        table = starts[runs, None] + np.minimum(steps, lasts)  # a repeat changes no maximum
        shape = (len(values), *table.shape) if axis else (*table.shape, values.shape[1])
        padded = values.take(table.ravel(), axis).reshape(*shape)
        if reduction is SymbolicArray.sum and (steps > lasts).any():
            padded *= (steps <= lasts) if axis else (steps <= lasts)[..., None]
        parts.append(reduction(padded, axis + 1))
    return _trace_concatenate(parts, axis).take(np.argsort(np.argsort(kinds, kind="stable")), axis)


def _trace_where(condition: Any, chosen: Any, other: Any) -> Any:
    def clip_to_finite(values: Any) -> Any:
        return (
            values
            if isinstance(values, SymbolicArray)
            else np.clip(values, -FLOAT16_LARGE, FLOAT16_LARGE)
        )

    return condition * clip_to_finite(chosen) + (1 - condition) * clip_to_finite(other)


def _trace_divide(dividend: Any, divisor: Any) -> SymbolicArray:
    """A traced divisor must not be negative. It is raised to at least `FLOAT16_TINY`."""
    if isinstance(divisor, SymbolicArray):
        divisor = _trace_elementwise("Max", divisor, FLOAT16_TINY)
    return _trace_elementwise("Div", dividend, divisor)


def _trace_norm(values: SymbolicArray, axis: int, keepdims: bool = False) -> Any:
    """The Euclidean norm. The values are scaled to at most 1 before they are squared."""
    largest = abs(values).max(axis, keepdims=True)
    root = np.sqrt(np.square(values / largest).sum(axis, keepdims))
    return root * largest.reshape(*root.shape)


def _trace_power(base: SymbolicArray, exponent: float) -> Any:
    if exponent >= 1 and exponent == math.floor(exponent):
        return reduce(operator.mul, [base] * int(exponent))
    return _trace_elementwise("Pow", base, exponent)


_OPERATORS: dict[Any, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.greater: "Greater",
    np.less: "Less",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.tanh: "Tanh",
    np.absolute: "Abs",
}
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.negative: lambda x: x * -1,
    np.square: lambda x: x * x,
    np.divide: _trace_divide,
    np.power: _trace_power,
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log(1 + np.exp(-abs(a - b))),
    np.matmul: _trace_matmul,
    np.linalg.multi_dot: _trace_multi_dot,
    np.linalg.norm: _trace_norm,
    np.sum: SymbolicArray.sum,
    np.reshape: lambda x, shape: x.reshape(*shape),
    np.swapaxes: SymbolicArray.swapaxes,
    np.concatenate: _trace_concatenate,
    np.hstack: partial(_trace_concatenate, axis=1),
    np.where: _trace_where,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
}


@sigmoid.register(SymbolicArray)
def _trace_sigmoid(logits: SymbolicArray) -> Any:
    return _trace_elementwise("Sigmoid", logits)


@count_above.register(SymbolicArray)
def _count_above(values: SymbolicArray, threshold: float) -> int:
    return len(values)


@select_top_rows.register(SymbolicArray)
def _trace_top_rows(table: SymbolicArray, values: SymbolicArray, count: int) -> Any:
    add, count = table.add, min(count, len(table))
    if count == len(table):  # OpenCV's TopK cannot keep every value, so it gets one to drop
        values = _trace_concatenate([values, values[:1] * 0 - FLOAT16_LARGE])
    indices = add("TopK", values.tensor, [count], axis=RANK - 1)
    source = add("Reshape", table.tensor, table.shape)
    if isinstance(add, BatchedAddNode):
        indices = add("Expand", add("Reshape", indices, (count, 1)), (1, count, table.shape[1]))
        rows = add("GatherElements", source, indices, axis=0)
    else:
        rows = add("Gather", source, indices, axis=0)
    return SymbolicArray.from_tensor(add, rows, (count, table.shape[1]))


@crop_windows.register(SymbolicArray)
def _trace_crops(pixels: Any, windows: Any, side: int) -> Any:
    """Two products with interpolation weights. The axes are (n, rows and channels, columns)."""

    def compute_weights(axis: int, length: int) -> Any:
        steps = (np.arange(side) + 0.5) / side
        positions = windows[:, [axis]] + windows[:, [axis + 2]] * steps - 0.5
        distances = np.clip(positions, 0, length - 1)[:, :, None] - np.arange(length)
        return np.maximum(1 - abs(distances), 0)

    height, width, channel_count = pixels.shape
    down, across = compute_weights(1, height), compute_weights(0, width)
    rows = down.reshape(-1, height) @ pixels.swapaxes(1, 2).reshape(height, -1)
    return rows.reshape(len(windows), side * channel_count, width) @ across.swapaxes(1, 2)


class UnroundedPixels(np.ndarray):
    """An image whose crops are floats, as in a graph. `detect` rounds them to uint8."""


@crop_windows.register(UnroundedPixels)
def _crop_without_rounding(pixels: UnroundedPixels, windows: np.ndarray, side: int) -> np.ndarray:
    crops = _trace_crops(np.asarray(pixels), windows, side) if len(windows) else np.empty(0)
    return np.asarray(crops, np.float32).reshape(-1, side, 3, side).swapaxes(2, 3)
