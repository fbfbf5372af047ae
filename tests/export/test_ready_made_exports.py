"""Exports of tiny models with the structure of `base`, and the options that shape `output0`."""

import ast
from dataclasses import replace
from functools import cache
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest

import yolo9000
from support.exports import assert_contains_candidates, run_in_float16, run_onnxruntime, run_opencv
from support.ready_made import (
    BLOTCHED_IMAGES,
    QUADRANT_BOXES,
    TREE,
    build_colour_base,
    build_random_base,
    draw_objects,
)
from yolo9000 import Detector, InputError
from yolo9000.boxes import clip_boxes, from_centres
from yolo9000.cli import main
from yolo9000.errors import TrainingError
from yolo9000.export import tracing, yolo_output
from yolo9000.inference.engines import to_nchw_float
from yolo9000.roi_heads.base import BatchContext

TREE_MODEL = Path(__file__).parents[1] / "format1" / "model.keras"
FORMAT2_BASE = Path(__file__).parents[1] / "format2" / "ready-made" / "model.keras"
PIXELS = BLOTCHED_IMAGES[:3]
IMAGES = to_nchw_float(PIXELS)
KINDS = {"plain": ("queries", False), "added": ("queries", True), "grid": ("grid", True)}
CROP_TOLERANCE = 0.01  # `detect` rounds its crops to uint8, and a graph does not


@cache
def get_detector(kind):
    return Detector.of(build_random_base(*KINDS[kind]))


def decode_like_a_graph(detector):
    """The best candidates of each of `PIXELS`, with as many crops as an export has."""
    engine, images = detector.engine, list(map(detector.preprocess, PIXELS))
    options = BatchContext(0, engine.run_crop_network, max_crops=yolo_output.CROP_COUNT)
    outputs, weights = map(detector.run_engine, images), engine.get_class_weights()
    batch = detector.decoder.decode_candidates(images, outputs, weights, options)
    return [candidates[np.argsort(-candidates.objectness)[:8]] for candidates in batch]


def assert_has_all_scores(outputs, detector):
    """`outputs` is `output0` for `IMAGES`, with every label as one of its classes."""
    best_scores = 0
    for output, candidates in zip(outputs, decode_like_a_graph(detector), strict=True):
        scores = candidates.objectness[:, None] * candidates.probabilities
        boxes = clip_boxes(from_centres(output[:2].T, output[2:4].T), (64, 64))
        gaps = abs(np.c_[candidates.boxes, scores][:, None] - np.c_[boxes, output[4:].T])
        assert gaps.max(axis=2).min(axis=1).max() < CROP_TOLERANCE
        best_scores = np.maximum(best_scores, scores.max(axis=0))
    assert best_scores[TREE.index("poodle")] > 2 * CROP_TOLERANCE
    assert len(best_scores) == len(TREE) or best_scores[len(TREE) :].max() > 2 * CROP_TOLERANCE


def assert_same_detections(exported, original, pixels=PIXELS[0]):
    actual, expected = (x.detect(pixels, score=0.05, limit=6) for x in (exported, original))
    assert actual.labels == expected.labels != []
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.02)
    np.testing.assert_allclose(actual.label_scores, expected.label_scores, atol=2e-3)


@pytest.mark.keras
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_export_matches_keras_in_other_readers_and_on_every_engine(kind):
    detector = get_detector(kind)
    detector.export("m.onnx", classes=detector.tree.labels)
    onnx.checker.check_model("m.onnx", full_check=True)
    for run in (run_opencv, run_onnxruntime):
        assert_has_all_scores([run("m.onnx", image[None])[0] for image in IMAGES], detector)
    for engine in ("openvino", "onnxruntime"):
        exported = yolo9000.load("m.onnx", engine=engine, precision="float32")
        assert_same_detections(exported, detector)
    for image in (IMAGES[:1], IMAGES[:1] * 0):
        assert np.isfinite(run_in_float16("m.onnx", image, flush_subnormals=True)).all()


def test_default_output_has_the_labels_of_the_models_tree_threshold():
    (detector := get_detector("plain")).export("m.onnx")
    labels = set()
    for image, candidates in zip(IMAGES, decode_like_a_graph(detector), strict=True):
        output = run_opencv("m.onnx", image[None])
        labels |= set(assert_contains_candidates(output, candidates, detector.spec, CROP_TOLERANCE))
    assert len(set(detector.tree.depths[list(labels)])) > 1


@pytest.mark.parametrize(
    ("kind", "name", "sparse", "engine"),
    [
        ("plain", "m.xml", False, None),
        ("plain", "m.xml", True, None),
        ("added", "m.onnx", True, "onnxruntime"),
        ("added", "m.keras", False, "onnxruntime"),
        ("grid", "m.keras", False, "openvino"),
    ],
)
def test_other_exports_give_the_same_detections(kind, name, sparse, engine):
    (detector := get_detector(kind)).export(name, sparse=sparse)
    exported = yolo9000.load(name, engine=engine, precision="float32")
    keeps_aspect_ratio = sparse or name == "m.keras"
    assert_same_detections(exported, detector, PIXELS[0, : 16 if keeps_aspect_ratio else None])


@pytest.mark.keras
@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter")
@pytest.mark.parametrize(("name", "batch"), [("m.tflite", 3), ("m.savedmodel", "dynamic")])
def test_tensorflow_exports_take_a_batch_and_match_keras(name, batch):
    detector = get_detector("added")
    if keras.backend.backend() == "torch":
        with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
            detector.export(name, batch=batch)
        return
    detector.export(name, batch=batch, classes=detector.tree.labels)
    outputs = np.array((exported := yolo9000.load(name)).engine.run_full_graph(IMAGES))
    outputs[:, :4] *= 64 if name == "m.tflite" else 1
    assert_has_all_scores(outputs, detector)
    assert_same_detections(exported, detector)


def test_int8_export_of_a_batch_keeps_its_crop_network_and_its_accuracy():
    names = ["terrier", "wren"] * 4
    images = [draw_objects(name, seed=seed) for seed, name in enumerate(names)]
    data = yolo9000.Dataset.from_images(
        images,
        [QUADRANT_BOXES[:1]] * 8,
        [[0], [1]] * 4,
        classes=names[:2],
        splits=["train"] * 4 + ["val"] * 4,
    )
    report = Detector.of(build_colour_base()).export("m.onnx", int8=data, batch=2)
    assert (report.float_score, report.int8_score) == (1, 1)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("m.onnx").graph.node}
    assert yolo9000.load("m.onnx").detect(images[1]).labels == ["wren"]
    outputs = run_onnxruntime("m.onnx", to_nchw_float(np.stack(images[:2])))
    labels = outputs[:, 4:].max(axis=2).argmax(axis=1).tolist()
    assert labels == list(map(TREE.index, names[:2]))


def test_export_that_crops_wrongly_is_not_written(monkeypatch):
    monkeypatch.setattr(
        "yolo9000.roi_heads.crop_classifier.crop_windows",
        lambda pixels, *others: tracing.crop_windows(
            255 - pixels if isinstance(pixels, np.ndarray) else pixels, *others
        ),
    )
    with pytest.raises(TrainingError, match="differ"):
        get_detector("plain").export("m.onnx", classes=["poodle"])
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize("batch", [3, "dynamic"])
@pytest.mark.parametrize(
    "source", [TREE_MODEL, FORMAT2_BASE, "added"], ids=["tree", "0.3.0", "base"]
)
def test_batch_gives_each_image_its_own_output(source, batch):
    is_file = isinstance(source, Path)
    detector = yolo9000.load(source, engine="keras", size=64) if is_file else get_detector(source)
    detector.export("single.onnx")
    expected = np.concatenate([run_onnxruntime("single.onnx", image[None]) for image in IMAGES])
    report = detector.export("m.onnx", batch=batch)
    batch_size = None if batch == "dynamic" else batch
    assert report.shapes == ((batch_size, 3, 64, 64), (batch_size, *expected.shape[1:]))
    graph = onnx.load("m.onnx").graph
    for tensor in (graph.input[0], graph.output[0]):
        assert tensor.type.tensor_type.shape.dim[0].dim_value == (batch_size or 0)
    for run in (run_opencv, run_onnxruntime):
        np.testing.assert_allclose(run("m.onnx", IMAGES), expected, rtol=1e-3, atol=1e-3)
    for engine in ("openvino", "onnxruntime"):
        exported = yolo9000.load("m.onnx", engine=engine, precision="float32")
        np.testing.assert_allclose(
            *(x.detect(PIXELS[0], score=0, limit=3).scores for x in (exported, detector)), atol=1e-4
        )


def test_classes_option_keeps_only_those_rows_with_their_own_scores(capsys):
    (model := build_colour_base()).save("m.keras")
    assert (
        main(["export", "m.keras", "m.onnx", "--classes=wren,ANIMAL,car", "--batch=Dynamic"]) == 0
    )
    assert "output0 has shape (batch, 7, 9)." in capsys.readouterr().out
    entries = {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}
    assert ast.literal_eval(entries["names"]) == {0: "wren", 1: "animal", 2: "car"}
    pixels = draw_objects("wren", "badger")
    (output,) = run_onnxruntime("m.onnx", to_nchw_float(pixels[None]))
    for label, scores in zip(("wren", "animal", "car"), output[4:], strict=True):
        expected = Detector.of(model).detect(pixels, classes=[label]).scores
        assert len(expected) == {"wren": 1, "animal": 2, "car": 0}[label]
        np.testing.assert_allclose(np.sort(scores[scores > 0.3])[::-1], expected, atol=1e-3)
    assert sorted(yolo9000.load("m.onnx").detect(pixels).labels) == ["badger", "wren"]


def test_classifier_takes_a_batch_and_classes():
    from yolo9000.model import ClassificationModel, Grid, build_network

    spec = replace(get_detector("plain").spec, grid=Grid(()), resize="stretch", roi_heads=())
    model = ClassificationModel(build_network("nano", 0.03, ()), spec)
    model.head.bias.assign(logits := np.linspace(0, 2, len(spec.tree)))
    yolo9000.Classifier.of(model).export("m.onnx", batch=3, classes=["poodle", "mammal"])
    expected = spec.tree.probabilities(logits)[[spec.tree.index(x) for x in ("poodle", "mammal")]]
    np.testing.assert_allclose(run_opencv("m.onnx", IMAGES), [expected] * 3, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.onnx", {"batch": 0}, "batch is 0"),
        ("m.onnx", {"batch": 10**6}, "from 1 to 256"),
        ("m.onnx", {"batch": "many"}, "batch is 'many'"),
        ("m.tflite", {"batch": "dynamic"}, "fixed shapes"),
        ("m.keras", {"batch": 2}, "Leave them out"),
        ("m.onnx", {"classes": ["dog"], "sparse": True}, "Leave them out"),
        ("m.onnx", {"classes": ["dog"], "all_labels": True}, "exclude each other"),
        ("m.onnx", {"classes": []}, "classes is empty"),
        ("m.onnx", {"classes": "poodel"}, "poodle"),
    ],
)
def test_invalid_batch_or_classes_write_nothing(name, options, message):
    with pytest.raises(InputError, match=message):
        get_detector("plain").export(Path("out", name), **options)
    assert not Path("out").exists()
