"""The code paths of a GPU, run on the CPU: workers, padded targets, and steps without transfers."""

import os
import pickle
import signal
from collections import Counter
from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pytest

import yolo9000
from support import models
from support.plans import build_batches, build_plan
from support.runs import fit_until_signal
from yolo9000 import Detector, InputError
from yolo9000.data.targets import pad_targets
from yolo9000.errors import InputWarning, TrainingError, warn_input
from yolo9000.inference.engines import keras_engine
from yolo9000.model import DetectionLoss
from yolo9000.training import callbacks, plan
from yolo9000.training.trainer import build_model
from yolo9000.workers import WorkerPool

TRANSFERS = {
    *("__bool__", "__float__", "__index__", "__int__", "cpu", "item", "numpy", "tolist"),
    *("masked_select", "nonzero", "repeat_interleave", "unique"),  # their shapes depend on values
}


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
    monkeypatch.setattr(callbacks, "VALIDATIONS", 1)
    monkeypatch.setattr(plan, "is_gpu_available", lambda: True)
    monkeypatch.setattr(plan.time_budget, "is_gpu_available", lambda: True)


def test_workers_load_the_same_batches_as_a_thread(demo):
    loader = build_batches(size=96)
    loader.object_scales.append((3, [0.5] * len(loader.source.augment.domain_shifts)))
    with closing(loader.iterate_from(1, worker_count=2)) as batches:
        for step in range(1, 6):
            actual, expected = next(batches), loader[step]
            assert actual.statistics == expected.statistics
            assert actual.statistics.box_count > 0
            keras.tree.map_structure(np.testing.assert_array_equal, actual.data, expected.data)


def test_pickled_source_omits_its_image_cache(demo):
    loader = build_batches(size=96)
    images = loader[0].data[0]
    assert len(pickle.dumps(loader.source.store)) < 1000
    copy = pickle.loads(pickle.dumps(loader.source))
    np.testing.assert_array_equal(copy.load_batch(loader.make_request(0)).data[0], images)


def run_command(command):
    if command == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if command == "raise":
        raise InputError("a.jpg is broken")
    warn_input("b.jpg is truncated")
    return np.arange(3), np.empty(0)


def test_worker_errors_and_notes_reach_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with closing(WorkerPool(run_command, 1)) as pool:
        with pytest.raises(InputError, match=r"a\.jpg is broken"):
            pool("raise")
        with pytest.warns(InputWarning, match=r"b\.jpg is truncated"):
            assert [array.tolist() for array in pool("note")] == [[0, 1, 2], []]
        with pytest.raises(TrainingError, match="exited with status -9"):
            pool("kill")
    assert list(Path(tmp_path).iterdir()) == []


@pytest.mark.keras
@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_padding_targets_keeps_every_loss_term(demo, recipe):
    run_plan = build_plan(size=96, recipe=recipe, label_ratio=2)
    model, rng = build_model(run_plan), np.random.default_rng(0)
    for head in model.heads:
        head.set_weights([rng.normal(0, 0.2, weight.shape) for weight in head.weights])
    images, targets = plan.make_batches(run_plan)[0].data
    padded = pad_targets(targets)
    assert len(padded.positives.weights) > len(targets.positives.weights)
    assert len(padded.columns.nodes) == 16 > len(targets.columns.nodes)
    model.compile(keras.optimizers.SGD(), DetectionLoss(run_plan.recipe.loss))
    terms = []
    for batch_targets in (targets, padded):
        model.reset_metrics()
        model.compute_loss(images, batch_targets, model(images))
        terms.append({name: float(value) for name, value in model.term_means.result().items()})
    assert terms[0]["image_label"] > 0 < terms[0]["class"]
    assert terms[1] == pytest.approx(terms[0], rel=1e-5)


def count_transfers(**options):
    """For each late step of a run, the calls that would make a GPU and its host wait."""
    import torch

    counts = []

    class TransferCounter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            is_upload = name in ("as_tensor", "tensor") and not torch.is_tensor(args[0])
            if counts and (name in TRANSFERS or is_upload):
                counts[-1][name] += 1
            return function(*args, **(kwargs or {}))

    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, **__: counts.append(Counter())
    )
    with TransferCounter():
        yolo9000.fit(**options, workers=0, callbacks=[callback])
    return counts


def make_normalising_backbone():
    images = keras.Input((None, None, 3))
    maps = models.build_stub_backbone()(
        keras.layers.Rescaling([1.0, 1.0, 1.0], [0.0, 0.0, 0.0])(images)
    )
    return keras.Model(images, maps)


@pytest.mark.usefixtures("simulated_gpu")
@pytest.mark.parametrize("kind", ["joint", "paper", "backbone", "classifier"])
def test_step_transfers_only_its_logs_and_skip_counter(demo, monkeypatch, kind):
    monkeypatch.setattr("yolo9000.training.checkpoint.MIN_SECONDS_BETWEEN", 1e6)
    monkeypatch.setattr("yolo9000.training.checkpoint.MAX_SECONDS_BETWEEN", 1e7)
    monkeypatch.setattr(
        "yolo9000.training.object_scale.MEASUREMENT_FRACTIONS", ()
    )  # twice in a run
    labelled = {"classify": demo / "pictures", "label_ratio": 1}
    options = {
        "joint": models.make_fit_options(**labelled, model="nano", size=64),
        "paper": models.make_fit_options(recipe="paper", model="nano", size=64),
        "backbone": models.make_frozen_fit_options(
            **labelled, backbone=make_normalising_backbone()
        ),
        "classifier": models.make_fit_options(
            classify=demo / "pictures", data=None, model="nano", size=64
        ),
    }[kind]
    counts = count_transfers(**options | {"epochs": 1, "batch": 32 if kind == "classifier" else 2})
    # `DelayedReader` makes these two reads, which on a GPU are of the step before.
    assert len(counts) >= 5
    assert counts[2:-1] == [{"cpu": 2, "numpy": 2}] * (len(counts) - 3)


@pytest.mark.keras
@pytest.mark.usefixtures("simulated_gpu", "small_neck")
def test_gpu_run_resumes_exactly_with_another_worker_count():
    options, final_weights = models.make_frozen_fit_options(layers="all", epochs=3), []
    record = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: final_weights.append(record.model.get_weights())
    )
    yolo9000.fit(**options, out="whole", workers=0, callbacks=[record])
    fit_until_signal(
        2, **options, out="parts", workers=0
    )  # the backbone is unfrozen after step 3 of 12
    fit_until_signal(4, **options, out="parts", workers=0, resume=True)
    yolo9000.fit(**options, out="parts", workers=2, resume=True, callbacks=[record])
    assert len(final_weights) == 2
    keras.tree.map_structure(np.testing.assert_array_equal, *final_weights)


@pytest.mark.usefixtures("simulated_gpu")
def test_frozen_gpu_run_fits_class_statistics():
    run = yolo9000.fit(**models.make_frozen_fit_options(epochs=15), workers=0)
    assert run.model.spec.means.classes.nodes.tolist() == [0, 1]
    assert run.metrics["map50"] > 0.9


@pytest.mark.keras
@pytest.mark.parametrize("score", [0.02, 0.3, 0.9999])
def test_selecting_candidates_on_the_device_keeps_detections(demo, demo_run, monkeypatch, score):
    images = sorted((demo / "images" / "test").iterdir())[:5]
    model = demo_run.model.model
    expected = list(Detector.of(model).detect_each(images, score=score))
    monkeypatch.setattr(keras_engine, "has_gpu", lambda: True)
    detector = Detector.of(model)
    for actual, reference in zip(detector.detect_each(images, score=score), expected, strict=True):
        assert actual.labels == reference.labels
        np.testing.assert_allclose(actual.xyxy, reference.xyxy, atol=1e-3)
        np.testing.assert_allclose(actual.scores, reference.scores, atol=1e-5)
    assert bool(sum(map(len, expected))) == (score < 0.9)
    pixels = detector.preprocess(images[0]).pixels[None]
    (raw,), *_ = detector.engine.filter_by_objectness(score)(pixels)
    assert len(raw.values) < len(raw) / 2
