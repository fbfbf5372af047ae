"""Anchors, the grid, and the assignment of anchors to ground-truth boxes."""

from pathlib import Path

import numpy as np
import pytest

from support.common import make_random_boxes, make_view
from yolo9000 import WordTree
from yolo9000.boxes import from_centres
from yolo9000.data.assignment import Matcher
from yolo9000.data.grid import Grid, Scale, assign_anchors_to_strides, fit_anchors
from yolo9000.data.sample import Sample
from yolo9000.data.statistics import choose_input_size
from yolo9000.data.targets import TargetEncoder
from yolo9000.presets import PRESETS

GRID = Grid((Scale(16, ((16, 16), (40, 20))),))


def list_matches(matcher, boxes, grid=GRID, size=(64, 32)):
    result = matcher(np.array(boxes, float), np.zeros(len(boxes), int), grid, size)
    return sorted(zip(*(column.tolist() for column in result), strict=True))


def test_k_means_finds_the_clusters_and_their_number():
    shapes = np.array([[10, 12], [60, 20], [90, 100]])
    sizes = shapes.repeat(200, axis=0) * np.random.default_rng(0).uniform(0.9, 1.1, (600, 2))
    anchors = fit_anchors(sizes, np.ones(600), None)
    np.testing.assert_allclose(anchors[[0, -1]], shapes[[0, -1]], rtol=0.05)
    np.testing.assert_allclose(fit_anchors(sizes, np.ones(600), 3), shapes, rtol=0.03)
    assert len(anchors) == 3
    assert [scale.stride for scale in assign_anchors_to_strides(anchors, (8, 16, 32))] == [8, 16]


def test_k_means_accepts_more_anchors_than_shapes():
    np.testing.assert_array_equal(fit_anchors(np.array([[8.0, 9]]), np.ones(1), 2), [[8, 9]] * 2)


@pytest.mark.parametrize(
    ("image", "side", "expected"),
    [
        ((640, 480), 35, (256, 192)),
        ((480, 640), 300, (128, 160)),
        ((4000, 1000), 20, (640, 160)),
        ((100, 100), 4, (96, 96)),
    ],
)
def test_input_size_follows_images_and_objects(image, side, expected):
    sample = Sample(Path(), image, np.array([[0, 0, side, side]]), np.array([0]))
    assert choose_input_size([sample], PRESETS["nano"], joint=True) == expected


def test_decoding_matches_known_values():
    raw = np.array([np.log(3), 0, np.log(2), 0])
    box = GRID.decode(raw, GRID.priors((64, 32))[(1 * 4 + 2) * 2 + 1])
    np.testing.assert_allclose(box, from_centres(np.array([44, 24]), np.array([80, 20])))


@pytest.mark.parametrize(("matcher", "span"), [(Matcher(), 1.0), (Matcher(1.0, 0.6), 2.5)])
def test_every_positive_sample_can_predict_its_box(matcher, span):
    grid, size = Grid((Scale(8, ((9, 9),)), *GRID.scales), span), (96, 64)
    boxes = make_random_boxes(np.random.default_rng(0), 25, size)
    rows, anchors = matcher(boxes, np.zeros(25, int), grid, size)
    priors = grid.priors(size)[anchors]
    offsets, log_sizes = grid.encode(boxes[rows], priors)
    raw = np.hstack([2 * np.arctanh((offsets - 0.5) * 2 / span), log_sizes])
    np.testing.assert_allclose(grid.decode(raw, priors), boxes[rows], atol=1e-4)
    assert len(set(anchors)) == len(anchors)


def test_box_whose_best_anchor_is_in_use_gets_the_best_free_one():
    assert list_matches(Matcher(), [[16, 0, 32, 16]] * 3) == [(0, 2), (1, 3)]


def test_nearby_cells_are_positive_too_unless_they_are_another_box_best():
    assert list_matches(Matcher(reach=1.0), [[19, 2, 35, 18]]) == [(0, 2), (0, 4), (0, 10)]
    both = list_matches(Matcher(reach=1.0), [[23, 0, 39, 16], [39, 0, 55, 16]])
    assert both == [(0, 2), (1, 4), (1, 6)]


def test_box_count_is_unlimited():
    corners = np.indices((30, 30)).reshape(2, -1).T * 16.0
    encoder = TargetEncoder(WordTree.flat(["a"]), GRID)
    views = [make_view(np.hstack([corners, corners + 16]), size=(480, 480))]
    targets, *counts = encoder.encode_and_count(views, warm_up=False)
    assert (targets.positives.weights.sum(), counts) == (900, [900, 0])


def test_ignored_boxes_are_neither_object_nor_background():
    views = [make_view([[0, 0, 16, 16]], ignored=[True]), make_view(), make_view(image_label=0)]
    targets = TargetEncoder(WordTree.flat(["a"]), GRID)(views)
    background = targets.negatives.mask.reshape(3, 4, 4, 2)
    assert not targets.positives.weights.any()
    assert not background[0, :2, :2].any()
    assert background.sum(axis=(1, 2, 3)).tolist() == [24, 32, 32]
    assert targets.has_image_label.tolist() == [0, 0, 1]
