"""What depends on the device, as far as a CPU can show it."""

from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers, ops

import yolo9000
from support import models
from support.common import run_python
from support.runs import fit_until_signal
from yolo9000 import InputError, WordTree
from yolo9000.backend_choice import TORCH_DEVICE, check_training_device
from yolo9000.data.grid import Grid
from yolo9000.data.spec import ModelSpec
from yolo9000.inference import exporting
from yolo9000.inference.engines import keras_engine
from yolo9000.model import DetectionModel, backend
from yolo9000.model.backbones import Backbone
from yolo9000.model.models import clone_architecture, clone_with_weights, fold_batch_norm
from yolo9000.model.weight_loading import transfer_weights
from yolo9000.training import callbacks, checkpoint, plan

pytestmark = pytest.mark.keras
IMAGES = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    monkeypatch.setattr("yolo9000.report.html._render_metrics", lambda _: [])
    monkeypatch.setattr(callbacks, "VALIDATIONS", 1)


@pytest.mark.parametrize(
    ("system", "chosen", "used"),
    [("darwin", None, "cpu"), ("darwin", "mps", "mps"), ("linux", None, None)],
)
def test_importing_yolo9000_keeps_a_mac_on_the_cpu(monkeypatch, system, chosen, used):
    monkeypatch.delenv(TORCH_DEVICE, raising=False)
    code = f"import os, sys; sys.platform = {system!r}; import yolo9000; "
    code += f"print(os.getenv({TORCH_DEVICE!r}))"
    assert run_python("-c", code, **({TORCH_DEVICE: chosen} if chosen else {})).strip() == str(used)


def test_training_rejects_implicit_mps_device(monkeypatch):
    monkeypatch.delenv(TORCH_DEVICE, raising=False)
    on_mps = SimpleNamespace(device=SimpleNamespace(type="mps"))
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    monkeypatch.setattr(keras.ops, "zeros", lambda _: on_mps)
    with pytest.raises(InputError, match="Import yolo9000 before keras"):
        yolo9000.fit(**models.make_fit_options())
    assert not Path("runs").exists()
    monkeypatch.setenv(TORCH_DEVICE, "mps")
    check_training_device()


def test_unused_gpu_is_not_reported(monkeypatch):
    with keras.device("cpu:0"):
        on_cpu = backend.has_fast_bfloat16()
        if backend.BACKEND == "torch":
            monkeypatch.setattr("torch.cuda.is_available", lambda: True)
            monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: not on_cpu)
        else:
            monkeypatch.setattr(backend.tf.config, "list_physical_devices", lambda _: ["GPU:0"])
        assert (backend.has_gpu(), backend.has_fast_bfloat16()) == (False, on_cpu)
    monkeypatch.setattr(backend, "get_device", lambda: "mps:0")
    assert (backend.has_gpu(), backend.has_fast_bfloat16()) == (True, False)


def is_tf32_enabled():
    if backend.BACKEND == "torch":
        return backend.torch.backends.cudnn.conv.fp32_precision == "tf32"
    return backend.tf.config.experimental.tensor_float_32_execution_enabled()


def test_keras_runs_and_trains_without_tf32(monkeypatch):
    seen = []
    monkeypatch.setattr(
        keras_engine, "create_inference_function", lambda _: lambda _: record_tf32()
    )

    def record_tf32(*_):
        seen.append(is_tf32_enabled())
        return []

    keras_engine.KerasEngine(SimpleNamespace(crop_network=None))(IMAGES)
    monkeypatch.setattr(
        keras_engine, "create_inference_function", backend.create_inference_function
    )
    watch = keras.callbacks.LambdaCallback(on_train_begin=record_tf32)
    yolo9000.fit(**models.make_fit_options(epochs=1), callbacks=[watch])
    assert (seen, is_tf32_enabled()) == ([False, False], True)


def test_export_is_checked_without_tf32():
    model, seen = build_detector(build_small_backbone()), []

    class Exported(exporting.KerasEngine):
        metadata = SimpleNamespace(fixed_size=True)

        def __call__(self, images):
            seen.append(is_tf32_enabled())
            return super().__call__(images)

    assert exporting.ExportVerifier(model).check_network(Exported(model)) < 1e-6
    assert (seen, is_tf32_enabled()) == ([False], True)


@pytest.mark.parametrize(
    ("size", "images", "batch"),
    [((256, 192), 5000, 32), ((416, 416), 5000, 16), ((608, 608), 5000, 8), ((256, 192), 205, 24)],
)
def test_gpu_batch_size_follows_memory_and_dataset_size(size, images, batch):
    assert plan.choose_gpu_batch_size(8, size, images) == batch


def test_run_records_its_device_and_keeps_its_batch_size_on_another(monkeypatch, capsys):
    options = models.make_fit_options(
        data=models.make_squares_dataset(136), epochs=1, batch=None, out="run", quiet=False
    )
    monkeypatch.setattr(plan, "is_gpu_available", lambda: True)
    fit_until_signal(2, **options)
    assert f"on {backend.BACKEND} ({backend.get_device()})" in capsys.readouterr().out
    monkeypatch.setattr(plan, "is_gpu_available", lambda: False)
    metrics = yolo9000.fit(**options, resume=True).metrics
    assert (metrics["steps"], metrics["device"]) == (128 // 16, backend.get_device())


@pytest.mark.parametrize(("cost", "gap"), [(0.001, 2), (0.5, 18)])
def test_checkpoints_are_spaced_by_their_cost(monkeypatch, cost, gap):
    budget, saved = SimpleNamespace(now=0.0), []

    def write(*_):
        saved.append(budget.now)
        budget.now += cost

    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: budget.now))
    monkeypatch.setattr(checkpoint, "write_checkpoint", write)
    monkeypatch.setattr(checkpoint.Checkpoints, "_collect_variables", lambda *_: {})
    checkpoints = checkpoint.Checkpoints(Path("c"), {}, SimpleNamespace(signalled=False), print)
    checkpoints.set_model(keras.Sequential())
    checkpoints.model.stop_training, checkpoints.params = False, {"steps": 1}
    for _ in range(20):  # epochs of two seconds
        budget.now += 2
        checkpoints.on_train_batch_end(0)
    assert {round(later - earlier - cost) for earlier, later in pairwise(saved)} == {gap}


def test_ema_keeps_tensors_and_skips_integer_weights():
    model = keras.Sequential([keras.Input((1,)), layers.Normalization(), layers.Dense(1)])
    average = callbacks.EmaWeights(schedule := SimpleNamespace(), enabled=True)
    average.set_model(model)
    for schedule.step, value in ((320, 1), (640, 5)):
        model.set_weights([np.full(weight.shape, value) for weight in model.weights])
        average.on_train_batch_end(0)
    average.set_state(average.get_state())
    assert all(map(ops.is_tensor, average.get_weights()))
    assert [tensor.item() for tensor in average.get_state()["average"]] == [2, 2, 1, 2, 2]


def build_small_backbone():
    """With statistics that are not the defaults, and bare arithmetic like MobileNetV3's."""
    images, normalise = keras.Input((None, None, 3)), layers.Normalization()
    maps = layers.Conv2D(4, 8, strides=8)(normalise(images))
    normalise.adapt(IMAGES.astype("float32"))
    return keras.Model(images, maps * ops.relu6(maps + 3) / 6)


def build_detector(backbone):
    spec = ModelSpec(WordTree.flat(["a", "b"]), Grid.anchor_free((8,)), (64, 64))
    return DetectionModel(Backbone.load(backbone).build_network((8,)), spec)


def assert_same_outputs(first, second, images=IMAGES):
    outputs = (keras.tree.flatten(model(images)) for model in (first, second))
    for actual, expected in zip(*outputs, strict=True):
        np.testing.assert_allclose(*map(backend.as_array, (actual, expected)), atol=1e-4)


def test_model_copies_normalise_like_the_original():
    backbone, floats = build_small_backbone(), IMAGES.astype("float32")
    model = build_detector(backbone)
    assert_same_outputs(backbone, clone_with_weights(backbone), floats)
    assert_same_outputs(backbone, model.extract_backbone(), floats)
    assert_same_outputs(model, fold_batch_norm(model, bfloat16=False))
    for fill in (
        lambda to: to.set_last_weights(model.get_weights()),
        lambda to: transfer_weights(model, to),
    ):
        fill(copy := DetectionModel(clone_architecture(model.network), model.spec))
        assert_same_outputs(model, copy)


def test_run_trains_with_the_statistics_that_it_saves(monkeypatch):
    monkeypatch.setattr(
        plan.time_budget, "compute_frozen_fraction", lambda *_: 0.0
    )  # all layers from the start
    backbone, floats = build_small_backbone(), IMAGES.astype("float32")
    watch = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: assert_same_outputs(
            backbone, watch.model.extract_backbone(), floats
        )
    )
    options = models.make_fit_options(model=None, backbone=backbone, epochs=1, precision="float32")
    run = yolo9000.fit(**options, learning_rate=1e-9, callbacks=[watch])
    assert_same_outputs(backbone, run.model.model.extract_backbone(), floats)
