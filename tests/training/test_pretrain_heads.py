"""scripts/pretrain_heads.py writes files from which the presets restore the trained network."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from support.common import run_python
from support.models import make_squares_dataset
from support.plans import build_plan
from yolo9000.model.backend import as_array
from yolo9000.training.trainer import build_model

# Importing the script configures the whole process, so it runs in a subprocess.
PRETRAIN = """
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import pretrain_heads

import numpy as np
from yolo9000.model.backend import as_array
from yolo9000.report import html
from yolo9000.training import callbacks, summary

summary.build_report_figures = html._render_metrics = lambda *_: []
callbacks.VALIDATIONS = 1
for preset in sys.argv[2:]:
    run = pretrain_heads.pretrain_preset(
        preset, "squares", Path("weights"), size=64, epochs=2, batch=4
    )
    raw, features = run.model.model(np.load("images.npy"))
    np.savez(f"{preset}-outputs.npz", *map(as_array, [raw, *features]))
"""
PRESETS = ["mobilenet", "dinov2"]


@pytest.fixture(scope="module")
def pretrained_directory(hub, pytestconfig, tmp_path_factory):
    dataset = make_squares_dataset(16)
    with chdir(directory := tmp_path_factory.mktemp("pretrained")):
        dataset.save("squares", "yolo")
        np.save("images.npy", np.float32([sample.image for sample in dataset.split("val")[:2]]))
        run_python("-c", PRETRAIN, pytestconfig.rootpath / "scripts", *PRESETS)
    return directory


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_loads_the_pretrained_weights(pretrained_directory, monkeypatch, preset):
    monkeypatch.chdir(pretrained_directory)
    for module in ("weight_loading", "backbones.dinov2"):
        monkeypatch.setattr(f"yolo9000.model.{module}.SHIPPED_WEIGHTS", Path("weights"))
    plan = build_plan("squares", model=preset, size=64)
    model = build_model(plan)
    assert plan.initializer.load_into(model)[0].endswith("Classes kept: red, green. New: none.")
    raw, (*features, _) = model(np.load("images.npy"))  # the edge network is not shipped
    with np.load(f"{preset}-outputs.npz") as trained:
        for actual, expected in zip([raw, *features], trained.values(), strict=True):
            tolerance = 0.01 * abs(expected).max()  # the file holds float16
            np.testing.assert_allclose(as_array(actual), expected, atol=tolerance)
