"""Exports match `Detector.detect` when OpenCV, ONNX Runtime or LiteRT runs them."""

import ast
import json
import re
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import yaml

import yolo9000
from support import models
from support.darknet import SMALL_CFG, write_darknet_files
from support.exports import (
    assert_contains_candidates,
    build_format2_base_spec,
    draw_outputs,
    run_onnxruntime,
    run_opencv,
    save_decoding_graph,
)
from yolo9000 import InputError, WordTree
from yolo9000.boxes import clip_boxes
from yolo9000.cli import main
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.head_configs import Format2ImageNet
from yolo9000.data.images import read_image
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import InputWarning, TrainingError
from yolo9000.export import yolo_output

TREE_MODEL, ADDED_MODEL = (Path(__file__).parents[1] / f"format{n}" / "model.keras" for n in (1, 2))


def prepare_input(detector):
    """The standard input for an image, and the library's candidates in its pixels."""
    pixels = detector.preprocess(ADDED_MODEL.with_name("image.png")).pixels
    (candidates,) = detector.predict_candidates([detector.preprocess(pixels)], 0.02)
    return cv2.dnn.blobFromImage(pixels, 1 / 255), candidates


def assert_same_detections(exported, original):
    actual, expected = (
        detector.detect(ADDED_MODEL.with_name("image.png"), score=0.05, tree_threshold=0.2, limit=9)
        for detector in (exported, original)
    )
    assert exported.spec == original.spec
    assert actual.labels == expected.labels != []
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.02)
    for path, expected_path in zip(actual.paths, expected.paths, strict=True):
        assert dict(path) == pytest.approx(dict(expected_path), abs=1e-4)


@pytest.mark.keras
@pytest.mark.parametrize("model", [TREE_MODEL, ADDED_MODEL, "oracle.weights"])
def test_opencv_and_onnxruntime_match_detect(model):
    write_darknet_files(SMALL_CFG)
    detector = yolo9000.load(model, engine="keras", precision="float32", size=(96, 64))
    detector.spec = replace(detector.spec, thresholds=(0.04,) * len(detector.tree))
    detector.export("m.onnx")
    images, candidates = prepare_input(detector)
    for run in (run_opencv, run_onnxruntime):
        assert_contains_candidates(run("m.onnx", images), candidates, detector.spec)
    onnx.checker.check_model(graph := onnx.load("m.onnx"), full_check=True)
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    assert all(
        "kernel_shape" in {attribute.name for attribute in node.attribute} for node in convolutions
    )
    entries = {entry.key: entry.value for entry in graph.metadata_props}
    assert ast.literal_eval(entries["names"]) == dict(enumerate(detector.tree.labels))
    assert entries["imgsz"] == "[64, 96]"
    assert json.loads(entries["thresholds"]) == [0.04] * len(detector.tree)
    assert all("constants" in k for k, _ in json.loads(entries["yolo9000"])["class_weights"])
    for engine in ("openvino", "onnxruntime"):
        exported = yolo9000.load("m.onnx", engine=engine, precision="float32")
        assert_same_detections(exported, detector)


def run_traced_decoder(spec, shapes, rng):
    """The decoding alone, on random features. Returns its output and the library's candidates."""
    images, candidates = save_decoding_graph(spec, draw_outputs(shapes, rng), rng)
    return run_opencv("m.onnx", images), candidates


@pytest.mark.parametrize("implicit_other", [True, False])
def test_top_boxes_of_large_tree_are_labelled_like_detect(monkeypatch, implicit_other):
    monkeypatch.setattr(yolo_output, "MAX_SCORES", 1)
    rng = np.random.default_rng(0)
    parents = [-1, -1, *(rng.integers(node) for node in range(2, 60))]
    tree = WordTree(list(map(str, range(60))), parents, implicit_other=implicit_other)
    spec = ModelSpec(tree, Grid((Scale(8, ((20, 20), (9, 30))),), 2, "squared"), (160, 128))
    output, candidates = run_traced_decoder(spec, [(640, 5), (320, 4)], rng)
    assert output.shape == (1, 64, 400)
    labels = assert_contains_candidates(output, candidates, spec)
    assert {1, 2, 3, 4} <= set(tree.depths[labels]) and tree.only_children.any()
    assert ((output[0, 4:] > 0).sum(axis=0) <= 2).all()  # one under each top-level label


def test_graph_includes_voting_outlines_and_imagenet_classes():
    spec, rng = build_format2_base_spec((96, 128)), np.random.default_rng(0)
    output, candidates = run_traced_decoder(spec, [(48, 5), (48, 4), (8, 6, 5), (2, 2, 40)], rng)
    assert set(assert_contains_candidates(output, candidates, spec)) & set(
        spec.find_roi_head(Format2ImageNet).nodes
    )


def read_by_guessing_axes(output):
    """The (boxes, 4 + labels) table of a reader that takes the longer axis for the boxes."""
    table = np.squeeze(output)
    return table.T if table.shape[0] < table.shape[1] else table


@pytest.mark.parametrize(("label_count", "column_count"), [(1, 8), (4, 10), (40, 46)])
def test_empty_boxes_are_added_until_they_outnumber_the_rows(label_count, column_count):
    tree = WordTree.flat(list(map(str, range(label_count))))
    spec = ModelSpec(tree, Grid((Scale(32, ((20, 20), (9, 30))),)), (64, 64))
    outputs = draw_outputs([(8, 5), (4, 4)], rng := np.random.default_rng(0))
    outputs[0][..., 4] = 2
    images, candidates = save_decoding_graph(spec, outputs, rng)
    for run in (run_opencv, run_onnxruntime):
        table = read_by_guessing_axes(run("m.onnx", images))
        assert table.shape == (column_count, 4 + label_count)
        assert_contains_candidates(table.T[None], candidates, spec)
        assert not table[8:].any()


def test_large_tree_has_its_top_levels_in_output0_and_all_in_this_library():
    from yolo9000.model import DetectionModel, build_network

    parents = [-1] * 2 + [0, 1] * 10 + list(range(2, 22)) * 450
    tree = WordTree([f"n{node}" for node in range(len(parents))], parents)
    spec = ModelSpec(tree, Grid((Scale(32, ((20, 20),)),)), (128, 64))
    model = DetectionModel(build_network("nano", 0.03, (32,)), spec)
    bias = np.zeros(model.heads[0].class_bias.shape)
    bias[[1, 5, 25]] = 20
    model.heads[0].class_bias.assign(bias)
    with pytest.warns(InputWarning, match="22 of the 9,022 labels"):
        yolo9000.Detector.of(model).export("m.onnx")
    entries = {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}
    assert ast.literal_eval(entries["names"]) == {node: f"n{node}" for node in range(22)}
    images = np.zeros((1, 3, 64, 128), np.float32)
    table = read_by_guessing_axes(run_opencv("m.onnx", images))
    assert (table.shape, table[:8, 4:].argmax(axis=1).tolist()) == ((28, 26), [5] * 8)
    detections = yolo9000.load("m.onnx").detect(np.zeros((64, 128, 3), np.uint8), score=1e-4)
    assert set(detections.labels) == {"n25"}
    yolo9000.Detector.of(model).export("all.onnx", all_labels=True)
    assert run_opencv("all.onnx", images)[0, 4:].argmax(axis=0).tolist() == [25] * 8


@pytest.mark.parametrize("out", ["v1.2_openvino_model", "v1.2_openvino_model/model.xml"])
def test_openvino_directory_has_its_metadata_file(out):
    assert main(["export", str(TREE_MODEL), out, "--size=96x64"]) == 0
    metadata = yaml.safe_load(Path("v1.2_openvino_model/metadata.yaml").read_text())
    original = yolo9000.load(TREE_MODEL, engine="keras", size=(96, 64))
    assert metadata["names"] == dict(enumerate(original.tree.labels))
    assert (metadata["imgsz"], metadata["task"]) == ([64, 96], "detect")
    exported = yolo9000.load("v1.2_openvino_model", precision="float32")
    assert_same_detections(exported, original)
    assert main(["export", str(TREE_MODEL), "v1.2_openvino_model/second.xml"]) == 2


@pytest.mark.keras
def test_saved_model_takes_channels_last_and_returns_a_tensor():
    import keras

    detector = yolo9000.load(TREE_MODEL, engine="keras", size=(96, 64))
    if keras.backend.backend() == "torch":
        with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
            detector.export("v1.2_saved_model")
        return
    import tensorflow as tf

    assert detector.export("v1.2_saved_model").shapes[0] == (1, 64, 96, 3)
    images, candidates = prepare_input(detector)
    loaded = tf.saved_model.load("v1.2_saved_model")
    assert_contains_candidates(
        loaded.serving_default(images.transpose(0, 2, 3, 1)).numpy(), candidates, detector.spec
    )
    metadata = yaml.safe_load(Path("v1.2_saved_model/metadata.yaml").read_text())
    assert metadata["names"] == dict(enumerate(detector.tree.labels))


def test_documented_script_matches_detect(demo_run, demo, pytestconfig, capsys):
    page = (pytestconfig.rootpath / "docs" / "deploying.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"(?s)```python\n(import cv2.*?)```", page)
    scene = np.tile(read_image(demo / "images/test/test-000.png"), (2, 3, 1))
    cv2.imwrite("smear.jpg", cv2.resize(scene, (400, 266))[..., ::-1])
    options = "--size=320x256", "--resize=letterbox"
    assert main(["export", str(demo_run.folder), "cells.onnx", *options]) == 0
    assert "Resize images to 320 x 256 (letterbox)." in capsys.readouterr().out
    exec(script, {})
    rows = np.loadtxt(capsys.readouterr().out.splitlines())
    detections = yolo9000.load("cells.onnx", precision="float32").detect("smear.jpg", score=0.3)
    assert len(detections) > 5 and rows[:, 0].tolist() == detections.class_ids.tolist()
    np.testing.assert_allclose(rows[:, 1], detections.scores, atol=1e-3)
    corners = np.c_[rows[:, 2:4], rows[:, 2:4] + rows[:, 4:]]
    np.testing.assert_allclose(clip_boxes(corners, (400, 266)), detections.xyxy, atol=0.3)


@pytest.mark.keras
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter")
def test_litert_matches_detect():
    import keras

    detector = yolo9000.load(ADDED_MODEL, engine="keras", size=(96, 64))
    if keras.backend.backend() == "torch":
        with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
            detector.export("m.tflite")
        return
    import tensorflow as tf

    detector.export("m.tflite")
    images, candidates = prepare_input(detector)
    interpreter = tf.lite.Interpreter("m.tflite")
    interpreter.allocate_tensors()
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(given["index"], images)
    interpreter.invoke()
    output = interpreter.get_tensor(taken["index"])
    output[0, :4] *= np.float32([96, 64, 96, 64])[:, None]
    assert_contains_candidates(output, candidates, detector.spec)
    with zipfile.ZipFile("m.tflite") as archive:
        assert json.loads(archive.read("metadata.json"))["names"]["2"] == "cyan"
    assert_same_detections(yolo9000.load("m.tflite"), detector)


@pytest.mark.keras
def test_column_is_added_to_a_table_without_a_channels_first_bias():
    """LiteRT cannot convert that operator on three axes, and `base` adds such columns."""
    import keras

    from yolo9000.export.saved_model import add_node

    table, column = np.ones((1, 3, 2), np.float32), np.float32([[[1], [2], [3]]])
    result = keras.ops.convert_to_numpy(add_node("Add", table, column))
    assert result.tolist() == [[[2, 2], [3, 3], [4, 4]]]
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        graph = tf.function(partial(add_node, "Add")).get_concrete_function(table, column).graph
        assert "BiasAdd" not in {operation.type for operation in graph.get_operations()}


def test_sparse_graph_takes_any_size_and_very_large_trees(monkeypatch, capsys):
    assert main(["export", str(TREE_MODEL), "standard.onnx"]) == 0
    with pytest.raises(InputError, match=r"runs at one size.*--sparse"):
        yolo9000.load("standard.onnx", size=96)
    assert main(["export", str(TREE_MODEL), "sparse.onnx", "--sparse"]) == 0
    assert main(["export", str(TREE_MODEL), "sparse.keras", "--sparse"]) == 2
    monkeypatch.setattr("yolo9000.inference.exporting.MAX_STANDARD_LABELS", 5)
    assert main(["export", str(TREE_MODEL), "large.onnx"]) == 0
    assert "With 6 labels, the graph is sparse" in capsys.readouterr().out
    assert Path("large.onnx").read_bytes() == Path("sparse.onnx").read_bytes()
    assert_same_detections(
        yolo9000.load("sparse.onnx", size=96, precision="float32"),
        yolo9000.load(TREE_MODEL, size=96, engine="keras"),
    )


def test_classifier_output_is_leaf_probabilities():
    from yolo9000.model import ClassificationModel, build_network

    spec = replace(yolo9000.load(TREE_MODEL, engine="keras").spec, grid=Grid(()))
    model, logits = ClassificationModel(build_network("nano", 0.03, ()), spec), np.arange(6.0) / 2
    model.head.bias.assign(logits)
    yolo9000.Classifier.of(model).export("m.onnx")
    output = run_opencv("m.onnx", np.zeros((1, 3, 64, 64), np.float32))
    leaves = spec.tree.probabilities(logits) * (spec.tree.heights[:-1] == 0)
    np.testing.assert_allclose(output, [leaves], atol=1e-6)


def test_export_whose_decoding_differs_is_not_written(monkeypatch):
    monkeypatch.setattr(yolo_output, "get_box_sizes", lambda boxes: boxes[:, 2:] * 2)
    with pytest.raises(TrainingError, match="differ"):
        yolo9000.load(TREE_MODEL, engine="keras").export("m.onnx")
    assert not Path("m.onnx").exists()


def test_transformer_dense_layers_are_quantised_but_not_attention():
    import keras

    from yolo9000.model import DetectionModel
    from yolo9000.model.backbones.dinov2 import VisionTransformer

    images, layer = keras.Input((None, None, 3)), VisionTransformer(width=64, taps=(1,), regions=2)
    network = keras.Model(images, layer(keras.layers.Rescaling(1 / 255)(images)))
    spec = ModelSpec(WordTree.flat(["red", "green"]), Grid.anchor_free((16,)), (64, 64))
    model, rng = DetectionModel(network, spec), np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.1, weight.shape) for weight in model.weights])
    (detector := yolo9000.Detector.of(model)).export("m.onnx", int8=models.make_squares_dataset(10))
    kernels = [
        initializer
        for initializer in onnx.load("m.onnx").graph.initializer
        if np.prod(initializer.dims) >= 4096
    ]
    assert (
        sum(
            kernel.data_type == onnx.TensorProto.INT8 and len(kernel.dims) == 2
            for kernel in kernels
        )
        == 4
    )
    pixels = models.make_squares_dataset().split("val")[0].image[None]
    exact, rough = (model.engine(pixels)[1] for model in (detector, yolo9000.load("m.onnx")))
    assert 0.99 < np.corrcoef(exact.ravel(), rough.ravel())[0, 1] < 1
