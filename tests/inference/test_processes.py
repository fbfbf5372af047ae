"""A detector gives the same results after pickling, after a fork, and on a named device."""

import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import yolo9000
from support.common import run_python
from yolo9000 import Detector, InputError
from yolo9000.inference import loading

STORED = Path(__file__).parents[1]
KERAS_FILE, ONNX_FILE = STORED / "format1" / "model.keras", STORED / "format2" / "model.onnx"
PIXELS = np.random.default_rng(0).integers(0, 255, (90, 120, 3), np.uint8)


def detect_records(detector):
    records = detector(PIXELS, score=0.001, limit=5).records()
    assert records
    return records


def test_pickle_holds_the_model_file_its_options_and_a_changed_spec():
    detector = yolo9000.load(shutil.copy(ONNX_FILE, "m.onnx"), engine="onnxruntime")
    detector.spec = replace(detector.spec, nms=0.01)
    expected, content = detect_records(detector), pickle.dumps(detector)
    Path("m.onnx").write_bytes(b"another model")
    first, second = pickle.loads(content), pickle.loads(content)
    assert (detect_records(first), first.spec.nms) == (expected, 0.01)
    assert first.engine is second.engine
    assert first.engine.name == "onnxruntime"
    with pytest.raises(InputError, match="changed or deleted after it was loaded"):
        pickle.dumps(detector)


@pytest.mark.keras
def test_pickle_holds_the_current_weights_of_a_keras_model():
    model = yolo9000.load(KERAS_FILE, engine="keras").model
    before = detect_records(detector := Detector.of(model))
    model.set_weights([weights * 0.9 for weights in model.get_weights()])
    assert (
        detect_records(pickle.loads(pickle.dumps(detector))) == detect_records(detector) != before
    )


def test_forked_child_detects_and_exits_while_the_parent_uses_the_engine():
    code = f"""
import os, signal, sys, numpy as np, yolo9000
pixels = np.random.default_rng(0).integers(0, 255, (90, 120, 3), np.uint8)
detector = yolo9000.load({str(ONNX_FILE)!r}, engine="openvino")
expected = detector(pixels, score=0.001).records()
with detector.engine._lock:  # as if another thread were detecting
    if not os.fork():
        signal.alarm(30)
        for model in (detector, yolo9000.load({str(ONNX_FILE)!r})):
            print(model(pixels, score=0.001).records() == expected != [])
        sys.exit()
print(os.wait()[1], detector(pixels, score=0.001).records() == expected)
"""
    assert run_python("-c", code).split() == ["True", "True", "0", "True"]


@pytest.mark.keras
@pytest.mark.parametrize("is_pickled", [False, True])
def test_keras_model_from_before_a_fork_runs_on_one_thread_or_is_rejected(is_pickled, monkeypatch):
    detector = Detector.of(yolo9000.load(KERAS_FILE, engine="keras").model)
    if is_pickled:
        monkeypatch.setattr("yolo9000.forking._inherited_libraries", {"keras"})
        detector = pickle.loads(pickle.dumps(detector))
    else:
        monkeypatch.setattr("os.getpid", lambda: -1)
    if keras.backend.backend() == "torch":
        monkeypatch.setattr("torch.set_num_threads", (thread_counts := []).append)
        detect_records(detector)
        assert thread_counts == [1]
    else:
        with pytest.raises(InputError, match="created before a fork"):
            detector(PIXELS)


@pytest.mark.keras
def test_device_chooses_the_cpu_although_there_is_a_gpu(monkeypatch):
    expected = detect_records(yolo9000.load(KERAS_FILE, engine="keras"))
    assert detect_records(yolo9000.load(KERAS_FILE, engine="keras", device="cpu")) == expected
    monkeypatch.setattr(loading, "is_gpu_available", lambda: True)
    engines = [yolo9000.load(KERAS_FILE, device=device).engine.name for device in (None, "CPU")]
    assert engines == ["keras", "openvino"]


@pytest.mark.keras
@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (KERAS_FILE, {"device": "cuda:99"}, "'cuda:99', which .* cannot use"),
        (KERAS_FILE, {"device": 99}, "'gpu:99', which .* cannot use"),
        (KERAS_FILE, {"device": "tpu"}, "Give cpu, cuda"),
        (KERAS_FILE, {"device": "cuda", "engine": "openvino"}, "only on the CPU"),
        (ONNX_FILE, {"device": "cuda"}, "only on the CPU"),
    ],
)
def test_unusable_device_is_rejected(path, options, message):
    with pytest.raises(InputError, match=message):
        yolo9000.load(path, **options)
