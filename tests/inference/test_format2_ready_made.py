"""A model like release 0.3.0's `base`, with added classes, predicts what it did in that release."""

import json
from pathlib import Path

import numpy as np
import pytest

import yolo9000

DIRECTORY = Path(__file__).parents[1] / "format2" / "ready-made"


def assert_matches_stored_detections(detector):
    actual = detector.detect(DIRECTORY / "image.png", score=0.05)
    expected = json.loads((DIRECTORY / "found.json").read_text())
    assert {"tern", "cell", "dog"} <= set(expected["labels"])
    assert actual.labels == expected["labels"]
    np.testing.assert_allclose(actual.xyxy, expected["xyxy"], atol=0.02)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-3)
    for probabilities, stored in zip(actual.probabilities, expected["probabilities"], strict=True):
        assert probabilities == pytest.approx({int(k): v for k, v in stored.items()}, abs=1e-3)


@pytest.mark.keras
@pytest.mark.parametrize(
    ("name", "engine"),
    [("model.keras", "keras"), ("model.keras", "openvino"), ("model.onnx", "onnxruntime")],
)
def test_stored_model_keeps_its_detections(name, engine):
    detector = yolo9000.load(DIRECTORY / name, engine=engine, precision="float32")
    assert_matches_stored_detections(detector)


@pytest.mark.keras
@pytest.mark.parametrize("name", ["copy.keras", "copy.onnx"])
def test_new_export_of_stored_model_keeps_its_detections(name):
    yolo9000.load(DIRECTORY / "model.keras").export(name)
    assert_matches_stored_detections(yolo9000.load(name, precision="float32"))
