"""The discriminant that a frozen run adds to its heads."""

import numpy as np
import pytest

from support import models
from yolo9000 import Detector, WordTree
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.model import DetectionModel, discriminant
from yolo9000.model.backbones import Backbone
from yolo9000.model.discriminant import DISCRIMINANT_WEIGHT, HEAD_WEIGHT, Discriminant
from yolo9000.roi_heads.pooling import compute_pooling_factors

TREE = WordTree(["bird", "duck", "gull", "car", "van"], [-1, 0, 0, -1, 3])


def test_lda_separates_low_variance_direction(monkeypatch):
    """The classes are 0.2 apart in x - y, whose deviation is 0.05, while x + y varies by 2."""
    monkeypatch.setattr(discriminant, "SHRINKAGE", 0.0)
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 500)
    shared, gap = rng.normal(5, 1, 1000), rng.normal(0.2 * labels, 0.05)
    vectors = np.column_stack([shared + gap, shared])
    fitted = Discriminant.fit(WordTree.flat(["a", "b"]), labels, vectors)
    assert np.mean((vectors @ fitted.kernel + fitted.bias).argmax(axis=1) == labels) > 0.96


def test_logits_are_gaussian_log_odds_at_each_level(monkeypatch):
    monkeypatch.setattr(discriminant, "SHRINKAGE", 0.0)
    labels = np.repeat([1, 2, 4], 6)
    values = np.repeat([0.0, 4, 10], 6) + np.tile([-1, 1], 9)
    fitted = Discriminant.fit(TREE, labels, values[:, None])
    assert fitted.nodes.tolist() == [0, 1, 2, 3]  # a van has no sibling
    bird, duck, gull, car = 3.0 * fitted.kernel[0] + fitted.bias
    assert gull - duck == pytest.approx((3**2 - 1**2) / 2, rel=0.03)
    variance = (12 * 5 + 6 * 1) / 18  # among birds, ducks and gulls lie 2 from the mean
    assert bird - car == pytest.approx((7**2 - 1**2) / 2 / variance, rel=0.03)
    assert Discriminant.fit(TREE, labels[:10], values[:10, None]) is None  # four gulls are too few


@pytest.mark.keras
def test_attached_discriminant_mixes_its_logits_with_the_heads():
    rng, strides = np.random.default_rng(0), (8, 16)
    spec = ModelSpec(TREE, Grid.anchor_free(strides), (64, 64))
    model = DetectionModel(Backbone.load(models.build_stub_backbone()).build_network(strides), spec)
    for head in model.heads:
        head.class_bias.assign([[1.0], [0], [2], [0], [3]])
    image = spec.preprocess(models.make_squares_dataset().split("val")[0].image)
    maps = np.asarray(Detector.of(model).engine(image.pixels[None])[-1][0])
    kernel = rng.normal(0, 0.3, (2 * maps.shape[-1], 2)) / np.square(maps).max()
    fitted = Discriminant(np.array([1, 2]), kernel, np.array([1.0, -1]), np.array([5.0, 3]))

    (candidates,) = Detector.of(fitted.attach_to_model(model)).predict_candidates([image], 0)
    inner = ((candidates.boxes > 0) & (candidates.boxes < 64)).all(axis=1)
    weights, cells = compute_pooling_factors(maps, candidates.boxes[inner] / 64)
    logits = np.tile([1.0, 0, 2 * HEAD_WEIGHT, 0, 3], (inner.sum(), 1))
    logits[:, 1:3] += DISCRIMINANT_WEIGHT * (
        weights @ np.hstack([cells, cells**2]) @ kernel + fitted.bias
    )
    logits[:, 1:3] += (1 - HEAD_WEIGHT) * np.array([1, -1])
    assert inner.sum() > 10
    np.testing.assert_allclose(
        candidates.probabilities[inner], TREE.probabilities(logits), atol=1e-4
    )
