"""The audit's and the selection's arithmetic, on Gaussian clusters."""

import numpy as np
import pytest

from yolo9000.review import image_selection, label_errors
from yolo9000.review.box_errors import _fit_with_missing_labels
from yolo9000.roi_heads.pooling import normalise_rows
from yolo9000.wordtree.hierarchy import sigmoid


def make_clusters(labels, noise=0.1):
    rng = np.random.default_rng(0)
    return normalise_rows(np.eye(32)[labels] + rng.normal(0, noise, (len(labels), 32)))


def test_a_prediction_does_not_depend_on_its_own_images_labels():
    labels, images = np.arange(60) // 2 % 3, np.arange(60) // 2
    vectors, changed = make_clusters(labels), labels.copy()
    changed[1] = 2  # an image's fold follows from its first row
    before, after = (
        label_errors.predict_out_of_fold(vectors, y, images, 3) for y in (labels, changed)
    )
    assert before.argmax(axis=1).tolist() == labels.tolist()
    assert after[:2] == pytest.approx(before[:2], abs=1e-3)
    assert after[2:] != pytest.approx(before[2:], abs=1e-3)


def test_scores_add_up_to_the_number_of_errors():
    labels = np.arange(1000) % 5
    given = np.where(np.arange(1000) < 80, (labels + 1 + np.arange(1000) // 5 % 4) % 5, labels)
    arguments = make_clusters(labels, 0.3), given, np.arange(1000), np.eye(5, dtype=bool)
    scores, suggested = label_errors.score_wrong_classes(*arguments)
    assert scores.sum() == pytest.approx(80, abs=12)
    assert np.mean(np.argsort(-scores)[:80] < 80) > 0.8
    assert np.mean(suggested[:80] == labels[:80]) > 0.9


@pytest.mark.parametrize("labels", [[0], [0, 0, 0, 0], [0, 1], [0, 0, 0, 1]])
def test_tiny_sets_have_no_likely_errors(labels):
    labels, includes = np.array(labels), np.eye(2, dtype=bool)
    scores, _ = label_errors.score_wrong_classes(
        make_clusters(labels), labels, np.arange(len(labels)), includes
    )
    assert (scores < 0.5).all()


def test_the_rate_of_missing_boxes_is_recovered():
    rng = np.random.default_rng(0)
    features = np.column_stack([np.ones(5000), rng.normal(size=5000)])
    is_due = rng.random(5000) < sigmoid(features @ [1, 4])
    weights, rate = _fit_with_missing_labels(features, is_due & (rng.random(5000) > 0.1))
    assert (weights, rate) == (pytest.approx([1, 4], abs=0.5), pytest.approx(0.1, abs=0.02))


def test_small_pools_and_blocks_cover_every_cluster(monkeypatch):
    monkeypatch.setattr(image_selection, "POOL_SIZE", 100)
    monkeypatch.setattr(image_selection, "PICKS_PER_POOL", 3)
    monkeypatch.setattr(label_errors, "_BLOCK_ELEMENTS", 50)
    labels = np.append(np.arange(400) % 10, [0, 1])
    rows = image_selection.select_covering_rows(make_clusters(labels, 0.05), np.ones(400), 8)
    assert sorted(labels[rows]) == list(range(2, 10))
