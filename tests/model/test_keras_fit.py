"""Keras's own `fit` on `Targets`, however the batches reach it, and the optimizer for it."""

import keras
import numpy as np
import pytest

from support.common import make_view
from yolo9000 import WordTree
from yolo9000.model import (
    ConvBlock,
    DetectionModel,
    Grid,
    ModelSpec,
    Scale,
    TargetEncoder,
    as_training_data,
)
from yolo9000.model.distributed import FiniteGradientOptimizer

pytestmark = pytest.mark.keras
TREE, GRID = WordTree.flat(["a", "b"]), Grid((Scale(8, ((16, 16),)),))
VIEWS = [make_view([[8 * k, 8, 8 * k + 16, 24] for k in range(1 + n // 2)]) for n in range(5)]
VIEWS.append(make_view(image_label=1))


def collate(views):
    return np.stack([view.pixels for view in views]), TargetEncoder(TREE, GRID)(views)


def compile_model():
    keras.utils.set_random_seed(0)
    images = keras.Input((None, None, 3))
    network = keras.Model(images, ConvBlock(4, 8, 8, padding=0)(images))
    model = DetectionModel(network, ModelSpec(TREE, GRID, (64, 64)))
    model.heads[0].box_bias.assign(np.zeros(5))  # so that an image-level label finds an object
    model.compile(keras.optimizers.SGD(0.0))
    return model


def test_fit_logs_the_terms_of_batches_whose_shapes_vary():
    model, batches = compile_model(), [collate(VIEWS[n : n + 2]) for n in (0, 2, 4)]
    losses = [model.compute_loss(x, y, model(x, training=True)) for x, y in batches]
    expected = np.mean([keras.ops.convert_to_numpy(loss) for loss in losses])
    sources = [as_training_data(iter(batches * 2), example=batches[0])]
    if keras.backend.backend() == "torch":  # TensorFlow would fix a loader's shapes
        from torch.utils.data import DataLoader

        sources.append(DataLoader(VIEWS, batch_size=2, collate_fn=collate))
    for data in sources:
        history = model.fit(data, steps_per_epoch=3, shuffle=False, verbose=0).history
        terms = [history[name][0] for name in ("box", "object", "background", "class")]
        assert history["image_label"][0] > 0
        assert history["loss"][0] == pytest.approx(expected, rel=1e-5)
        assert sum(terms) + history["image_label"][0] == pytest.approx(expected, rel=1e-5)


def test_optimizer_skips_non_finite_gradients_and_never_scales_others():
    weight, optimizer = keras.Variable([1.0]), FiniteGradientOptimizer(keras.optimizers.SGD(0.25))
    optimizer.build([weight])
    steps = []
    for gradient in (1.0, np.nan, np.inf, 1.0):
        optimizer.apply([keras.ops.convert_to_tensor([gradient])], [weight])
        steps.append((weight.numpy().item(), optimizer.step_counter.numpy() == 0))
    assert steps == [(0.75, False), (0.75, True), (0.75, True), (0.5, False)]
    assert optimizer.scale_loss(3.0) == 3.0
