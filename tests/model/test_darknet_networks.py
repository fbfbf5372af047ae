"""Whole Darknet networks against libdarknet and OpenCV, and with trained weights."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from keras import ops

import yolo9000
from oracles import run_darknet
from support.common import skip_or_fail
from support.darknet import (
    SMALL_CFG,
    make_yolov4_cfg,
    parse_sections,
    reduce_cfg_filters,
    write_darknet_files,
)
from yolo9000.boxes import (
    clip_boxes,
    compute_box_areas,
    from_centres,
    get_box_centres,
    get_box_sizes,
    iou,
)
from yolo9000.data.images import Letterboxed
from yolo9000.model import build_network
from yolo9000.model.weight_loading import load_darknet_weights

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
# The main networks run at their published width, and the others with a quarter of the filters.
PUBLISHED = ["darknet19", "yolo9000", "yolov2", "yolov3"]
VARIANTS = ["darknet9000", "yolov2-tiny", "yolov2-tiny-voc", "yolov3-spp"]
ON_BOTH_BACKENDS = ["darknet19_448", "yolo9000", "yolov2-voc", "yolov3-tiny", "yolov4-tiny"]
SMALL = {
    "odd pool": SMALL_CFG.replace("mish", "tanh").replace("swish", "elu"),
    # OpenCV pads such a pool in its own way, and has another default activation.
    "mish": SMALL_CFG.replace("[maxpool]\nsize=3", "[maxpool]\nsize=2").replace(
        "pad=1\n[", "pad=1\nactivation=logistic\n["
    ),
}


@pytest.fixture(autouse=True)
def _no_weights_left_behind():
    yield
    for path in Path().glob("*.weights"):
        path.unlink()


def compute_head_inputs(model):
    """What Darknet's convolution before each head gives: (channels, cells), dense."""
    outputs = model(IMAGE[None])
    if not model.spec.grid.scales:
        return [ops.convert_to_numpy(outputs).T]
    raws = np.split(
        ops.convert_to_numpy(outputs[0])[0], np.cumsum(model.spec.grid.counts((96, 64)))
    )
    dense = []
    for head, raw, features in zip(model.heads, raws, outputs[1], strict=False):
        logits = ops.convert_to_numpy(head.class_logits(features[0], ops.arange(head.classes)))
        both = np.concatenate([raw.reshape(len(logits), -1, 5), logits], axis=-1)
        dense.append(both.reshape(len(logits), -1).T)
    return dense


def run_opencv(*layers, image=IMAGE):
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        skip_or_fail(f"OpenCV {cv2.__version__} has no Darknet importer; version 4 has")
    network = cv2.dnn.readNetFromDarknet("oracle.cfg", "oracle.weights")
    network.setInput(cv2.dnn.blobFromImage(image, 1 / 255))
    return network.forward(list(layers) or network.getUnconnectedOutLayersNames())


def assert_close(actual, expected):
    np.testing.assert_allclose(
        actual, expected.reshape(actual.shape), atol=1e-4 * abs(expected).max(), rtol=0
    )


@pytest.mark.parametrize(
    ("name", "divisor"),
    [
        *((name, 1) for name in PUBLISHED),
        *((name, 4) for name in VARIANTS),
        *(pytest.param(name, 4, marks=pytest.mark.keras) for name in ON_BOTH_BACKENDS),
        *(pytest.param(name, 1, marks=pytest.mark.keras) for name in SMALL),
    ],
)
def test_outputs_match_oracles_and_weights_round_trip(real_data, name, divisor):
    for file in ("9k.tree", "coco9k.map"):
        Path("data").mkdir(exist_ok=True)
        shutil.copyfile(real_data / "darknet" / file, f"data/{file}")
    cfg = SMALL.get(name) or (real_data / "darknet" / f"{name}.cfg").read_text()
    cfg = write_darknet_files(reduce_cfg_filters(cfg, divisor))
    layers = [
        i - 1
        for i, (kind, _) in enumerate(parse_sections(cfg))
        if kind in ("yolo", "region", "softmax")
    ]
    runner = yolo9000.load("oracle.weights", engine="keras")
    heads = compute_head_inputs(runner.model)
    if name in ("yolov4-tiny", "mish"):  # libdarknet predates route groups and mish
        expected = run_opencv(*(f"conv_{layer}" for layer in layers))
    else:
        joined = run_darknet(
            "compute_layer_outputs", cfg, image=IMAGE.transpose(2, 0, 1) / 255, layers=layers
        )
        expected = np.split(joined, np.cumsum([head.size for head in heads])[:-1])

    for actual, expected_head in zip(heads, expected, strict=True):
        assert_close(actual, expected_head)
    if name in ("yolov3-tiny", "yolov4-tiny", *SMALL):
        assert runner.export("again.onnx").difference < 1e-4
    runner.export("again.weights")
    assert Path("again.weights").read_bytes() == Path("oracle.weights").read_bytes()


@pytest.mark.parametrize("name", ["yolov2-tiny-voc", "yolov4-tiny"])
def test_decoding_matches_opencv(real_data, name):
    write_darknet_files((real_data / "darknet" / f"{name}.cfg").read_text())
    rows = np.concatenate(run_opencv())
    detector = yolo9000.load("oracle.weights", precision="float32")
    raw = ops.convert_to_numpy(detector.model(IMAGE[None])[0])[0]
    boxes = detector.spec.grid.decode(raw, detector.spec.grid.priors((96, 64)))
    np.testing.assert_allclose(
        np.hstack([get_box_centres(boxes), get_box_sizes(boxes)]) / [96, 64, 96, 64],
        rows[:, :4],
        rtol=1e-3,
        atol=1e-4,
    )
    (candidates,) = detector.predict_candidates([detector.preprocess(IMAGE)], 0)
    scores, reported = candidates.objectness[:, None] * candidates.probabilities, rows[:, 5:] > 0
    np.testing.assert_allclose(candidates.objectness, rows[:, 4], atol=1e-4)
    np.testing.assert_allclose(scores[reported], rows[:, 5:][reported], atol=1e-4)
    assert reported.any() or name != "yolov4-tiny"


@pytest.mark.parametrize(
    "engine", [pytest.param("keras", marks=pytest.mark.keras), "openvino", "onnxruntime"]
)
@pytest.mark.parametrize(
    "cfg",
    [
        pytest.param(make_yolov4_cfg("mish", [1.2, 1.1, 1.05]), id="yolov4"),
        pytest.param(make_yolov4_cfg("swish", [2, 2, 2], new_coords=True), id="yolov7"),
        pytest.param(make_yolov4_cfg("mish", [2, 1.5, 1], new_coords=True, channels=1), id="grey"),
    ],
)
def test_newer_heads_and_grey_input_match_opencv(cfg, engine):
    write_darknet_files(cfg, version=(0, 2, 5))
    grey = "channels=1" in cfg
    image = cv2.cvtColor(IMAGE.astype(np.float32), cv2.COLOR_RGB2GRAY) if grey else IMAGE
    rows = np.concatenate(run_opencv(image=image))
    expected = clip_boxes(from_centres(rows[:, :2], rows[:, 2:4]) * [96, 64, 96, 64], (96, 64))
    yolo9000.load("oracle.weights", engine="keras").export("stored.keras")
    detector = yolo9000.load("stored.keras", engine=engine, precision="float32")
    (candidates,) = detector.predict_candidates([detector.preprocess(IMAGE)], 0)
    inside = compute_box_areas(expected) > 0
    np.testing.assert_allclose(candidates.boxes, expected[inside], atol=0.01)
    np.testing.assert_allclose(candidates.objectness, rows[inside, 4], atol=1e-4)
    scores, reported = (
        candidates.objectness[:, None] * candidates.probabilities,
        rows[inside, 5:] > 0,
    )
    assert reported.any()
    np.testing.assert_allclose(scores[reported], rows[inside, 5:][reported], atol=1e-4)
    detector.export("again.weights")
    assert Path("again.weights").read_bytes() == Path("oracle.weights").read_bytes()


@pytest.mark.parametrize(("preset", "count"), [("yolov2", 22), ("yolo9000", 18)])
def test_presets_load_published_weights(real_data, preset, count):
    cfg = write_darknet_files(
        reduce_cfg_filters((real_data / "darknet" / f"{preset}.cfg").read_text(), 2)
    )
    model = type("Model", (), {"network": build_network(preset, 0.5, (32,))})
    assert load_darknet_weights(Path("oracle.weights"), model) == [
        f"Loaded {count} layers; the other 1 are new."
    ]
    headless = cfg.rpartition("[convolutional]")[0]
    expected = run_darknet(
        "compute_layer_outputs",
        headless,
        image=IMAGE.transpose(2, 0, 1) / 255,
        layers=[len(parse_sections(headless)) - 1],
    )
    assert_close(
        ops.convert_to_numpy(model.network(IMAGE[None].astype("float32")))[0].transpose(2, 0, 1),
        expected,
    )


@pytest.mark.parametrize("size", [(201, 77), (30, 50)])
def test_letterboxing_matches_darknet(size):
    image = cv2.resize(IMAGE[:6, :9], size)
    expected = run_darknet("letterbox", "", image=image.transpose(2, 0, 1), width=96, height=64)
    actual = Letterboxed(image, (96, 64), "letterbox", like_darknet=True).pixels
    expected[expected == 0.5] = 128
    np.testing.assert_allclose(actual.transpose(2, 0, 1), expected, atol=2)


def test_trained_model_detects_the_dog(real_data):
    detector = yolo9000.load(real_data / "weights" / "yolo-fastest-1.1-xl.weights", names="coco")
    detections = detector.detect(real_data / "darknet" / "dog.jpg")
    assert {"dog", "bicycle"} <= set(detections.labels)
    assert (
        iou(detections.xyxy[detections.labels.index("dog")], np.array([128, 224, 314, 537])) > 0.5
    )
    assert detector.evaluate(real_data / "coco50").map50 == pytest.approx(0.422, abs=0.01)
