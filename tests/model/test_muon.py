"""Orthogonalised updates, against a singular value decomposition."""

import keras
import numpy as np
import pytest

from yolo9000.model import distributed, muon
from yolo9000.model.backend import as_array

pytestmark = pytest.mark.keras


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_result_has_the_same_singular_vectors_and_norm_and_similar_singular_values(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    matrices = ((left * np.geomspace(3, 0.03, 8)) @ right).astype(np.float32)
    result = as_array(muon.orthogonalise_matrices(keras.ops.convert_to_tensor(matrices)))
    inner = left.swapaxes(1, 2) @ result @ right.swapaxes(1, 2)
    values = np.diagonal(inner, axis1=1, axis2=2)
    np.testing.assert_allclose(inner, values[:, None] * np.eye(8), atol=1e-3)
    assert values.min() > 0.55 * values.max()  # it was 0.01
    norms = [np.linalg.norm(x, axis=(1, 2)) for x in (result, matrices)]
    np.testing.assert_allclose(*norms, rtol=1e-4)


def apply_gradients(gradients, muon_dtype):
    variables = [keras.Variable(np.ones_like(gradient)) for gradient in gradients]
    optimizer = distributed.FiniteGradientOptimizer(keras.optimizers.SGD(1.0), 1, muon_dtype)
    optimizer.build(variables)
    optimizer.apply([keras.ops.convert_to_tensor(x.copy()) for x in gradients], variables)
    return [1 - variable.numpy() for variable in variables]


def test_only_kernels_of_limited_rank_are_orthogonalised(monkeypatch):
    monkeypatch.setattr(muon, "MAX_RANK", 8)
    rng = np.random.default_rng(0)
    shapes = [(3, 3, 4, 6), (3, 3, 4, 6), (3, 3, 1, 6), (3, 3, 4, 9), (4, 6), (6,)]
    gradients = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    updates = apply_gradients(gradients, "float32")
    matrices = keras.ops.convert_to_tensor(np.reshape(gradients[:2], (2, 36, 6)))
    expected = [
        *as_array(muon.orthogonalise_matrices(matrices)).reshape(2, 3, 3, 4, 6),
        *gradients[2:],
    ]
    for update, values in zip(updates, expected, strict=True):
        np.testing.assert_allclose(update, values, atol=1e-4)
    assert abs(updates[0] - gradients[0]).max() > 0.1


def test_skipped_step_leaves_a_kernel_unchanged():
    (update,) = apply_gradients([np.full((3, 3, 4, 6), np.nan, np.float32)], "float32")
    assert not update.any()
