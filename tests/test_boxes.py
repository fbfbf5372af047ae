import numpy as np
import pytest

from support.common import make_random_boxes
from yolo9000.boxes import (
    compute_ioa,
    compute_shape_iou,
    from_centres,
    get_box_centres,
    get_box_sizes,
    iou,
    nms,
)


def test_iou_matches_known_values():
    others = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [2, 2, 3, 3], [5, 5, 5, 5]], float)
    np.testing.assert_allclose(iou(others[0], others), [1, 1 / 3, 0, 0])
    assert compute_shape_iou(np.array([[2.0, 4]]), np.array([[4.0, 2]])) == pytest.approx(1 / 3)


@pytest.mark.parametrize("count", [0, 1, 30, 300])
def test_nms_equals_its_definition(count):
    rng = np.random.default_rng(count)
    boxes, scores = make_random_boxes(rng, count), rng.uniform(0.01, 1, count).astype(np.float32)
    groups, kept = rng.integers(3, size=count), []
    for box in np.argsort(-scores):
        rivals = [other for other in kept if groups[other] == groups[box]]
        if not (iou(boxes[box], boxes[rivals]) > 0.4).any():
            kept.append(box)
    assert nms(boxes, scores, groups, 0.4).tolist() == kept


@pytest.mark.parametrize("threshold", [0, 0.1, 0.45, 0.7, 1])
def test_nms_among_nearby_boxes_equals_nms_among_all(monkeypatch, threshold):
    """Crowded boxes from specks to the whole image, with tied scores."""
    rng = np.random.default_rng(0)
    size = np.exp(rng.normal(3, 0.9, (2000, 1)) + rng.normal(0, 0.3, (2000, 2)))
    boxes = from_centres(rng.uniform(0, (400, 150), (2000, 2)), size)
    arguments = boxes, rng.integers(1, 99, 2000) / 100, np.zeros(2000, int), threshold
    expected = nms(*arguments).tolist()
    assert len(expected) < 2000 or threshold == 1
    monkeypatch.setattr("yolo9000.boxes.MIN_BOXES_FOR_GRID_NMS", 1)
    assert nms(*arguments).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_overlaps_equal_a_count_of_pixels(seed):
    boxes = make_random_boxes(np.random.default_rng(seed), 12, (30, 30)).round().astype(int)
    masks = np.zeros((len(boxes), 30, 30), bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes, strict=True):
        mask[y0:y1, x0:x1] = True
    shared, either = (
        (op(masks[:, None], masks)).sum((2, 3)) for op in (np.logical_and, np.logical_or)
    )
    np.testing.assert_allclose(iou(boxes[:, None], boxes), shared / either)
    np.testing.assert_allclose(
        compute_ioa(boxes[:, None], boxes), shared / masks.sum((1, 2))[:, None]
    )
    np.testing.assert_allclose(from_centres(get_box_centres(boxes), get_box_sizes(boxes)), boxes)
