"""Every engine and every export matches the Keras model."""

import json
import logging
import shutil
import zipfile
from functools import partial
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest

import yolo9000
from support import models
from support.common import run_python, write_file
from support.darknet import SMALL_CFG, write_darknet_files
from yolo9000 import Detector, InputError, WordTree
from yolo9000.cli import main
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.spec import ModelSpec
from yolo9000.errors import TrainingError
from yolo9000.inference.engines import openvino_engine
from yolo9000.inference.engines.openvino_engine import get_openvino_core
from yolo9000.model import ClassificationModel, DetectionModel, build_network
from yolo9000.model.backbones import Backbone
from yolo9000.model.models import fold_batch_norm
from yolo9000.optional import import_optional

BACKEND = keras.backend.backend()
IMAGE = np.random.default_rng(0).integers(0, 256, (70, 130, 3), np.uint8)
FORMAT_1 = Path(__file__).parents[1] / "format1"


def assert_same(actual, expected):
    assert actual.labels == expected.labels != []
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.02)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def randomise_weights(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if "kernel" not in weight.name or not weight.numpy().any():
            low = 0.5 if weight.name in ("gamma", "moving_variance") else -0.3
            weight.assign(rng.uniform(low, low + 0.6, weight.shape))
    return model


def test_openvino_runs_a_large_depthwise_convolution_after_four_channels():
    """The maps must outgrow the processor's cache, as only then does OpenVINO fuse the two."""
    openvino, ones = import_optional("openvino"), partial(np.ones, dtype=np.float32)
    ops, shape = openvino.opset13, (1, 4, 1024, 1024)
    images = ops.parameter(shape, np.float32)
    maps = ops.convolution(images, ones((24, 4, 1, 1)), [1, 1], [0, 0], [0, 0], [1, 1])
    maps = ops.group_convolution(maps, ones((24, 1, 1, 3, 3)), [2, 2], [1, 1], [1, 1], [1, 1])
    graph = openvino.Model([ops.add(maps, ones((1, 24, 1, 1)))], [images])
    result = openvino_engine.compile_graph(graph, openvino_engine.FLOAT32)(ones(shape))[0]
    assert (result[..., 1:, 1:] == 4 * 9 + 1).all()


@pytest.mark.keras
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_engines_equal_keras_at_any_size(engine):
    write_darknet_files(SMALL_CFG)
    for size in (None, "image"):
        fast, plain = (
            yolo9000.load("oracle.weights", engine=name, size=size, precision="float32")
            for name in (engine, "keras")
        )
        assert (fast.engine.name, plain.engine.name) == (engine, "keras")
        assert_same(fast.detect(IMAGE, limit=9), plain.detect(IMAGE, limit=9))


def test_cached_model_does_not_read_its_graph_again(monkeypatch):
    write_darknet_files(SMALL_CFG)
    expected = yolo9000.load("oracle.weights").detect(IMAGE, limit=9)
    monkeypatch.setattr(openvino_engine, "_read_graph", None)
    monkeypatch.setattr(openvino_engine, "_read_cached_graph", pytest.fail)
    for actual in yolo9000.load("oracle.weights").detect_each([IMAGE] * 2, limit=9):
        np.testing.assert_array_equal(actual.xyxy, expected.xyxy)


def test_cached_graph_needs_no_keras_and_is_never_stale():
    write_darknet_files(SMALL_CFG)
    write_file("oracle.names", "a\nb")
    assert yolo9000.load("oracle.weights").engine.name == "openvino"
    script = (
        "import sys, yolo9000; found = yolo9000.load('oracle.weights').detect(sys.argv[1]);"
        "print(found.labels[0],"
        "{'keras', 'torch', 'tensorflow'} & set(sys.modules), sys.modules['openvino_telemetry'])"
    )
    assert run_python("-c", script, FORMAT_1 / "image.png").split()[1:] == ["set()", "None"]
    before = yolo9000.load("oracle.weights").detect(IMAGE, limit=1)
    write_file("oracle.names", "c\nd")
    assert yolo9000.load("oracle.weights").tree.names == ("c", "d")
    content = Path("oracle.weights").read_bytes()
    write_file("oracle.weights", content[:20] + np.float32(9).tobytes() + content[24:])
    assert yolo9000.load("oracle.weights").detect(IMAGE, limit=1).scores != before.scores


@pytest.fixture
def expected(monkeypatch):
    """What Keras detects with a generated model. The cache starts empty."""
    monkeypatch.setenv("YOLO9000_CACHE", "cache")
    write_darknet_files(SMALL_CFG)
    return yolo9000.load("oracle.weights", engine="keras").detect(IMAGE, limit=9)


def test_changed_weights_never_reach_the_cache(expected):
    for _ in ("cold", "warm"):
        detector = yolo9000.load("oracle.weights", precision="float32")
        randomise_weights(detector.model)
        assert_same(detector.detect(IMAGE, limit=9), expected)


def test_corrupt_cached_graph_is_rebuilt(expected):
    yolo9000.load("oracle.weights")
    (entry,) = Path("cache/graphs").iterdir()
    whole, graph = entry.read_bytes(), onnx.load(entry)
    kernel = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    for damaged in (whole.replace(kernel.raw_data, bytes(len(kernel.raw_data))), whole[:99]):
        entry.write_bytes(damaged)
        detector = yolo9000.load("oracle.weights", precision="float32")
        assert_same(detector.detect(IMAGE, limit=9), expected)
        assert entry.read_bytes() == whole


def test_compiled_graph_is_cached_and_never_run_if_corrupt(expected, monkeypatch):
    def check():
        detector = yolo9000.load("oracle.weights", precision="float32")
        assert_same(detector.detect(IMAGE, limit=9), expected)
        return detector

    check()
    (entry,) = Path("cache/graphs").glob("*.compiled")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:600] + bytes(2000) + whole[2600:])
    check()
    monkeypatch.setattr("openvino.Core.compile_model", None)
    detector = check()
    shutil.rmtree("cache")
    assert_same(detector.detect(IMAGE, limit=9), expected)


@pytest.mark.parametrize(
    "name", ["m.onnx", "m.xml", pytest.param("m.savedmodel", marks=pytest.mark.keras)]
)
def test_exports_carry_all_that_detection_needs(demo_run, demo, name):
    status = main(["export", str(demo_run.folder), name])
    if name.endswith("savedmodel") and BACKEND == "torch":
        assert (status, list(Path().iterdir())) == (2, [])
        return
    assert status == 0
    image = np.asarray(demo_run.model.preprocess(demo / "images/test/test-000.png").pixels)[8:]
    exported, original = (
        yolo9000.load(name, precision="float32"),
        yolo9000.load(demo_run.folder, engine="keras"),
    )
    assert exported.spec == original.spec
    assert_same(exported.detect(image), original.detect(image))
    assert main(["export", str(demo_run.folder), name]) == 2


def test_export_runs_without_keras_and_a_truncated_one_is_rejected():
    yolo9000.load(FORMAT_1 / "model.keras").export("m.onnx")
    script = (
        "import sys; sys.modules.update(keras=None, torch=None, tensorflow=None);"
        "from yolo9000.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert 'openvino' in sys.modules and 'openvino.tools.ovc' not in sys.modules"
    )
    run_python(
        "-c", script, "detect", "m.onnx", FORMAT_1 / "image.png", "--score=0.01", "--json=f.json"
    )
    assert json.loads(Path("f.json").read_text())
    with pytest.raises(InputError, match="damaged or unknown"):
        yolo9000.load(write_file("cut.onnx", Path("m.onnx").read_bytes()[:900]))


@pytest.mark.keras
def test_export_supports_reorg_classifier_and_folded_batch_norm():
    tree, grid = WordTree.load("blood"), Grid((Scale(32, ((30, 30), (9, 50))),))
    detector = randomise_weights(
        DetectionModel(build_network("yolov2", 0.03, (32,)), ModelSpec(tree, grid, (96, 64)))
    )
    assert Detector.of(detector).export("d.onnx").difference < 1e-4
    folded = fold_batch_norm(detector, bfloat16=False)
    assert not folded.network.non_trainable_weights
    assert_same(*(Detector.of(model).detect(IMAGE, score=0.01) for model in (folded, detector)))
    network = build_network("nano", 0.03, ())
    classifier = randomise_weights(
        ClassificationModel(network, ModelSpec(tree, Grid(()), (64, 64)))
    )
    (original := yolo9000.Classifier.of(classifier)).export("c.xml")
    exported = yolo9000.load("c.xml", precision="float32")
    assert exported.classify(IMAGE)[0].score == pytest.approx(
        original.classify(IMAGE)[0].score, abs=1e-4
    )


@pytest.mark.keras
def test_unsupported_layers_use_the_keras_exporter():
    layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(4, 8, 8),
        keras.layers.BatchNormalization(),
    ]
    backbone = Backbone.load(keras.Sequential([keras.Input((None, None, 3)), *layers]))
    spec = ModelSpec(WordTree.flat(["a"]), Grid((Scale(8, ((9, 9),)),)), (96, 64))
    Detector.of(DetectionModel(backbone.build_network((8,)), spec)).export("m.keras")
    detector = yolo9000.load("m.keras")
    assert detector.engine.name == "openvino"
    assert yolo9000.load("m.keras", size="image").engine.name == "keras"
    chosen = yolo9000.load("m.keras", engine="onnxruntime", size=128)
    assert chosen.engine.name == "onnxruntime"
    plain = yolo9000.load("m.keras", size=128, engine="keras")
    pixels = plain.preprocess(IMAGE).pixels[None]
    np.testing.assert_allclose(chosen.engine(pixels)[1], plain.engine(pixels)[1], atol=1e-3)
    with pytest.raises(InputError, match=r"one size on onnxruntime\. Use --engine keras"):
        yolo9000.load("m.keras", engine="onnxruntime", size="image")
    assert detector.export("m.onnx").difference < 1e-4
    with pytest.raises(InputError, match="runs at one size"):
        yolo9000.load("m.onnx", size=128)


def test_export_that_differs_is_not_written(monkeypatch):
    monkeypatch.setattr("yolo9000.export.onnx_layers.LEAKY_SLOPE", 0.3)
    with pytest.raises(TrainingError, match="differ"):
        yolo9000.load(FORMAT_1 / "model.keras").export("m.onnx")
    assert not Path("m.onnx").exists()


def test_int8_export_reports_map_change(demo_run):
    report = demo_run.model.export("m.xml", int8="demo")
    assert report.float_score == pytest.approx(demo_run.metrics["map50"], abs=1e-3)
    assert report.int8_score >= report.float_score - 0.005
    assert logging.getLogger("nncf").level == logging.INFO  # as it sets itself
    assert yolo9000.load("m.xml").evaluate("demo", "val").map50 == pytest.approx(report.int8_score)
    whole = get_openvino_core().compile_model("m.xml", "CPU")
    assert [list(tensor.shape) for tensor in (whole.input("images"), whole.output("output0"))] == [
        *map(list, report.shapes)
    ]
    assert Path("m.bin").stat().st_size < 0.9 * (demo_run.folder / "model.keras").stat().st_size


def test_int8_export_is_about_a_quarter_of_the_size():
    """An untrained model has no mAP to lose, so no layer is left in float32 to save it."""
    spec = ModelSpec(WordTree.flat(["red", "green"]), Grid((Scale(8, ((9, 9),)),)), (64, 64))
    model = DetectionModel(build_network("nano", 0.125, (8,)), spec)
    Detector.of(model).export("m.xml", int8=models.make_squares_dataset(10))
    assert Path("m.bin").stat().st_size < 0.3 * 4 * model.count_params()


@pytest.mark.keras
@pytest.mark.parametrize("engine", ["keras", "openvino"])
def test_format_1_model_matches_stored_detections(engine):
    detector = yolo9000.load(FORMAT_1 / "model.keras", engine=engine, precision="float32")
    detections, expected = (
        detector.detect(FORMAT_1 / "image.png", score=0.01, limit=5),
        json.loads((FORMAT_1 / "found.json").read_text()),
    )
    assert detections.labels == [record["label"] for record in expected]
    np.testing.assert_allclose(detections.xyxy, [record["box"] for record in expected], atol=0.02)
    np.testing.assert_allclose(
        detections.scores, [record["score"] for record in expected], atol=1e-4
    )
    assert detector.tree == WordTree.load(FORMAT_1 / "shapes.tree")


@pytest.mark.parametrize(
    "layer",
    [
        {"module": "os", "class_name": "function", "config": "mkdir", "registered_name": "mkdir"},
        {
            "module": "keras.layers",
            "class_name": "Lambda",
            "config": {"function": {"class_name": "__lambda__", "config": {"code": ""}}},
        },
    ],
)
def test_loading_runs_no_code_from_the_file(layer):
    shutil.copy(FORMAT_1 / "model.keras", "old.keras")
    with zipfile.ZipFile("old.keras") as old, zipfile.ZipFile("new.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        config["config"]["network"]["config"]["layers"][1] |= layer
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(InputError, match=r"Cannot load new\.keras"):
        yolo9000.load("new.keras")
