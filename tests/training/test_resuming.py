"""A stopped run resumes exactly, and only with the same data and settings."""

import json
import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

import yolo9000
from support import models
from support.common import run_python, write_file
from support.runs import fit_until_signal, make_step_callback
from yolo9000 import InputError
from yolo9000.cli import main
from yolo9000.data.batches import BatchSource
from yolo9000.errors import TrainingError
from yolo9000.scoring.results import Evaluation
from yolo9000.training import callbacks, checkpoint
from yolo9000.training.run_directory import merge_resume_options

FORMAT_1 = Path(__file__).parents[1] / "format1"


@pytest.fixture(autouse=True)
def _quick_runs(monkeypatch):
    monkeypatch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
    monkeypatch.setattr(callbacks, "VALIDATIONS", 4)


@pytest.mark.keras
def test_resumed_run_ends_with_the_same_weights(demo, monkeypatch):
    monkeypatch.setattr("yolo9000.training.object_scale.PREFETCH_STEPS", 8)
    monkeypatch.setattr(callbacks.EmaWeights, "SPAN", 0.5)
    options = models.make_fit_options(epochs=4, classify=demo / "pictures", batch=8, accumulate=2)
    ends = []  # the best model may be an early one, which resuming cannot have changed
    record = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: ends.append(record.model.get_weights())
    )
    whole = yolo9000.fit(**options, out="whole", callbacks=[record])
    fit_until_signal(
        35, signal.SIGINT, **options, out="parts"
    )  # within an epoch, and within an update
    assert yolo9000.load("parts").tree == whole.model.tree
    parts = yolo9000.fit(
        models.make_squares_dataset(), out="parts", resume=True, quiet=True, callbacks=[record]
    )
    for pair in ends, [run.model.model.get_weights() for run in (whole, parts)]:
        for actual, expected in zip(*pair, strict=True):
            np.testing.assert_array_equal(actual, expected)
    for key in ("steps", "best_step", "map50"):
        assert parts.metrics[key] == whole.metrics[key]
    assert len(parts.metrics["history"]) == 4
    assert not Path("parts/checkpoint.npz").exists()
    assert (
        yolo9000.fit(models.make_squares_dataset(), out="parts", resume=True).metrics
        == parts.metrics
    )


@pytest.mark.parametrize("directory_exists", [False, True])
def test_run_named_after_builtin_dataset_resumes(directory_exists):
    if directory_exists:
        Path("demo").mkdir()
    options = models.make_fit_options(data="demo", out="demo", epochs=1, batch=64)
    fit_until_signal(1, **options)
    assert json.loads(Path("demo/run.json").read_text())["settings"]["data"] == "demo"
    again = ["--data=demo"] * (not directory_exists)
    assert main(["train", *again, "--out=demo", "--resume", "--quiet"]) == 0
    assert json.loads(Path("demo/metrics.json").read_text())["data"] == "demo"


def test_resume_keeps_preset_when_directory_has_same_name():
    Path("nano").mkdir()
    assert merge_resume_options({"settings": {"model": "nano"}}, {"model": "nano"}) == {
        "model": "nano"
    }


@pytest.fixture
def stored_run():
    """Stopped after 10 of 24 steps, by the first release that wrote checkpoints."""
    shutil.copytree(FORMAT_1 / "run", "runs/old")
    record = json.loads(Path("runs/old/run.json").read_text())
    record["settings"]["model"] = str(models.make_fit_options()["model"].absolute())
    write_file("runs/old/run.json", json.dumps(record))
    return Path("runs/old")


@pytest.mark.keras
def test_format_1_checkpoint_resumes(stored_run, capsys):
    run = yolo9000.fit(models.make_squares_dataset(), resume=True)
    assert "Resuming after step 10" in capsys.readouterr().out
    assert (run.folder, run.metrics["steps"], run.metrics["history"][0]["step"]) == (
        stored_run,
        24,
        6,
    )


def test_best_model_of_a_checkpoint_without_map50_95_is_evaluated_again(stored_run, monkeypatch):
    """Its stored fitness is an mAP50 of 0.43, which later models would have to exceed."""
    monkeypatch.setattr(Evaluation, "fitness", 0.1)
    metrics = yolo9000.fit(models.make_squares_dataset(), resume=True, quiet=True).metrics
    assert metrics["best_step"] == 24


def test_format_2_run_resumes_with_its_automatic_validation_split(capsys):
    shutil.copytree(FORMAT_1.with_name("format2") / "automatic-split", "old")
    run = yolo9000.fit(
        models.make_squares_dataset(40, has_validation=False), out="old", resume=True
    )
    assert "Resuming after step 3" in capsys.readouterr().out
    assert run.metrics["images"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.1}, "started with learning_rate None, not 0.1"),
        (
            {"data": models.make_squares_dataset(25)},
            "changed since the run began: the training images",
        ),
        (
            {"data": models.make_squares_dataset().select(["red"], prune=False)},
            "the tree, the labels of the training",
        ),
        ({"data": None}, "Pass it to `fit` again"),
        ({"resume": False}, "already holds a run .* or add --resume"),
    ],
)
def test_resume_rejects_changed_data_or_settings(stored_run, change, message):
    before = (stored_run / "checkpoint.npz").read_bytes()
    with pytest.raises(InputError, match=message):
        yolo9000.fit(**models.make_fit_options(out=stored_run, resume=True) | change)
    assert (stored_run / "checkpoint.npz").read_bytes() == before


def test_truncated_checkpoint_and_missing_run_are_reported(stored_run, capsys):
    os.truncate(stored_run / "checkpoint.npz", 3000)
    with pytest.raises(InputError, match="is truncated"):
        yolo9000.fit(models.make_squares_dataset(), resume=True)
    assert main(["train", "--resume", "--out", "typo"]) == 2
    assert "no run to resume in typo" in capsys.readouterr().err


def test_full_disk_keeps_checkpoint_and_lock_blocks_second_run(stored_run, monkeypatch):
    resource = pytest.importorskip("resource")  # Windows has none
    monkeypatch.setattr(checkpoint, "MIN_SECONDS_BETWEEN", 0)
    before = {path.name: path.read_bytes() for path in stored_run.glob("[!.]*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        with pytest.raises(InputError, match="Another run is writing"):
            yolo9000.fit(models.make_squares_dataset(), resume=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))

    try:
        with pytest.raises(TrainingError, match="checkpoint and model, if any, are kept"):
            yolo9000.fit(
                models.make_squares_dataset(),
                resume=True,
                quiet=True,
                callbacks=[make_step_callback(1, fill_disk)],
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {p.name: p.read_bytes() for p in stored_run.iterdir() if p.name != ".lock"} == before


@pytest.mark.keras
@pytest.mark.parametrize("bad_steps", [[3], range(3, 99)])
def test_non_finite_loss_never_updates_weights(monkeypatch, bad_steps):
    make, seen = BatchSource.encode_targets, []

    def encode_with_nan(source, views, step, *arguments):
        (targets,) = make(source, views, step, *arguments)
        boxes = targets.positives.boxes * (np.float32("nan") if step in bad_steps else 1)
        return (targets._replace(positives=targets.positives._replace(boxes=boxes)),)

    monkeypatch.setattr(BatchSource, "encode_targets", encode_with_nan)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: seen.append(watch.model.trainable_weights[0].numpy())
    )
    if len(bad_steps) == 1:
        assert (
            yolo9000.fit(**models.make_fit_options(epochs=2), callbacks=[watch]).metrics[
                "skipped_steps"
            ]
            == 1
        )
        assert (seen[5] != seen[4]).any()
    else:
        with pytest.raises(TrainingError, match=r"not finite for 5 steps.*images are 0000\d\d-"):
            yolo9000.fit(**models.make_fit_options(), callbacks=[watch])
    np.testing.assert_array_equal(seen[4], seen[3])
    assert np.isfinite(seen).all()


def test_killed_run_resumes(pytestconfig):
    output = run_python(pytestconfig.rootpath / "benchmarks" / "kills.py", 2)
    assert "MISSED" not in output
