"""Whole runs on the demo set."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import yolo9000
from support import models
from support.common import run_python
from support.plans import build_plan
from yolo9000.boxes import get_box_sizes
from yolo9000.cli import main
from yolo9000.data.batches import BatchLoader
from yolo9000.data.images import read_image
from yolo9000.errors import TrainingError
from yolo9000.training import callbacks
from yolo9000.training.feature_cache import load_views
from yolo9000.training.object_scale import ObjectScaleEstimator
from yolo9000.training.plan import make_batches
from yolo9000.training.validation import Validation

OTHER_BACKEND = {"torch": "tensorflow", "tensorflow": "torch"}[keras.backend.backend()]
PAPER = {"recipe": "paper", "model": "yolov2", "width": 0.06, "size": (128, 64)}
BFLOAT16 = {"precision": "bfloat16", "model": "yolo9000", "width": 0.06, "box_loss": "sqrt"}


@pytest.fixture
def quick(demo, monkeypatch):
    """Options for a run of a few steps with one validation, and no figures."""
    monkeypatch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
    monkeypatch.setattr(callbacks, "VALIDATIONS", 1)
    return {"data": "demo", "epochs": 1, "size": 64, "quiet": True}


@pytest.mark.keras
def test_joint_training_detects_subtypes_without_boxes(demo_run):
    scores = demo_run.model.evaluate("demo").per_class
    assert set(scores) == {"disc", "ring", "target", "angular"}
    assert min(score.ap50 for score in scores.values()) > 0.75  # a random subtype gives 0.4


@pytest.mark.keras
def test_saved_model_has_best_validation_fitness(demo_run):
    metrics = json.loads((demo_run.folder / "metrics.json").read_text())

    def compute_fitness(row):
        return (row["map50"] + row["map50_95"]) / 2 + row["label_accuracy"]

    assert compute_fitness(metrics) == max(map(compute_fitness, metrics["history"]))
    scores = yolo9000.load(demo_run.folder, engine="keras", precision="float32").evaluate(
        "demo", "val"
    )
    assert scores.map50 == pytest.approx(metrics["map50"])
    assert scores.map50_95 == pytest.approx(metrics["map50_95"])
    assert set(scores.thresholds) != {0.3}
    assert scores.to_json()["at_threshold"] == metrics["at_threshold"]
    assert metrics["steps"] == 20 * 18
    page = (demo_run.folder / "report.html").read_text()
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings[0].startswith("Accuracy on")
    assert [headings[1], *headings[3:]] == [
        "Confusion of image-level labels", "Confidence threshold", "Confusion of boxes",
        *["The worst images"] * (" missed." in page), "Precision and recall", "The tree",
        "Training", "Detections", "Boxes assigned to image-level labels",
        "Augmented samples", "Details",
    ]  # fmt: skip


@pytest.mark.keras
def test_other_backend_gives_the_same_detections(demo_run, demo):
    image = demo / "images" / "test" / "test-000.png"
    model = demo_run.folder / "model.keras"
    run_python(
        "-m",
        "yolo9000",
        "detect",
        model,
        image,
        "--json=a.json",
        "--engine=keras",
        KERAS_BACKEND=OTHER_BACKEND,
    )
    expected, actual = (
        json.loads(Path("a.json").read_text()),
        yolo9000.load(model, engine="keras").detect(image),
    )
    assert [record["label"] for record in expected] == actual.labels != []
    np.testing.assert_allclose([record["box"] for record in expected], actual.xyxy, atol=0.02)
    np.testing.assert_allclose([record["score"] for record in expected], actual.scores, atol=1e-4)


def test_keras_loads_the_file_without_custom_objects(demo_run):
    script = "import sys, keras, yolo9000; print(keras.saving.load_model(sys.argv[1]).spec.tree)"
    loaded = run_python("-c", script, demo_run.folder / "model.keras")
    assert loaded.strip() == str(demo_run.model.tree).strip()


def test_same_seed_gives_the_same_model_in_a_new_directory(quick):
    first, second = yolo9000.fit(**quick), yolo9000.fit(**quick)
    assert (first.folder, second.folder) == (Path("runs/demo"), Path("runs/demo-2"))
    weights = (run.model.model.get_weights() for run in (first, second))
    for weight, again in zip(*weights, strict=True):
        np.testing.assert_array_equal(weight, again)


def sum_objectness(row):
    return row["object"] + row["background"]


def test_paper_recipe_lowers_the_objectness_loss(quick, monkeypatch):
    monkeypatch.setattr(callbacks, "VALIDATIONS", 2)
    first, last = yolo9000.fit(**quick | {"epochs": 4, "label_ratio": 1} | PAPER).metrics["history"]
    assert sum_objectness(last) < sum_objectness(first)


@pytest.mark.keras
@pytest.mark.parametrize("options", [PAPER, BFLOAT16])
def test_other_recipes_and_presets_lower_the_loss(quick, monkeypatch, options):
    """On one repeated batch: a few steps on fresh batches change the terms less than noise does."""
    make_request = BatchLoader.make_request
    monkeypatch.setattr(BatchLoader, "make_request", lambda loader, _: make_request(loader, 0))
    monkeypatch.setattr(callbacks, "VALIDATIONS", 2)
    run = yolo9000.fit(**quick | {"epochs": 4, "label_ratio": 1} | options)
    first, last = run.metrics["history"]
    for term in ("loss", "box", "class"):
        assert last[term] < first[term], term
    if options is BFLOAT16:  # under SGD, objectness lags behind its target, the rising IoU
        assert sum_objectness(last) < sum_objectness(first)
    assert {layer.compute_dtype for layer in run.model.model.network.layers[1:]} == {"float32"}


@pytest.mark.keras
@pytest.mark.parametrize(
    ("enabled", "expected"),
    [(True, [160, 168, 168, 175.2727, 182.8617]), (False, [160, 168, 175, 176, 184])],
)
def test_ema_weights_have_known_values(enabled, expected):
    """The weight equals the step.

    Updates begin at 168, with fractions of 8/8.8 and 8/9.2 after it.
    """
    model, seen = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)]), {}
    ema = callbacks.EmaWeights(schedule := SimpleNamespace(), enabled)
    ema.set_model(model)
    for schedule.step in range(150, 185):
        model.set_weights([np.full((1, 1), schedule.step)])
        ema.on_train_batch_end(0)
        seen[schedule.step] = keras.ops.convert_to_numpy(ema.get_weights()[0]).item()
    assert [seen[step] for step in (160, 168, 175, 176, 184)] == pytest.approx(expected, abs=1e-3)


def test_patience_stops_a_run_that_does_not_improve(quick, monkeypatch):
    validate = Validation.__call__
    monkeypatch.setattr(callbacks, "VALIDATIONS", 100)
    monkeypatch.setattr(Validation, "__call__", lambda *a: replace(validate(*a), fitness=0.5))
    assert yolo9000.fit(**models.make_fit_options(), patience=2).metrics["steps"] == 3


@pytest.mark.keras
def test_user_callback_can_stop_the_run(quick):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    assert yolo9000.fit(**models.make_fit_options(), callbacks=[Stop()]).metrics["steps"] == 1


@pytest.mark.keras
def test_diverging_run_stops_and_frees_its_directory():
    with pytest.raises(TrainingError, match="not finite"):
        yolo9000.fit(**models.make_fit_options(epochs=200, batch=1, learning_rate=1e30, out="run"))
    assert not list(Path("run").iterdir())


def test_train_without_data_reports_demo_fallback(demo, capsys, monkeypatch):
    monkeypatch.setattr(callbacks, "VALIDATIONS", 1)
    assert main(["train", "--minutes", "0.01", "--size", "64"]) == 0
    output = capsys.readouterr().out
    assert "Training on the synthetic set `demo` instead of BCCD" in output
    assert "class  image recall  mAP50 mAP50-95   acc.\n" in output
    assert Path("runs/demo/model.keras").exists()


def test_objects_are_measured_under_a_domain_shift_and_boxed_views_follow(demo_run, demo):
    def pad_sample(sample):
        canvas = np.pad(read_image(sample.path), [(24, 24), (24, 24), (0, 0)], mode="edge")
        return canvas // 4 * 3

    near = yolo9000.Dataset.load_image_labels(demo / "pictures")
    samples = near.split("train")[::3]
    labels = [near.classes[sample.image_labels[0]] for sample in samples]
    far = yolo9000.Dataset.from_images(list(map(pad_sample, samples)), labels=labels)
    plan = build_plan(classify=[near, far], tree=demo / "shapes.tree", size=96)
    estimator = ObjectScaleEstimator(
        None, batches := make_batches(plan), plan.data, plan.label_rule, None
    )
    unpadded, other = (
        estimator._scale(demo_run.model, list(s)) for s in plan.data.image_labelled_sources
    )
    side = samples[0].size[0]
    assert other / unpadded == pytest.approx(side / (side + 48), abs=0.12)

    def compute_box_side():
        views = (v for step in range(20) for v in load_views(batches, step)[0])
        return np.median(np.concatenate([get_box_sizes(view.boxes) for view in views]))

    before = compute_box_side()
    batches.object_scales.append((0, [0.5] * len(batches.source.augment.domain_shifts)))
    assert 0.4 < compute_box_side() / before < 0.7
