"""Orthogonalising an optimizer's updates to convolution kernels, as in Muon (Jordan, 2024).

A few directions dominate a kernel's update, so the others, which separate similar classes, are
learned late. An orthogonalised update has the same norm, and moves along all of them equally.

`keras.optimizers.Muon` leaves convolutions to AdamW, so this acts on AdamW's own updates.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from keras import ops

from yolo9000.boxes import Array

MAX_RANK = 256  # the cost grows with its square, so a larger kernel keeps its plain update
# Each iteration maps a singular value s to a s + b s^3 + c s^5, which ends between 0.7 and 1.2.
COEFFICIENTS, ITERATION_COUNT = (3.4445, -4.775, 2.0315), 5


def orthogonalise_matrices(matrices: Array, dtype: str = "float32") -> Array:
    """(B, rows, columns) with the same singular vectors and norms, and similar singular values.

    The Newton-Schulz iterations run in `dtype`.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return ops.swapaxes(orthogonalise_matrices(ops.swapaxes(matrices, 1, 2), dtype), 1, 2)
    (a, b, c), norms = COEFFICIENTS, _compute_norms(matrices)
    result = ops.cast(matrices / (norms + 1e-20), dtype)
    for _ in range(ITERATION_COUNT):
        gram = result @ ops.swapaxes(result, 1, 2)
        result = a * result + (b * gram + c * (gram @ gram)) @ result
    result = ops.cast(result, "float32")
    return result * (norms / (_compute_norms(result) + 1e-20))


def _compute_norms(matrices: Array) -> Array:
    return ops.sqrt(ops.sum(matrices * matrices, axis=(1, 2), keepdims=True))


@contextmanager
def orthogonalise_updates(variables: Sequence[Any], dtype: str | None) -> Iterator[None]:
    """Orthogonalise what the block adds to these variables' kernels, apart from depthwise ones.

    With a `dtype` of None, it does nothing.
    """
    if dtype is None:
        yield
        return
    groups = defaultdict(list)
    for variable in variables:
        is_kernel = len(shape := tuple(variable.shape)) == 4 and shape[2] > 1
        if is_kernel and min(math.prod(shape[:3]), shape[3]) <= MAX_RANK:
            groups[shape].append(variable)
    starts = {shape: _stack_matrices(kernels) for shape, kernels in groups.items()}
    yield
    for shape, kernels in groups.items():
        ends = starts[shape] + orthogonalise_matrices(
            _stack_matrices(kernels) - starts[shape], dtype
        )
        for index, kernel in enumerate(kernels):
            kernel.assign(ops.reshape(ends[index], shape))


def _stack_matrices(kernels: Sequence[Any]) -> Array:
    stacked = ops.stack([kernel.value for kernel in kernels])
    return ops.reshape(stacked, (len(kernels), -1, kernels[0].shape[-1]))
