"""A run whose validation image is deleted or damaged still ends with its report."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import yolo9000
from support import models
from support.runs import make_step_callback
from yolo9000 import Dataset, InputError
from yolo9000.training import callbacks
from yolo9000.training.validation import Validation


@pytest.fixture(autouse=True)
def _few_validations(monkeypatch):
    monkeypatch.setattr(callbacks, "VALIDATIONS", 3)


def save_squares(has_val):
    """The first of its validation images, and their count."""
    squares = models.make_squares_dataset()
    splits = squares.splits if has_val else {"train": squares.split("train")}
    Dataset("set", squares.classes, splits).save("set", "yolo")
    val = Dataset.load("set").split("val")
    return val[0].path, len(val)


def assert_reported(run, lost, count):
    assert f"{lost.name} is missing or damaged" in (run.folder / "report.html").read_text("utf-8")
    assert (run.metrics["images"], run.metrics["steps"]) == (count - 1, 12)


@pytest.mark.parametrize(("step", "damaged"), [(1, True), (5, False), (12, False)])
def test_run_with_missing_validation_image_writes_its_report(step, damaged):
    lost, count = save_squares(has_val=True)
    lose = make_step_callback(step, (lambda: lost.write_bytes(b"")) if damaged else lost.unlink)
    run = yolo9000.fit(**models.make_fit_options(data="set", epochs=3), callbacks=[lose])
    assert_reported(run, lost, count)


def test_resume_keeps_validation_split_and_reevaluates_best_model(monkeypatch):
    lost, count = save_squares(has_val=False)
    stop = make_step_callback(5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        yolo9000.fit(**models.make_fit_options(data="set", epochs=3, out="run"), callbacks=[stop])
    validation = json.loads(Path("run/run.json").read_text())["validation_files"]
    assert len(validation) == count
    lost.unlink()

    trained = next(
        s.path
        for s in Dataset.load("set").split("train")
        if str(s.path.absolute()) not in validation
    )
    trained.rename("aside")
    with pytest.raises(InputError, match="changed since the run began: the training images"):
        yolo9000.fit(out="run", resume=True, quiet=True)
    Path("aside").rename(trained)

    # On the images that are left, the model from before beats both later ones.
    validate, fitness = Validation.__call__, iter([2.0, 4.0, 3.0])
    monkeypatch.setattr(
        Validation, "__call__", lambda *both: replace(validate(*both), fitness=next(fitness))
    )
    run = yolo9000.fit(out="run", resume=True, quiet=True)
    assert_reported(run, lost, count)
    assert run.metrics["best_step"] == 4
