"""Edge voting: known answers, and the same result in training, decoding and exports."""

import cv2
import numpy as np
import pytest
from keras import ops

import yolo9000
from support.exports import assert_contains_candidates, run_onnxruntime, run_opencv
from support.models import make_frozen_fit_options, make_squares_dataset
from yolo9000.boxes import iou
from yolo9000.data.edge_voting import vote_on_edges
from yolo9000.data.head_configs import EdgeVoting
from yolo9000.model.head import Predictions

CONFIG = EdgeVoting()
CELLS = np.arange(20, dtype=np.float32), np.arange(10, dtype=np.float32)
OBJECT = np.float32([0.21, 0.33, 0.72, 0.86])


def create_votes(logit):
    """(10, 20, 8) maps in which every cell points at the edges of `OBJECT`."""
    x, y = np.meshgrid(*(indices + 0.5 for indices in CELLS))
    offsets = OBJECT * (20, 10, 20, 10) - np.stack([x, y, x, y], axis=-1)
    return np.concatenate([offsets, np.full_like(offsets, logit)], axis=-1).astype(np.float32)


def test_confident_votes_move_edges_and_weak_ones_do_not():
    boxes = np.float32([[0.25, 0.3, 0.68, 0.9], [0.18, 0.38, 0.75, 0.8]])
    np.testing.assert_allclose(
        vote_on_edges(create_votes(9), boxes, CELLS, CONFIG), [OBJECT] * 2, atol=1e-3
    )
    np.testing.assert_allclose(
        vote_on_edges(create_votes(-9), boxes, CELLS, CONFIG), boxes, atol=2e-3
    )


def test_only_cells_along_an_edge_vote_for_it():
    maps, boxes = create_votes(9), OBJECT[None] + 0.01
    maps[:3, :, 0] = maps[:, 12:, 0] = 50  # above the box, and far to the right of its left edge
    assert vote_on_edges(maps, boxes, CELLS, CONFIG)[0, 0] == pytest.approx(OBJECT[0], abs=1e-3)


@pytest.mark.keras
def test_batched_voting_in_the_loss_uses_each_boxes_own_image():
    rng = np.random.default_rng(0)
    maps, images = rng.normal(size=(3, 10, 20, 8)).astype(np.float32), np.int32([2, 0, 2, 1])
    boxes = (OBJECT + rng.uniform(-0.1, 0.1, (4, 4))).astype(np.float32)
    predictions = Predictions(None, [ops.convert_to_tensor(maps)], [], None, (), CONFIG)
    actual = predictions.refine_boxes(*map(ops.convert_to_tensor, (images, boxes)))
    expected = [vote_on_edges(maps[i], boxes[[n]], CELLS, CONFIG)[0] for n, i in enumerate(images)]
    np.testing.assert_allclose(ops.convert_to_numpy(actual), expected, atol=1e-5)


@pytest.mark.keras
def test_training_teaches_the_votes_to_correct_boxes_and_exports_keep_them():
    yolo9000.fit(**make_frozen_fit_options(epochs=30), out="run")
    detector = yolo9000.load("run", engine="keras", precision="float32")
    samples, ious = make_squares_dataset().split("val"), []
    for sample in samples:
        image = detector.preprocess(sample.image)
        maps = detector.run_engine(image)[detector.spec.output_names.index("edges")]
        displaced = (sample.boxes + np.float32([2, -2, 2, -2])) / 64
        refined = vote_on_edges(maps, displaced, (np.arange(8.0),) * 2, CONFIG)
        ious.append(iou(np.vstack([displaced, refined]) * 64, sample.boxes))
    before, after = np.mean(ious, axis=0)
    assert after > before + 0.03

    detector.export("m.onnx")
    (candidates,) = detector.predict_candidates([image], 0.02)
    for run in (run_opencv, run_onnxruntime):
        output = run("m.onnx", cv2.dnn.blobFromImage(image.pixels, 1 / 255))
        assert_contains_candidates(output, candidates, detector.spec)
