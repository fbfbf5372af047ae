"""The nearest-class-mean classifier for added classes, and the fitting of box outlines."""

import json

import msgspec
import numpy as np
import pytest

from support.exports import FORMAT2_PROTOTYPES
from yolo9000 import WordTree
from yolo9000.data.class_means import ClassMeans
from yolo9000.data.head_configs import OutlineFitting
from yolo9000.roi_heads import outlines, pooling
from yolo9000.roi_heads.discriminant import PrototypeClassifier

RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(4, 64))
EMPTY = ClassMeans.create_empty(((0, 64),))
CONFIG = FORMAT2_PROTOTYPES.discriminant
OUTLINES = OutlineFitting("map_0", (0, 3))


def make_examples(nodes):
    vectors = CENTRES[nodes] + 0.6 * np.random.default_rng(len(nodes)).normal(size=(len(nodes), 64))
    return nodes, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.ones(len(nodes))


def compute_similarities(classifier, vectors):
    return np.maximum(vectors @ classifier.centres.T / classifier.pair_similarities, 0)


def test_incremental_lda_matches_batch_lda():
    nodes, vectors, objectness = make_examples(np.arange(90) % 3)
    means = EMPTY
    for part in np.split(np.arange(90), [7, 50]):
        means = means.add_examples(nodes[part], vectors[part], objectness[part])
    centres = np.array([vectors[nodes == node].mean(axis=0) for node in range(3)])
    residuals = vectors - centres[nodes]
    covariance = (residuals.T @ residuals + np.eye(64) * (1 - CONFIG.prior_similarity) / 64) / 88
    covariance += np.eye(64) * CONFIG.shrinkage * covariance.diagonal().mean()
    # Between two classes, so that neither the softmax nor the similarity saturates.
    weights = np.linspace(0.47, 0.53, 5)[:, None]
    queries = weights * centres[0] + (1 - weights) * centres[1]
    offsets, temperature = queries[:, None] - centres, CONFIG.temperature_range[0]
    distances = np.einsum("nki,ij,nkj->nk", offsets, np.linalg.inv(covariance), offsets)
    classifier = PrototypeClassifier(means, CONFIG)
    pairs = [vectors[nodes == node] @ vectors[nodes == node].T for node in range(3)]
    typical = [products[np.triu_indices(30, 1)].mean() for products in pairs]
    similarities = compute_similarities(classifier, queries)
    np.testing.assert_allclose(similarities, np.maximum(queries @ centres.T / typical, 0), 0.002)
    known = 1 / (1 + np.exp((CONFIG.known_threshold - similarities) / CONFIG.known_softness))
    odds = np.exp(-distances / 2 / temperature) * known
    actual = classifier.compute_probabilities(queries, similarities, np.ones(3, bool))
    assert 0.001 < actual[:, :2].min() < actual.max() < 0.9
    np.testing.assert_allclose(actual, known * odds / odds.sum(axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("example_count", [1, 20])
def test_unknown_class_has_zero_probability(example_count):
    means = EMPTY.add_examples(*make_examples(np.arange(3 * example_count) % 3))
    classifier = PrototypeClassifier(means, CONFIG)
    queries = make_examples(np.arange(4))[1]
    similarities = compute_similarities(classifier, queries)
    actual = classifier.compute_probabilities(queries, similarities, np.ones(3, bool))
    np.testing.assert_allclose(actual, np.eye(4, 3), atol=0.05)


def test_class_means_survive_json_round_trip():
    means = EMPTY.add_examples(*make_examples(np.arange(6) % 3), seen_as=7, added=True)
    again = ClassMeans.from_config(json.loads(json.dumps(means.to_config())))
    np.testing.assert_allclose(again.products, means.products, atol=1e-6)
    assert (again.classes.counts.tolist(), again.classes.seen_as.tolist()) == ([2] * 3, [7] * 3)
    assert again.classes.find_added_nodes() == [0, 1, 2]
    assert again == means


def test_probabilities_sum_up_the_tree():
    tree = WordTree(list("abcdef"), [-1, 0, -1, 1, 0, 1])
    assert tree.sum_subtrees(2.0 ** np.arange(6)[None]).tolist() == [[59, 42, 4, 8, 16, 32]]


def make_patch_features(*objects):
    """A 20 x 40 map with one vector in these (rows, columns), and another everywhere else."""
    maps = np.tile(np.float32([1, 0, 0]), (20, 40, 1))
    for rows, columns in objects:
        maps[slice(*rows), slice(*columns)] = 0, 1, 0
    return maps


@pytest.mark.parametrize("box", [[0.05, 0.1, 0.8, 0.95], [0.22, 0.3, 0.59, 0.74]])
def test_large_box_moves_toward_the_patches_that_resemble_its_centre(box):
    maps, box = make_patch_features(((5, 15), (8, 24))), np.float32(box)
    outline = np.array([8, 5, 24, 15]) + OUTLINES.edge_margin * np.array([1, 1, -1, -1])
    unlimited = msgspec.structs.replace(OUTLINES, leak_penalty=0, even_area=1e-3)
    shipped, whole_way = (
        outlines.fit_to_outlines(maps, box[None], np.ones((1, 1)), config)[0] * [40, 20, 40, 20]
        for config in (OUTLINES, unlimited)
    )
    np.testing.assert_allclose(whole_way, outline, atol=0.05)
    start = box * [40, 20, 40, 20]
    fractions = (shipped - start) / (whole_way - start)
    assert 0.4 < fractions.min() <= fractions.max() < 1


def test_outline_fitting_skips_small_crowded_and_blank_boxes():
    def move(maps, box):
        return abs(
            outlines.fit_to_outlines(maps, np.float32([box]), np.ones((1, 1)), OUTLINES) - box
        ).max()

    loose, one = [0.3, 0.1, 0.7, 0.9], ((6, 14), (16, 24))
    assert move(make_patch_features(one), loose) > 0.15
    assert move(make_patch_features(one, ((0, 20), (0, 10)), ((0, 20), (30, 40))), loose) < 0.005
    assert move(make_patch_features(((9, 10), (20, 21))), [0.47, 0.43, 0.55, 0.52]) < 0.005
    assert move(make_patch_features(), loose) < 0.005


def test_feature_contrast_matches_known_values():
    maps = make_patch_features(((0, 20), (0, 20)))
    # An object's fraction q of a box gives a contrast of (2q - 1) squared.
    boxes = np.float32([[0, 0, 0.5, 1], [0, 0, 2 / 3, 1], [0, 0, 1, 1]])
    contrast = pooling.compute_feature_contrast((0, 3), maps, boxes)
    np.testing.assert_allclose(contrast, [1, 0.25, 0], atol=1e-5)
