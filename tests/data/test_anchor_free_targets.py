"""Anchor-free boxes: their coding, assignment and augmentation, and means over them."""

import numpy as np
import pytest

from yolo9000 import WordTree
from yolo9000.data.assignment import CentreMatcher
from yolo9000.data.augment import PhotoAugmentation, View
from yolo9000.data.grid import Grid, Scale, compute_roi_pooling_weights
from yolo9000.data.targets import TargetEncoder
from yolo9000.roi_heads.pooling import compute_pooling_factors

GRID, SIZE = Grid.anchor_free((8, 16)), (128, 96)


def match_boxes(*boxes):
    """For each box, the (column, row, stride) of its positive samples."""
    rows, anchors = CentreMatcher()(np.array(boxes, float), np.zeros(len(boxes), int), GRID, SIZE)
    cells = GRID.priors(SIZE)[:, [0, 1, 4]].astype(int)
    return [{*map(tuple, cells[anchors[rows == n]].tolist())} for n in range(len(boxes))]


def test_centre_is_offset_in_units_of_the_box():
    raw = np.array([1.0, -2.0, np.log(2), np.log(0.5)])
    # Cell (2, 1) at stride 8 is centred on (20, 12), and the box is 64 x 16.
    np.testing.assert_allclose(GRID.decode(raw, GRID.priors(SIZE)[18]), [4, -4, 68, 12], atol=1e-5)


def test_box_is_assigned_to_cells_near_its_centre_on_matching_scales():
    (tiny,), (large,) = match_boxes([19, 11, 21, 13]), match_boxes([16, 0, 96, 80])
    assert tiny == {(2, 1, 8)}
    assert large == {(3, 2, 16), (2, 2, 16), (4, 2, 16), (3, 1, 16), (3, 3, 16)}
    assert {stride for *_, stride in match_boxes([0, 0, 48, 48])[0]} == {8, 16}


def test_smaller_box_wins_a_contested_cell():
    outer, inner = match_boxes([0, 0, 56, 56], [24, 24, 32, 32])
    assert inner == {(3, 3, 8)}
    assert outer == match_boxes([0, 0, 56, 56])[0] - inner


def test_every_box_alone_has_an_anchor_inside_the_grid():
    rng = np.random.default_rng(0)
    corners = np.sort(rng.random((200, 2, 2)) * SIZE, axis=1).reshape(200, 4)
    rows, anchors = CentreMatcher()(corners, np.arange(200), GRID, SIZE)
    assert set(rows) == set(range(200))
    np.testing.assert_array_equal(anchors // sum(GRID.counts(SIZE)), rows)


@pytest.mark.parametrize("grid", [Grid.anchor_free((8,)), Grid((Scale(8, ((9, 9), (20, 9))),))])
def test_crowd_region_is_not_background(grid):
    crowd = np.array([[16.0, 8, 112, 56]]), np.array([0]), np.array([True])
    view = View(np.zeros((96, 128, 3), np.uint8), *crowd)
    targets = TargetEncoder(WordTree.flat(["a"]), grid)([view])
    expected = np.ones((12, 16, len(grid.scales[0].anchors)))
    expected[1:7, 2:14] = 0
    np.testing.assert_array_equal(targets.negatives.mask.reshape(expected.shape), expected)
    assert not targets.positives.weights.any()


def test_box_mean_weights_cells_by_overlap():
    fractions = compute_roi_pooling_weights(
        np.array([[0.125, 0.5], [-1, 0.25], [2, 3]]), np.arange(4.0)
    )
    np.testing.assert_allclose(fractions, [[1 / 3, 2 / 3, 0, 0], [1, 0, 0, 0], [0] * 4], atol=1e-6)
    maps = np.arange(24.0).reshape(2, 4, 3)
    means = np.matmul(*compute_pooling_factors(maps, np.array([[0.25, 0.5, 0.75, 1]])))
    np.testing.assert_allclose(means[0], maps[1, 1:3].mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("mosaic", [0, 1])
def test_boxes_follow_their_objects_through_the_augmentation(mosaic):
    def make_view(label):
        pixels = np.zeros((96, 128, 3), np.uint8)
        pixels[30:60, 40:80, label] = 255
        return View(pixels, np.array([[40.0, 30, 80, 60]]), np.array([label]), np.array([False]))

    augment, rng = PhotoAugmentation("all", colour=0, mosaic=mosaic), np.random.default_rng(0)
    counts = np.zeros(2, int)
    for _ in range(30):
        result = augment(make_view(0), SIZE, rng, [make_view(1)])
        for box, label in zip(result.boxes.round().astype(int), result.labels, strict=True):
            assert result.pixels[box[1] : box[3], box[0] : box[2], label].mean() > 215
        counts += np.bincount(result.labels, minlength=2)
        if not mosaic:
            area = np.prod(result.boxes[0, 2:] - result.boxes[0, :2])
            assert result.pixels.sum() / 255 == pytest.approx(area, rel=0.03)
    assert counts[0] >= (15 if mosaic else 30)
    assert counts[1] >= 45 if mosaic else counts[1] == 0


def test_mosaic_excludes_images_with_other_class_coverage():
    def make_view(label):
        labels = np.array([[0.0, 0, 128, 96]]), np.array([label]), np.array([False])
        return View(np.zeros((96, 128, 3), np.uint8), *labels, covers=frozenset([label]))

    result = PhotoAugmentation(mosaic=1)(
        make_view(0), SIZE, np.random.default_rng(0), [make_view(1)]
    )
    assert (set(result.labels), result.covers) == ({0}, {0})
