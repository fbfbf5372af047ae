"""Users' Keras callbacks see a run as one `fit`, with validation metrics after each epoch."""

import csv
import sys
from pathlib import Path

import keras
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

import yolo9000
from support import models
from yolo9000.cli import main
from yolo9000.training import callbacks, summary
from yolo9000.training.progress import TrainingBudget
from yolo9000.training.stages import Stage


@pytest.fixture(autouse=True)
def _quick_runs(monkeypatch):
    monkeypatch.setattr(callbacks, "VALIDATIONS", 2)
    monkeypatch.setattr(summary, "write_report", lambda *_: None)
    monkeypatch.setattr(summary, "build_report_figures", lambda *_: [])
    monkeypatch.setattr(summary, "load", lambda path: yolo9000.load(path, engine="keras"))


def read_scalars(directory, tag):
    return {
        event.step: make_ndarray(value.tensor) if value.HasField("tensor") else value.simple_value
        for file in Path(directory).iterdir()
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == tag
    }


def read_column(name):
    rows = csv.DictReader(Path("log.csv").read_text().splitlines())
    return {int(row["epoch"]): float(row[name]) for row in rows}


@pytest.mark.keras
def test_loggers_get_the_metrics_of_every_epoch(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    import mlflow

    loggers = [keras.callbacks.CSVLogger("log.csv"), mlflow.keras.MlflowCallback()]
    options = models.make_fit_options(epochs=4, learning_rate=0.05, log="tensorboard")
    with mlflow.start_run() as tracked:
        run = yolo9000.fit(**options, callbacks=loggers)
    assert loggers[0].params == {"epochs": 4, "steps": 4, "verbose": 0}
    history, boards = run.metrics["history"], run.folder / "tensorboard"
    assert [row["step"] for row in history] == [8, 16]  # the other two are only for the loggers
    assert 0 < history[-1]["map50_95"] < history[-1]["map50"]
    for name, key in {"map50": "map50", "map": "map50_95"}.items():
        logged = read_column(f"val_{name}")
        assert len(set(logged.values())) > 2
        assert [logged[1], logged[3]] == [row[key] for row in history]
        assert read_scalars(boards / "validation", f"epoch_{name}") == pytest.approx(logged)
        points = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, f"val_{name}")
        assert {point.step: point.value for point in points} == logged
    assert list(read_column("loss")) == [0, 1, 2, 3]
    assert read_scalars(boards / "train", "epoch_loss") == pytest.approx(read_column("loss"))


def test_callbacks_span_both_stages_and_can_stop_at_their_boundary(monkeypatch):
    stages = Stage("features", 0, 0.5, 0.01), Stage("images", 0.5, 1, 0.001)
    monkeypatch.setattr("yolo9000.training.plan.build_stages", lambda *_: stages)
    logger = keras.callbacks.CSVLogger("log.csv")
    stopping = keras.callbacks.EarlyStopping("val_map", 1, restore_best_weights=True)
    options = models.make_frozen_fit_options(layers="all", epochs=4)
    assert yolo9000.fit(**options, callbacks=[logger, stopping]).metrics["steps"] == 9
    assert (stopping.stopped_epoch, stopping.mode) == (1, "max")
    assert list(read_column("val_map")) == [0, 1]


def test_each_validation_ends_an_epoch_of_a_timed_joint_run(demo, monkeypatch):
    monkeypatch.setattr(callbacks, "MAX_VALIDATION_FRACTION", 100)
    monkeypatch.setattr(TrainingBudget, "compute_progress", lambda _, step: step / 4)
    monkeypatch.setattr("yolo9000.training.datasets.MAX_VALIDATION_IMAGES", 8)
    logger = keras.callbacks.CSVLogger("log.csv")
    run = yolo9000.fit("demo", minutes=1, size=64, quiet=True, callbacks=[logger])
    assert logger.params["epochs"] == len(history := run.metrics["history"]) == 2
    for name, key in {"loss": "loss", "val_label_accuracy": "label_accuracy"}.items():
        assert read_column(name) == dict(enumerate(row[key] for row in history))


def test_missing_logging_package_is_reported_before_the_data_is_read(monkeypatch, capsys):
    board = keras.callbacks.TensorBoard("logs")
    for name in ("tensorboard", "tensorboardX"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["train", "--data", "missing", "--log", "tensorboard"]) == 2
    assert "pip install tensorboard" in capsys.readouterr().err
    with pytest.raises(yolo9000.InputError, match="pip install tensorboard"):
        yolo9000.fit("missing", callbacks=[board])
