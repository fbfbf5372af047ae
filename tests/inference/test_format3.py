"""Files of format 3 predict what they did when they were stored, and their runs resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import yolo9000
from support.models import make_frozen_fit_options

DIRECTORY = Path(__file__).parents[1] / "format3"
pytestmark = pytest.mark.keras


@pytest.mark.parametrize(
    "name", ["trained.keras", "trained.onnx", "queries.keras", "queries.onnx", "grid.keras"]
)
def test_stored_model_keeps_its_detections(name):
    """`trained` has edge voting. The others are like `base` with added classes."""
    detector = yolo9000.load(DIRECTORY / name, precision="float32")
    actual = detector.detect(DIRECTORY / "image.png", score=0.05, tree_threshold=0.3, limit=8)
    expected = json.loads((DIRECTORY / "found.json").read_text())[Path(name).stem]
    assert actual.labels == expected["labels"] != []
    np.testing.assert_allclose(actual.xyxy, expected["xyxy"], atol=0.02)
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=1e-3)
    for probabilities, stored in zip(actual.probabilities, expected["probabilities"], strict=True):
        assert probabilities == pytest.approx({int(k): v for k, v in stored.items()}, abs=1e-3)


def test_stored_run_resumes(capsys):
    shutil.copytree(DIRECTORY / "run", "run")
    run = yolo9000.fit(**make_frozen_fit_options(out="run", resume=True, quiet=False))
    assert "Resuming after step 10" in capsys.readouterr().out
    assert run.metrics["steps"] == 24
