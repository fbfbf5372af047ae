"""Exports give finite outputs, and the same detections, when they run in float16."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import yolo9000
from support import models
from support.darknet import SMALL_CFG, write_darknet_files
from support.exports import (
    FORMAT2_PROTOTYPES,
    build_format2_base_spec,
    draw_outputs,
    run_in_float16,
    save_decoding_graph,
)
from yolo9000 import WordTree
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.spec import ModelSpec
from yolo9000.inference.engines.openvino_engine import get_openvino_core
from yolo9000.optional import import_optional

TREE_MODEL, ADDED_MODEL = (Path(__file__).parents[1] / f"format{n}" / "model.keras" for n in (1, 2))


def run_in_openvino(path, images, precision):
    """A processor without float16 computes in float32 instead, unlike in `run_in_float16`."""
    options = {"INFERENCE_PRECISION_HINT": precision}
    return get_openvino_core().compile_model(path, "CPU", options)(images)[0]


def assert_close(output, expected, side):
    """The five best boxes are within 1% of the input's side, and their scores within 0.02."""
    assert np.isfinite(output).all()
    rows, expected_rows = output[0].T, expected[0].T
    best = expected_rows[np.argsort(-expected_rows[:, 4:].max(axis=1))[:5]]
    box_errors = abs(best[:, None, :4] - rows[:, :4]).max(axis=2) / (0.01 * side)
    score_errors = abs(best[:, None, 4:] - rows[:, 4:]).max(axis=2) / 0.02
    assert np.maximum(box_errors, score_errors).min(axis=1).max() < 1


@pytest.mark.parametrize("model", [TREE_MODEL, ADDED_MODEL, "oracle.weights"])
def test_full_export_gives_the_same_boxes_in_float16(model):
    write_darknet_files(SMALL_CFG)
    detector = yolo9000.load(model, engine="keras", size=320)
    detector.export("m.onnx")
    pixels = detector.preprocess(ADDED_MODEL.with_name("image.png")).pixels
    images = cv2.dnn.blobFromImage(pixels, 1 / 255)
    expected = run_in_openvino("m.onnx", images, "f32")
    assert_close(run_in_float16("m.onnx", images), expected, 320)
    assert_close(run_in_openvino("m.onnx", images, "f16"), expected, 320)
    assert np.isfinite(run_in_float16("m.onnx", images * 0, flush_subnormals=True)).all()


def test_base_gives_the_same_boxes_in_float16(hub, real_data):
    detector = yolo9000.load("base", engine="keras", size=288)  # areas overflow from 256 px
    detector.export("m.onnx")
    pixels = detector.spec.fix_input_size().preprocess(real_data / "darknet" / "dog.jpg").pixels
    images = cv2.dnn.blobFromImage(pixels, 1 / 255)
    expected = run_in_openvino("m.onnx", images, "f32")
    assert expected[0, 4:].max() > 0.7
    assert_close(run_in_float16("m.onnx", images), expected, 288)


def test_int8_export_runs_in_reduced_precision_in_any_program():
    from yolo9000.model import DetectionModel, build_network

    spec = ModelSpec(WordTree.flat(["red", "green"]), Grid((Scale(8, ((9, 9),)),)), (64, 64))
    model = DetectionModel(build_network("nano", 0.125, (8,)), spec)
    yolo9000.Detector.of(model).export("m.onnx", int8=models.make_squares_dataset(10))
    graph = onnx.load("m.onnx").graph
    zero_points = [
        onnx.numpy_helper.to_array(initializer)
        for initializer in graph.initializer
        if "zero_point" in initializer.name
    ]
    assert {zero_point.dtype.name for zero_point in zero_points if zero_point.any()} == {"uint8"}
    images = np.full((1, 3, 64, 64), 0.5, np.float32)
    expected = run_in_openvino("m.onnx", images, "f32")
    assert_close(run_in_openvino("m.onnx", images, "f16"), expected, 64)
    runtime = import_optional("onnxruntime").InferenceSession("m.onnx")
    assert_close(runtime.run(None, {"images": images})[0], expected, 64)


def build_spec(kind):
    if kind == "anchors":
        grid = Grid((Scale(16, ((300, 200),)),))
        return ModelSpec(WordTree.load("blood"), grid, (320, 256)), [(320, 5), (320, 4)]
    spec, rng = build_format2_base_spec((320, 256)), np.random.default_rng(0)
    if kind == "added":  # one class is added, and one is an inner node, which does not compete
        nodes = np.array([spec.tree.index("koala"), spec.tree.index("dog")])
        vectors, ones = rng.normal(0, 0.5, (2, 4)), np.ones(1)
        means = spec.means.add_examples(nodes[:1], vectors[:1], ones, added=True)
        spec = replace(spec, means=means.add_examples(nodes[1:], vectors[1:], ones))
        spec = replace(spec, roi_heads=(*spec.roi_heads, FORMAT2_PROTOTYPES))
    return spec, [(320, 5), (320, 4), (16, 20, 5), (2, 2, 40)]


@pytest.mark.parametrize("kind", ["anchors", "base", "added"])
def test_extreme_network_outputs_are_decoded_to_finite_values(kind):
    (spec, shapes), rng = build_spec(kind), np.random.default_rng(0)
    raw, *features = draw_outputs(shapes, rng)
    save_decoding_graph(spec, [raw, *features], rng)
    cases = {
        "no objects": [raw - np.float32([0, 0, 0, 0, 30]), *features],
        "huge, empty and distant boxes": [raw * np.float32([40, 40, 40, 40, 3]), *features],
        "constant features": [raw, *(feature_map * 0 for feature_map in features)],
        "large features": [raw, *(feature_map * 200 for feature_map in features)],
    }
    images = np.stack(
        [np.concatenate([output.ravel() for output in case]) for case in cases.values()]
    )
    for name, image in zip(cases, images, strict=True):
        output = run_in_float16("m.onnx", image[None], flush_subnormals=True)
        assert np.isfinite(output).all(), name
        assert 0 <= output[0, 4:].min() <= output[0, 4:].max() <= 1.01, name
